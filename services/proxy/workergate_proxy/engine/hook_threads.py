"""The hooks that run off the event loop, and how many of them hang."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from workergate.runtime.threads import in_thread

T = TypeVar("T")

HUNG_AFTER_S = 30
MOST_HUNG = 100  # each keeps a thread, its payload and its reply


class HookThreads:
    def __init__(self) -> None:
        # One upload at a time: decoding holds the interpreter, and takes memory besides.
        self.parsing = asyncio.Lock()
        self._parser = ThreadPoolExecutor(1)
        self._started_at: dict[object, float] = {}

    async def parse(self, call: Callable[[], T]) -> T:
        """Hold `parsing` meanwhile."""
        return await asyncio.get_running_loop().run_in_executor(self._parser, self._timed, call)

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
