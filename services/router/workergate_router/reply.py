"""This module writes a gateway client's reply, which may come from several workers in turn.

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
from workergate.runtime.reply_headers import Headers, without_length
from workergate_router.errors import error_json
from workergate_router.resuming.seam import Seam
from workergate_router.resuming.stream import ResumableStream

EVENTS = "text/event-stream"

_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_KEEP_ALIVE = b": ping\n\n"


class ClientReply:
    """One of these serves all attempts of a request."""

    __slots__ = (
        *("_first_byte_at", "_is_raw", "_keep_alive_task", "_relay", "_takes_events", "_write"),
        *("_wrote_at", "context", "hides_usage", "may_begin_early", "seam", "stats", "stream"),
    )

    def __init__(self, context: RequestContext, keep_alive_s: float) -> None:
        self.context = context
        self.stats = ReplyStats()  # of the latest attempt
        # While this is set, a keep-alive may begin the reply before the worker has answered.
        self.may_begin_early = False
        self.hides_usage = False  # the gateway has asked for a usage event, and the client has not
        self.stream: ResumableStream | None = None  # set if a worker's events could be continued
        self.seam: Seam | None = None  # set if the latest attempt continues them
        self._relay = StreamRelay(context, self.stats)
        self._first_byte_at = 0.0  # of an earlier attempt
        self._write: PieceHandler | None = None
        self._takes_events = False  # we can add events of our own
        self._is_raw = False  # a worker's bytes pass as they come, so they may stop within an event
        self._wrote_at = time.monotonic()
        self._keep_alive_task = (
            asyncio.create_task(self._send_keep_alives(keep_alive_s)) if keep_alive_s else None
        )

    @property
    def has_begun(self) -> bool:
        return self._write is not None

    @property
    def can_go_on(self) -> bool:
        """Return whether another worker's reply can still follow what the client has got."""
        if self._write is None:
            return True
        return self._takes_events and not (self._is_raw and self._relay.last_pieces)

    @property
    def first_byte_at(self) -> float:
        return self._first_byte_at or self._relay.first_byte_at

    @property
    def has_sent_last_event(self) -> bool:
        return self._relay.has_seen_last_event and not self.context.has_unsent_bytes

    def move(self, seam: Seam | None) -> None:
        """Get ready for the reply of another attempt, after one that had started."""
        self._first_byte_at, self.seam, self.stats = self.first_byte_at, seam, ReplyStats()
        self._relay = StreamRelay(self.context, self.stats)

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
        relay, headers = self._relay, reply.headers
        is_changed = bool(self.stream or self.hides_usage) and reply.content_type.startswith(EVENTS)
        if is_changed:
            headers = without_length(headers)
        elif self._write is None and reply.complete:
            await relay.send_whole(reply, on_first_piece)
            return True

        def observe(piece: bytes) -> None:
            if on_first_piece and not relay.last_pieces:
                on_first_piece(piece)
            self._wrote_at = time.monotonic()

        # The pieces pass through the resumable stream, and then through the usage filter.
        write = self._write or await self._begin(reply.status, headers, reply.content_type)
        if usage_filter := UsageFilter(write) if self.hides_usage and self._takes_events else None:
            write = usage_filter.write
        if stream := self.stream if self._takes_events else None:
            stream.connect(write, reply.transport.abort, self.seam)
            write = stream.write
        self._is_raw = stream is None
        await relay.run(reply, write, observe if on_first_piece or self._keep_alive_task else None)
        if stream and not reply.broken:
            stream.flush()
        if reply.broken or (stream and (stream.failure or not stream.is_whole)):
            if (end := stream.missing_end() if stream else None) is None:
                return False
            if end and self._write:
                self._write(end)
        elif usage_filter:
            usage_filter.flush()
        self.stop_keep_alives()
        await self.context.end_stream()
        return True

    async def end_with(self, error: HttpError) -> None:
        """End a stream whose status has been sent, in a way that cannot look like success."""
        assert self._write
        self.stop_keep_alives()
        if self._is_raw or (self.stream and self.stream.is_torn):
            self.context.break_stream()
            return
        document = error_json(error, self.context.request)
        if self.stream:
            document = self.stream.answer.error_event(document)
        self._write(b"event: error\ndata: %b\n\n" % encode_json(document))
        await self.context.end_stream()

    async def _begin(self, status: int, headers: Headers, content_type: str) -> PieceHandler:
        self.context.own_headers["X-Accel-Buffering"] = "no"  # nginx obeys it
        self._write = await self.context.begin_stream(status, headers)
        # More events would make a length untrue, and cannot be put into compressed bytes.
        sent = self.context.response.headers
        is_plain = "Content-Length" not in sent and "Content-Encoding" not in sent
        self._takes_events = is_plain and content_type.startswith(EVENTS)
        return self._write

    async def _send_keep_alives(self, interval_s: float) -> None:
        while True:
            await asyncio.sleep(self._wrote_at + interval_s - time.monotonic())
            if time.monotonic() - self._wrote_at < interval_s:
                continue
            self._wrote_at = time.monotonic()
            if self._write is None and self.may_begin_early:
                headers = [("Content-Type", EVENTS), ("Cache-Control", "no-cache")]
                try:
                    await self._begin(200, headers, EVENTS)
                except ConnectionError:
                    return
            if self._write and self._takes_events and self._is_between_events:
                self._write(_KEEP_ALIVE)

    @property
    def _is_between_events(self) -> bool:
        if self._is_raw:
            return not self._relay.last_pieces or self._relay.ends_with(_EVENT_ENDS)
        return not (self.stream and self.stream.is_torn)
