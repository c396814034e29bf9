"""The relay passes a streamed reply on as it arrives, from an engine or from a worker."""

import asyncio
import collections
import itertools
import time
from collections.abc import Callable
from typing import Protocol

from workergate.bus.events import Outcome
from workergate.http.upstream import UpstreamConnection
from workergate.payloads.reply_errors import END_OF_EVENTS, may_hold_errors
from workergate.payloads.reply_stats import ReplyStats
from workergate.runtime.reply_headers import Headers

PieceHandler = Callable[[bytes], None]

_LAST_PIECES = 8  # enough to hold a stream's error, its token counts and its end


class ResponseWriter(Protocol):
    """A reply is written to a client's connection.

    A writer that goes away cancels the task that writes to it, or raises ConnectionError.
    """

    request_idx: int | None

    @property
    def has_unsent_bytes(self) -> bool: ...

    def disconnect_outcome(self) -> Outcome:
        """Return how a request is accounted if this writer goes away."""

    async def send_whole(self, status: int, headers: Headers, body: bytes) -> None: ...

    async def begin_stream(self, status: int, headers: Headers) -> PieceHandler:
        """Send the headers, and return the function that writes each piece of the body."""

    def attach_source(self, source: asyncio.ReadTransport) -> None:
        """Take the connection that the pieces come from, to pause it while writing is slow."""

    def detach_source(self) -> None: ...

    async def end_stream(self) -> None: ...

    def break_stream(self) -> None:
        """End the stream in such a way that it cannot be taken for a whole one."""


class StreamRelay:
    __slots__ = ("_stats", "_writer", "first_byte_at", "last_pieces")

    def __init__(self, writer: ResponseWriter, stats: ReplyStats | None) -> None:
        self.first_byte_at = 0.0  # monotonic; 0 until a piece has come
        self.last_pieces: collections.deque[bytes] = collections.deque()
        self._writer = writer
        self._stats = stats

    async def run(
        self,
        reply: UpstreamConnection,
        write: PieceHandler,
        observe: PieceHandler | None,
        *,
        keep_all: bool = False,
    ) -> None:
        """Relay the body until it ends or breaks off. `observe` sees each piece before `write`.

        Pieces are handled in the connection's own callback, which is cheaper than waking a task.
        """
        kept = _LAST_PIECES if may_hold_errors(reply.content_type) else 1
        last_pieces = self.last_pieces = collections.deque(maxlen=None if keep_all else kept)
        stats = self._stats
        if stats is not None:
            stats.begin(reply.content_type, reply.headers, last_pieces)

        def on_piece(piece: bytes) -> None:
            if observe is not None:
                observe(piece)
            if not last_pieces:
                self.first_byte_at = time.monotonic()
            last_pieces.append(piece)
            write(piece)
            if stats is not None:
                stats.record(piece)

        reply.on_piece = on_piece
        self._writer.attach_source(reply.transport)
        try:
            if reply.pieces:
                on_piece(reply.take_body())
            await reply.progress()  # with `on_piece` set, this waits for the reply's end
        finally:
            self._writer.detach_source()

    async def send_whole(self, reply: UpstreamConnection, observe: PieceHandler | None) -> None:
        """Relay a reply that has arrived in full, with one write."""
        body, self.first_byte_at = reply.take_body(), time.monotonic()
        if observe is not None:
            observe(body)
        self.last_pieces.append(body)
        if self._stats is not None:
            self._stats.record_whole(reply.content_type, reply.headers, body)
        await self._writer.send_whole(reply.status, reply.headers, body)

    @property
    def has_seen_last_event(self) -> bool:
        """Return whether `[DONE]` has passed. Some clients hang up on it, before the body ends."""
        return self.ends_with(END_OF_EVENTS)

    def ends_with(self, end: bytes | tuple[bytes, ...]) -> bool:
        newest_first = itertools.islice(reversed(self.last_pieces), _LAST_PIECES)
        tails = [piece[-len(END_OF_EVENTS) :] for piece in newest_first]
        return b"".join(reversed(tails)).endswith(end)
