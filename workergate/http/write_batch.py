"""A busy service makes its socket writes together, at the end of a turn of the event loop.

A write runs the kernel's network code, and may hand the core to the process that it wakes. Between
two requests, that empties the CPU's caches of the code that the second is about to run.
"""

import asyncio
import functools
from collections.abc import Iterable

_Pieces = Iterable[bytes | memoryview]


class WriteBatch:
    """A turn's first write is made at once, so that a request that comes alone never waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._held: list[tuple[asyncio.WriteTransport, _Pieces]] | None = None

    def write(self, transport: asyncio.WriteTransport, pieces: _Pieces) -> bool:
        """Return whether the pieces are written already.

        If not, they are written before the calling task runs again, unless the transport is closed
        by then. Until that time nothing else may be written to it.
        """
        if self._held is not None:
            self._held.append((transport, pieces))
            return False
        transport.writelines(pieces)
        self._held = []
        self._loop.call_soon(self._flush)
        return True

    def _flush(self) -> None:
        held, self._held = self._held, None
        for transport, pieces in held or ():
            if not transport.is_closing():
                transport.writelines(pieces)


# All of a loop's connections share one batch.
write_batch_of = functools.lru_cache(maxsize=1)(WriteBatch)
