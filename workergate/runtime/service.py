"""How every service lives: a task that dies takes it down, and SIGTERM asks it to finish."""

import asyncio
import contextlib
import gc
import signal
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any


def stop_requested() -> asyncio.Event:
    """Set by SIGTERM or SIGINT."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def freeze_startup_objects() -> None:
    """Keep the garbage collector from walking what exists by now, which lives for good."""
    gc.freeze()
    gc.set_threshold(10_000)


async def run_until_first_ends(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run them all; when one returns or raises, cancel the rest and do as it did."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_until_ended(tasks)
    for task in done:
        task.result()


async def cancel_until_ended(tasks: Collection["asyncio.Task[Any]"], again_s: float = 1) -> None:
    """Again and again: before Python 3.12, a timeout that fires at once can swallow a cancel."""
    own_cancel = None
    # To cancel a task that has ended would keep asyncio from logging its unread exception.
    while running := [task for task in tasks if not task.done() and task.cancel()]:
        try:
            await asyncio.wait(running, timeout=again_s)
        except asyncio.CancelledError as error:  # a task left behind would keep the process alive
            own_cancel = error
    if own_cancel:
        raise own_cancel


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Sleep for `seconds` or until the event is set, and clear it."""
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(event.wait(), max(seconds, 0))
    event.clear()


async def poll_until(condition: Callable[[], bool], seconds: float) -> None:
    """For the short waits of starting and stopping. It returns either way."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
