"""A busy service makes its socket writes together, at the end of a turn of the event loop.

A write runs the kernel's network code, and may hand the core to the process that it wakes. Between
two requests, that empties the CPU's caches of the code that the second is about to run.
"""

import asyncio
import functools
from collections.abc import Iterable
from dataclasses import dataclass

_Pieces = Iterable[bytes | memoryview]


@dataclass(slots=True)
class HeldWrite:
    transport: asyncio.WriteTransport
    pieces: _Pieces
    is_made: bool = False


class WriteBatch:
    """A turn's first write is made at once, so that a request that comes alone never waits."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._held: list[HeldWrite] | None = None

    def write(self, transport: asyncio.WriteTransport, pieces: _Pieces) -> HeldWrite | None:
        """Write the pieces, or hold them and return that write.

        A held write is made before the calling task runs again, unless the transport is closed by
        then. Until that time nothing else may be written to it.
        """
        if self._held is not None:
            self._held.append(write := HeldWrite(transport, pieces))
            return write
        transport.writelines(pieces)
        self._held = []
        self._loop.call_soon(self._flush)
        return None

    def _flush(self) -> None:
        held, self._held = self._held, None
        for write in held or ():
            if not write.transport.is_closing():
                write.transport.writelines(write.pieces)
                write.is_made = True


# All of a loop's connections share one batch.
write_batch_of = functools.lru_cache(maxsize=1)(WriteBatch)
