"""This module writes a gateway client's reply, which is the worker's own.

With STREAM_PING_SECONDS, a silent stream gets keep-alives, which are comments between its events.
The first may go out with a 200 before the worker has answered. An error then follows as an event.
"""

import asyncio
import time

from workergate.http.context import RequestContext
from workergate.http.errors import HttpError
from workergate.http.relay import PieceHandler, StreamRelay
from workergate.http.upstream import UpstreamConnection
from workergate.payloads.payload import encode_json
from workergate.payloads.reply_stats import ReplyStats
from workergate.payloads.stream_usage import UsageFilter
from workergate.runtime.reply_headers import Headers
from workergate_router.errors import error_json

_EVENTS = "text/event-stream"
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_KEEP_ALIVE = b": ping\n\n"


class ClientReply:
    """One of these serves all attempts of a request, because a keep-alive may begin the reply."""

    __slots__ = (
        *(
            "_is_relaying",
            "_keep_alive_task",
            "_relay",
            "_takes_keep_alives",
            "_write",
            "_wrote_at",
        ),
        *("context", "hides_usage", "may_begin_early", "stats"),
    )

    def __init__(self, context: RequestContext, keep_alive_s: float) -> None:
        self.context = context
        self.stats = ReplyStats()
        # While this is set, a keep-alive may begin the reply before the worker has answered.
        self.may_begin_early = False
        self.hides_usage = False  # the gateway has asked for a usage event, and the client has not
        self._relay = StreamRelay(context, self.stats)
        self._write: PieceHandler | None = None
        self._takes_keep_alives = False
        self._is_relaying = False  # a worker's stream has begun, and not just our keep-alives
        self._wrote_at = time.monotonic()
        self._keep_alive_task = (
            asyncio.create_task(self._send_keep_alives(keep_alive_s)) if keep_alive_s else None
        )

    @property
    def has_begun(self) -> bool:
        return self._write is not None

    @property
    def first_byte_at(self) -> float:
        return self._relay.first_byte_at

    @property
    def has_sent_last_event(self) -> bool:
        return self._relay.has_seen_last_event and not self.context.has_unsent_bytes

    def expect_stream(self) -> None:
        """Record that the request is sent. After a silent interval, a keep-alive may send a 200."""
        self.may_begin_early = True
        if not self.has_begun:
            self._wrote_at = time.monotonic()

    def stop_keep_alives(self) -> None:
        if self._keep_alive_task:
            self._keep_alive_task.cancel()

    async def relay(
        self, reply: UpstreamConnection, on_first_piece: PieceHandler | None = None
    ) -> bool:
        """Relay a reply. Return False if it broke off; the client's stream is then still open."""
        relay = self._relay
        hides_usage = self.hides_usage and reply.content_type.startswith(_EVENTS)
        if self._write is None and reply.complete and not hides_usage:
            await relay.send_whole(reply, on_first_piece)
            return True

        def observe(piece: bytes) -> None:
            if on_first_piece and not relay.last_pieces:
                on_first_piece(piece)
            self._wrote_at = time.monotonic()

        headers = reply.headers
        if hides_usage:
            headers = [pair for pair in headers if pair[0].lower() != "content-length"]
        write = self._write or await self._begin(reply.status, headers, reply.content_type)
        if usage_filter := UsageFilter(write) if hides_usage else None:
            write = usage_filter.write
        self._is_relaying = True
        try:
            await relay.run(
                reply, write, observe if on_first_piece or self._keep_alive_task else None
            )
        finally:
            self.stop_keep_alives()
        if reply.broken:
            return False
        if usage_filter:
            usage_filter.flush()
        await self.context.end_stream()
        return True

    async def end_with(self, error: HttpError) -> None:
        """End a stream whose status has been sent, in a way that cannot look like success."""
        assert self._write
        self.stop_keep_alives()
        if self._is_relaying:  # it may have stopped within an event
            self.context.break_stream()
            return
        document = encode_json(error_json(error, self.context.request))
        self._write(b"event: error\ndata: %b\n\n" % document)
        await self.context.end_stream()

    async def _begin(self, status: int, headers: Headers, content_type: str) -> PieceHandler:
        self.context.own_headers["X-Accel-Buffering"] = "no"  # nginx obeys it
        self._write = await self.context.begin_stream(status, headers)
        # Keep-alives would make a length untrue, and cannot be put into compressed bytes.
        sent = self.context.response.headers
        is_plain = "Content-Length" not in sent and "Content-Encoding" not in sent
        self._takes_keep_alives = is_plain and content_type.startswith(_EVENTS)
        return self._write

    async def _send_keep_alives(self, interval_s: float) -> None:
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
            between_events = not self._relay.last_pieces or self._relay.ends_with(_EVENT_ENDS)
            if self._write and self._takes_keep_alives and between_events:
                self._write(_KEEP_ALIVE)
