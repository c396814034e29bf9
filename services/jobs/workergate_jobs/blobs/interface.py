"""Every kind of storage has this interface."""

from collections.abc import AsyncGenerator, AsyncIterable, AsyncIterator
from typing import Protocol

PIECE_BYTES = 2**18

Content = bytes | AsyncIterable[bytes]
Pieces = AsyncGenerator[bytes, None]


class Blobs(Protocol):
    """A name is `FOLDER/NAME`. A method that fails raises one of REDIS_ERRORS.

    That is a ConnectionError or a RedisError if waiting may help.
    """

    is_remote: bool  # it is a server, which may be away for a time

    async def identify(self) -> str:
        """Return a name that is the same for all services that see these blobs."""

    async def put(self, name: str, content: Content, *, durable: bool = True) -> None:
        """Store the whole blob, or nothing. A durable one survives a power cut."""

    def read(self, name: str) -> Pieces:
        """Yield the blob's pieces, or raise FileNotFoundError."""

    async def mark(self, name: str) -> bool:
        """Store an empty, durable blob. Return False if there is one already."""

    async def delete(self, *names: str) -> None: ...

    async def delete_folder(self, folder: str) -> None: ...

    def names(self, folder: str) -> AsyncIterator[list[str]]:
        """Yield the names within a folder, a page at a time."""

    async def free_bytes(self) -> float: ...


async def in_large_pieces(content: Content) -> AsyncIterator[bytes]:
    """Yield at least one piece. All but the last have PIECE_BYTES or more."""
    if isinstance(content, bytes):
        yield content
        return
    gathered = bytearray()
    async for piece in content:
        gathered += piece
        if len(gathered) >= PIECE_BYTES:
            yield bytes(gathered)
            gathered.clear()
    yield bytes(gathered)
