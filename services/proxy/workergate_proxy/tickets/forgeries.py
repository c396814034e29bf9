"""Keeping forged tickets to a small share of the proxy's time.

Checking a signature takes as long as serving ten requests. So after each failure, the connections
that have yet to show a valid ticket wait, in order, for some times as long as that check took.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

_REST_PER_CHECK = 9


class ForgeryBrake:
    def __init__(self) -> None:
        self._queue = asyncio.Lock()
        self._rest_until = 0.0

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """For one check, which raises if the signature is wrong."""
        async with self._queue:
            if (rest_s := self._rest_until - time.monotonic()) > 0:
                await asyncio.sleep(rest_s)
            began = time.thread_time()
            try:
                yield
            except Exception:
                took_s = time.thread_time() - began
                self._rest_until = time.monotonic() + _REST_PER_CHECK * took_s
                raise
