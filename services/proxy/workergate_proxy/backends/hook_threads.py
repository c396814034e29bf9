"""The hooks that run off the event loop, and how many of them hang."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from workergate.runtime.threads import in_thread

T = TypeVar("T")

_LONGEST_PARSE_S = 5
HUNG_AFTER_S = 30
MOST_HUNG = 100  # each keeps a thread, its payload and its reply


class HookThreads:
    def __init__(self) -> None:
        self._last_parse: asyncio.Future[None] | None = None
        self._started_at: dict[object, float] = {}

    @contextlib.asynccontextmanager
    async def one_at_a_time(self) -> AsyncIterator[None]:
        """For decoding uploads, which holds the interpreter and takes memory besides.

        One that hangs keeps the next waiting only for a while.
        """
        loop = asyncio.get_running_loop()
        before, mine = self._last_parse, loop.create_future()
        self._last_parse = mine

        def let_the_next_in(*_: object) -> None:
            if not mine.done():
                mine.set_result(None)

        try:
            if before:
                await asyncio.shield(before)
            loop.call_later(_LONGEST_PARSE_S, let_the_next_in)
            yield
        finally:
            if before and not before.done():  # its client left while it waited
                before.add_done_callback(let_the_next_in)
            else:
                let_the_next_in()

    async def run(self, call: Callable[[], T]) -> T:
        """In a thread of its own, because no thread can be stopped, and a pool would fill up."""
        return await in_thread(lambda: self._timed(call))

    def hung(self) -> int:
        cutoff = time.monotonic() - HUNG_AFTER_S
        return sum(started_at < cutoff for started_at in list(self._started_at.values()))

    def _timed(self, call: Callable[[], T]) -> T:
        self._started_at[call] = time.monotonic()
        try:
            return call()
        finally:
            del self._started_at[call]
