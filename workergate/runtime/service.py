"""These helpers run a service: a task that dies ends the process, and SIGTERM asks it to stop."""

import asyncio
import gc
import signal
import time
from collections.abc import Callable, Collection, Coroutine
from typing import Any


def stop_requested() -> asyncio.Event:
    """Return an event that SIGTERM or SIGINT sets."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def freeze_startup_objects() -> None:
    """Keep the garbage collector from walking what exists by now, which lives for good."""
    gc.freeze()
    gc.set_threshold(10_000)


async def run_until_first_ends(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run the coroutines until one ends. Then cancel the others, and raise its error, if any."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        await cancel_until_ended(tasks)
    for task in done:
        task.result()


async def cancel_until_ended(tasks: Collection["asyncio.Task[Any]"], again_s: float = 1) -> None:
    """Cancel the tasks repeatedly until they have all ended.

    Before Python 3.12, a timeout that fires at the same moment can swallow a cancellation.
    """
    own_cancel = None
    # Cancelling a finished task would stop asyncio from logging its unread exception.
    while running := [task for task in tasks if not task.done() and task.cancel()]:
        try:
            await asyncio.wait(running, timeout=again_s)
        except asyncio.CancelledError as error:
            # Keep waiting, because a task that is left behind would keep the process alive.
            own_cancel = error
    if own_cancel:
        raise own_cancel


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Wait until the event is set or `seconds` have passed, and then clear the event.

    The timeout sets the event too, so it must have no other waiter.
    """
    timer = asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        timer.cancel()
    event.clear()


async def poll_until(condition: Callable[[], bool], seconds: float) -> None:
    """Poll until the condition holds or `seconds` have passed. A timeout is not an error."""
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.02)
