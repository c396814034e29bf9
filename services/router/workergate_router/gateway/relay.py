"""Passing a worker's reply on, whole or visibly broken, and keeping a silent stream open."""

import asyncio
import collections
import time
from collections.abc import Callable

from workergate.http.client import Client
from workergate.http.upstream import UpstreamConnection
from workergate.payloads.payload import encode_json
from workergate.payloads.reply_errors import END_OF_EVENTS
from workergate.payloads.tally import Tally
from workergate_router.inbound import RefusalError

_EVENTS = "text/event-stream"
_EVENT_ENDS = (b"\n\n", b"\r\n\r\n")
_PING = b": ping\n\n"
_LAST_PIECES = 8  # the usage is among them


class Relay:
    __slots__ = (
        *("_client", "_is_events", "_pinger", "_write", "_wrote_at", "first_byte_at"),
        *("last_pieces", "may_begin_early", "tally"),
    )

    def __init__(self, client: Client, ping_s: float) -> None:
        self._client = client
        self._write: Callable[[bytes], None] | None = None
        self._is_events = False
        self._wrote_at = time.monotonic()
        self._pinger = asyncio.create_task(self._ping(ping_s)) if ping_s else None
        self.may_begin_early = False  # with a status of 200, before the worker has given its own
        self.first_byte_at = 0.0
        self.last_pieces: collections.deque[bytes] = collections.deque(maxlen=_LAST_PIECES)
        self.tally = Tally()

    @property
    def has_begun(self) -> bool:
        return self._write is not None

    @property
    def has_said_all(self) -> bool:
        """Some clients hang up at the last event, without waiting for the reply to end."""
        return self._ends_with(END_OF_EVENTS) and not self._client.is_behind

    def expect_a_stream(self) -> None:
        """The worker gets a whole interval in which to refuse, while a status can still say so."""
        self.may_begin_early = True
        if not self.has_begun:
            self._wrote_at = time.monotonic()

    def stop_pinging(self) -> None:
        if self._pinger:
            self._pinger.cancel()

    async def pass_on(
        self, reply: UpstreamConnection, on_first: Callable[[bytes], None] = lambda _: None
    ) -> bool:
        """False if the reply broke, and the client's connection has been cut for it."""
        client, tally = self._client, self.tally
        self.may_begin_early = False
        if self._write is None and reply.complete:
            body, self.first_byte_at = reply.take_body(), time.monotonic()
            tally.take_whole(reply.content_type, reply.headers, body)
            self.last_pieces.append(body)
            on_first(body)
            await client.send_whole(reply.status, reply.headers, body)
            return True
        write = self._write or await self._begin(reply.status, reply.headers, reply.content_type)
        client.connection.source = reply.transport
        last_pieces = self.last_pieces
        tally.begin(reply.content_type, reply.headers, last_pieces)

        def sink(piece: bytes) -> None:
            if not last_pieces:
                self.first_byte_at = time.monotonic()
                on_first(piece)
            last_pieces.append(piece)
            write(piece)
            tally.note(piece)
            if self._pinger:
                self._wrote_at = time.monotonic()

        reply.sink = sink
        try:
            if reply.pieces:
                sink(reply.take_body())
            await reply.progress()
        finally:
            self.stop_pinging()
            client.release_source()
        if reply.broken:
            client.break_stream()
            return False
        await client.end_stream()
        return True

    async def end_with(self, refusal: RefusalError) -> None:
        """For a stream that began early, where only an event can still say what went wrong."""
        assert self._write
        self.stop_pinging()
        error = encode_json(refusal.document(self._client.request))
        self._write(b"event: error\ndata: %b\n\n" % error)
        await self._client.end_stream()

    async def _begin(
        self, status: int, headers: list[tuple[str, str]], content_type: str
    ) -> Callable[[bytes], None]:
        self._is_events = content_type.startswith(_EVENTS)
        self._client.own_headers["X-Accel-Buffering"] = "no"  # nginx obeys it
        self._write = await self._client.begin_stream(status, headers, None)
        # A length would no longer be true with pings, and they cannot be put into packed bytes.
        sent = self._client.response.headers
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
            between_events = not self.last_pieces or self._ends_with(_EVENT_ENDS)
            if self._write and self._is_events and between_events:
                self._write(_PING)

    def _ends_with(self, end: bytes | tuple[bytes, ...]) -> bool:
        return b"".join(piece[-16:] for piece in self.last_pieces).endswith(end)
