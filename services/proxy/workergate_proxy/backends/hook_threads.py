"""This module runs slow hooks in threads, off the event loop, and counts those that hang."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from workergate.runtime.threads import in_thread

T = TypeVar("T")

_MAX_PARSE_S = 5
HUNG_AFTER_S = 30
MAX_HUNG = 100  # each hung hook holds a thread, a payload and a reply


class HookThreads:
    def __init__(self) -> None:
        self._last_parse: asyncio.Future[None] | None = None
        self._started_at: dict[object, float] = {}

    @contextlib.asynccontextmanager
    async def one_at_a_time(self) -> AsyncIterator[None]:
        """Let one upload be decoded at a time, since decoding holds the GIL and takes memory.

        A decode that hangs delays the next one by at most `_MAX_PARSE_S`.
        """
        loop = asyncio.get_running_loop()
        previous, current = self._last_parse, loop.create_future()
        self._last_parse = current

        def release(*_: object) -> None:
            if not current.done():
                current.set_result(None)

        try:
            if previous:
                await asyncio.shield(previous)
            loop.call_later(_MAX_PARSE_S, release)
            yield
        finally:
            if previous and not previous.done():  # this request's client left while it waited
                previous.add_done_callback(release)
            else:
                release()

    async def run(self, call: Callable[[], T]) -> T:
        """Run the call in a new thread. A pool would fill up, as hung threads cannot be stopped."""
        return await in_thread(lambda: self._timed(call))

    def hung(self) -> int:
        """Count the calls that have run for longer than HUNG_AFTER_S."""
        cutoff = time.monotonic() - HUNG_AFTER_S
        return sum(started_at < cutoff for started_at in list(self._started_at.values()))

    def _timed(self, call: Callable[[], T]) -> T:
        self._started_at[call] = time.monotonic()
        try:
            return call()
        finally:
            del self._started_at[call]
