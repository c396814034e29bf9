"""The relay passes a worker's reply to the client as it arrives, and pings a silent stream."""

import asyncio
import collections
import time
from collections.abc import Callable

from workergate.http.context import RequestContext
from workergate.http.upstream import UpstreamConnection
from workergate.payloads.payload import encode_json
from workergate.payloads.reply_errors import END_OF_EVENTS
from workergate.payloads.reply_stats import ReplyStats
from workergate_router.errors import RefusalError

_EVENTS = "text/event-stream"
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_PING = b": ping\n\n"
_LAST_PIECES = 8  # the usage is among them


class Relay:
    __slots__ = (
        *("_is_events", "_is_relaying", "_last_pieces", "_pinger", "_write", "_wrote_at"),
        *("context", "first_byte_at", "may_begin_early", "reply_stats"),
    )

    def __init__(self, context: RequestContext, ping_s: float) -> None:
        self.context = context
        self._write: Callable[[bytes], None] | None = None
        self._is_events = False
        self._is_relaying = False  # a worker's stream has begun, and not just our pings
        self._wrote_at = time.monotonic()
        self._pinger = asyncio.create_task(self._ping(ping_s)) if ping_s else None
        # While this is set, a ping may begin the reply with a 200 before the worker has answered.
        self.may_begin_early = False
        self.first_byte_at = 0.0
        self._last_pieces: collections.deque[bytes] = collections.deque(maxlen=_LAST_PIECES)
        self.reply_stats = ReplyStats()

    @property
    def has_begun(self) -> bool:
        return self._write is not None

    @property
    def has_sent_last_event(self) -> bool:
        """Return whether the client has it all. Some hang up before the reply formally ends."""
        return self._ends_with(END_OF_EVENTS) and not self.context.has_unsent_bytes

    def expect_stream(self) -> None:
        """Let a ping begin the reply, once the worker has had a whole interval to refuse in."""
        self.may_begin_early = True
        if not self.has_begun:
            self._wrote_at = time.monotonic()

    def stop_pinging(self) -> None:
        if self._pinger:
            self._pinger.cancel()

    async def pass_on(
        self, reply: UpstreamConnection, on_first: Callable[[bytes], None] | None = None
    ) -> bool:
        """Relay a reply. Return False if it broke off; the client's stream is then still open."""
        context, reply_stats = self.context, self.reply_stats
        if self._write is None and reply.complete:
            body, self.first_byte_at = reply.take_body(), time.monotonic()
            reply_stats.record_whole(reply.content_type, reply.headers, body)
            self._last_pieces.append(body)
            if on_first:
                on_first(body)
            await context.send_whole(reply.status, reply.headers, body)
            return True
        write = self._write or await self._begin(reply.status, reply.headers, reply.content_type)
        self._is_relaying = True
        context.connection.source = reply.transport
        last_pieces = self._last_pieces
        reply_stats.begin(reply.content_type, reply.headers, last_pieces)

        def sink(piece: bytes) -> None:
            if not last_pieces:
                self.first_byte_at = time.monotonic()
                if on_first:
                    on_first(piece)
            last_pieces.append(piece)
            write(piece)
            reply_stats.record(piece)
            if self._pinger:
                self._wrote_at = time.monotonic()

        reply.sink = sink
        try:
            if reply.pieces:
                sink(reply.take_body())
            await reply.progress()
        finally:
            self.stop_pinging()
            context.release_source()
        if reply.broken:
            return False
        await context.end_stream()
        return True

    async def end_with(self, refusal: RefusalError) -> None:
        """End a stream whose status has been sent, in a way that cannot look like success."""
        assert self._write
        self.stop_pinging()
        if self._is_relaying:  # it may have stopped within an event
            self.context.break_stream()
            return
        error = encode_json(refusal.document(self.context.request))
        self._write(b"event: error\ndata: %b\n\n" % error)
        await self.context.end_stream()

    async def _begin(
        self, status: int, headers: list[tuple[str, str]], content_type: str
    ) -> Callable[[bytes], None]:
        self._is_events = content_type.startswith(_EVENTS)
        self.context.own_headers["X-Accel-Buffering"] = "no"  # nginx obeys it
        self._write = await self.context.begin_stream(status, headers, None)
        # A length would no longer be true with pings, and they cannot be put into compressed bytes.
        sent = self.context.response.headers
        self._is_events &= "Content-Length" not in sent and "Content-Encoding" not in sent
        return self._write

    async def _ping(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(self._wrote_at + interval_s - time.monotonic())
            if time.monotonic() - self._wrote_at < interval_s:
                continue
            self._wrote_at = time.monotonic()
            if self._write is None and self.may_begin_early:
                headers = [("Content-Type", _EVENTS), ("Cache-Control", "no-cache")]
                try:
                    await self._begin(200, headers, _EVENTS)
                except ConnectionError:
                    return
            between_events = not self._last_pieces or self._ends_with(_EVENT_ENDS)
            if self._write and self._is_events and between_events:
                self._write(_PING)

    def _ends_with(self, end: bytes | tuple[bytes, ...]) -> bool:
        return b"".join(piece[-16:] for piece in self._last_pieces).endswith(end)
