"""This client keeps pooled HTTP/1.1 connections to an engine or a worker, parsed by llhttp.

A general client costs more per request than all the rest of the proxy, and wakes a task for each
piece of a stream. This one sends a prebuilt head, and hands pieces straight to a callback.
"""

import asyncio
import contextlib
import enum
import functools
import ssl
import time
from collections import deque
from collections.abc import Callable
from typing import NoReturn, cast
from urllib.parse import urlsplit

import httptools

from workergate.http.write_batch import write_batch_of
from workergate.payloads.reply_ends import EndCheck, end_check
from workergate.runtime.reply_headers import HOP_BY_HOP, Headers, end_to_end

# If a pooled connection closes this soon after a send, the server was already closing it and cannot
# have started the request.
_CLOSED_AT_ONCE_S = 0.1
# TLS makes two copies of whatever it is given at once, so it is given pieces of this size.
_TLS_PIECE_BYTES = 2**18

Body = bytes | memoryview


class UpstreamError(Exception):
    """The server cannot be reached, or did not finish its reply."""


class UnreachableError(UpstreamError):
    """No connection could be made, so nothing was sent."""


class State(enum.IntEnum):
    """The order matters: from REUSABLE on, the exchange has ended."""

    SENT = enum.auto()
    ANSWERING = enum.auto()
    REUSABLE = enum.auto()  # the reply is complete, and the connection can carry another
    FINISHED = enum.auto()  # the reply is complete, and the connection cannot
    UNANSWERED = enum.auto()  # the server closed the connection without sending a byte
    BROKEN = enum.auto()


# Globals are quicker to look up than enum members.
SENT, ANSWERING, REUSABLE, FINISHED, UNANSWERED, BROKEN = State


class UpstreamConnection(asyncio.Protocol):
    """A connection carries one exchange at a time.

    The reply's body collects in `pieces`, unless `on_piece` is set to receive it as it arrives.
    httptools calls `on_header`, `on_headers_complete`, `on_body` and `on_message_complete`.
    """

    transport: asyncio.Transport

    def __init__(self, client: "Upstream") -> None:
        self.state = REUSABLE
        self.status = 0
        self.headers: Headers = []  # only the headers that go on to the client
        self.content_type = ""
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.on_piece: Callable[[bytes], None] | None = None
        self.idle_since = 0.0
        self.unsent: deque[memoryview] = deque()
        self._is_paused = False
        self._client = client
        self._framed = False  # true if a length or chunks mark the body's end
        self._end_check: EndCheck | None = None  # only for a reply that is not framed
        self._connection_header = ""
        self._waiter: asyncio.Future[None] | None = None
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    @property
    def complete(self) -> bool:
        return REUSABLE <= self.state <= FINISHED

    @property
    def broken(self) -> bool:
        return self.state > FINISHED

    def send(self, head: bytes, body: tuple[Body, ...]) -> None:
        self._reset_head()
        if self.transport.is_closing():
            self.state = UNANSWERED
            return
        self.state = SENT
        if self._client.tls is None or sum(map(len, body)) <= _TLS_PIECE_BYTES:
            self._client.writes.write(self.transport, (head, *body))
            return
        for piece in (head, *body):
            view, starts = memoryview(piece), range(0, len(piece), _TLS_PIECE_BYTES)
            self.unsent.extend(view[start : start + _TLS_PIECE_BYTES] for start in starts)
        self._send_more()

    def pause_writing(self) -> None:
        self._is_paused = True

    def resume_writing(self) -> None:
        self._is_paused = False
        self._send_more()

    def _send_more(self) -> None:
        while self.unsent and not self._is_paused and not self.transport.is_closing():
            self.transport.write(self.unsent.popleft())

    def progress(self) -> "asyncio.Future[None]":
        """Return a future that is done when the reply has ended or broken.

        Without `on_piece`, it is also done whenever more of the reply has arrived.
        """
        self._waiter = self._client.loop.create_future()
        if self.state >= REUSABLE:
            self._waiter.set_result(None)
        return self._waiter

    async def read_to_end(self) -> None:
        while not self.complete:
            if self.broken:
                raise UpstreamError(f"{self._client.name} broke off its reply")
            await self.progress()

    def take_body(self) -> bytes:
        body = b"".join(self.pieces)
        self.pieces.clear()
        return body

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.state >= REUSABLE or self._parser is None:  # no request is waiting for these bytes
            self._drop()
            return
        self.state, unread = ANSWERING, len(self.pieces)
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._drop()
            return
        if self._end_check is not None:
            self._end_check.read(b"".join(self.pieces[unread:]))
        # Headers alone are no sign of work, because a frozen engine's server still sends them.
        if self.pieces or self.state is not ANSWERING:
            self._client.last_byte_at = time.monotonic()
        if self.on_piece is not None and self.pieces:
            self.on_piece(self.take_body())
        if self.state is not ANSWERING or (self.status and self.on_piece is None):
            self._wake()

    def eof_received(self) -> None:
        if self.state is ANSWERING and self.status and not self._framed:
            is_whole = self._end_check is None or self._end_check.is_whole
            self.state = FINISHED if is_whole else BROKEN
        self._on_closed()

    def connection_lost(self, exc: Exception | None) -> None:
        self._parser = None
        self.unsent.clear()
        self._on_closed()

    def on_header(self, name: bytes, value: bytes) -> None:
        lower, text = name.lower(), value.decode(errors="replace")
        if lower == b"content-type":
            self.content_type = text.lower()
        elif lower in (b"content-length", b"transfer-encoding"):
            self._framed = True
        elif lower == b"connection":
            self._connection_header += f",{text}"
        # Once the status is set, a header is a trailer.
        if lower not in self._client.not_passed and not self.status:
            self.headers.append((name.decode(), text))

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) < 200:
            self._reset_head()
            return
        self.status = status
        if not self._framed and all(name.lower() != "content-encoding" for name, _ in self.headers):
            self._end_check = end_check(self.content_type)
        if self._connection_header not in ("", ",keep-alive"):
            self.headers = end_to_end(self.headers, self._connection_header)

    def on_message_complete(self) -> None:
        assert self._parser is not None
        if self.status:
            # llama.cpp closes the connection after a stream without announcing it, and does so late
            # when it is busy.
            is_stream = self.content_type.startswith("text/event-stream")
            may_close = is_stream and self._client.closes_unannounced
            self.state = (
                REUSABLE if self._parser.should_keep_alive() and not may_close else FINISHED
            )

    def _reset_head(self) -> None:
        self.status, self.headers, self._framed = 0, [], False
        self.content_type = self._connection_header = ""
        self._end_check = None

    def _on_closed(self) -> None:
        ends = {SENT: UNANSWERED, ANSWERING: BROKEN, REUSABLE: FINISHED}
        self.state = ends.get(self.state, self.state)
        self._wake()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _drop(self) -> None:
        self._on_closed()
        self.transport.abort()


class Upstream:
    """This is the pool of connections to one server. The class attributes suit an engine."""

    name = "the engine"
    closes_unannounced = True  # the server may close a connection that it said it would keep
    connect_s = 10.0
    # uvicorn and llama.cpp close idle connections after 5 s. In llama.cpp each holds a thread.
    max_idle_s = 2.0
    not_passed = frozenset(name.encode() for name in HOP_BY_HOP)

    def __init__(self, url: str, api_key: str, tls: ssl.SSLContext | None = None) -> None:
        self.loop = asyncio.get_running_loop()
        self.writes = write_batch_of(self.loop)
        # This is when a byte of any reply's body last came. It is used to detect a stall.
        self.last_byte_at = 0.0
        self._url = urlsplit(url)
        self.tls = (tls or ssl.create_default_context()) if self._url.scheme == "https" else None
        authorization = f"Authorization: Bearer {api_key}\r\n" if api_key else ""
        self._fixed_headers = f"Host: {self._url.netloc}\r\n{authorization}"
        self._head = functools.lru_cache(maxsize=64)(self._build_head)
        self._idle: list[UpstreamConnection] = []

    async def request(
        self,
        method: str,
        path: str,
        content_type: str,
        body: Body | tuple[Body, ...],
        headers: bytes = b"",
        on_sent: Callable[[UpstreamConnection], None] | None = None,
    ) -> UpstreamConnection:
        """Send a request, and return its connection once the reply's headers have arrived.

        The caller must `release` the connection. With `on_sent`, the caller owns it from that
        callback on, even if this call is cancelled.
        """
        start = self._head(method, path, content_type)
        pieces = body if isinstance(body, tuple) else (body,)
        head = b"%b%d\r\n%b\r\n" % (start, sum(map(len, pieces)), headers)
        pooled = self._take_idle()
        connection = pooled or await self._connect()
        while True:
            sent_at = time.monotonic()
            connection.send(head, pieces)
            if on_sent:
                on_sent(connection)
            try:
                await connection.progress()
            except asyncio.CancelledError:
                if not on_sent:
                    connection.transport.abort()
                raise
            if connection.status:
                return connection
            at_once = time.monotonic() - sent_at <= _CLOSED_AT_ONCE_S
            was_closing = pooled and connection.state is UNANSWERED and at_once
            if was_closing and self.closes_unannounced:
                # Retry on a new connection. If the server is gone, this request may have crashed
                # it, so the error must not say that nothing was sent.
                with contextlib.suppress(UnreachableError):
                    pooled, connection = None, await self._connect()
                    continue
            raise UpstreamError(f"{self.name} closed the connection without an answer")

    async def takes_connections(self) -> bool:
        try:
            (await self._connect()).transport.close()
        except UnreachableError:
            return False
        return True

    def release(self, connection: UpstreamConnection) -> None:
        """Pool the connection if its exchange ended cleanly, and otherwise close it.

        Closing it is what makes an engine stop an unfinished request.
        """
        connection.on_piece = None
        connection.pieces.clear()
        transport = connection.transport
        has_sent_all = not connection.unsent and not transport.get_write_buffer_size()
        if connection.state is REUSABLE and has_sent_all:
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            transport.abort()

    def close_idle(self, since: float) -> None:
        """Close the connections that became idle before `since`."""
        for connection in self._idle:
            if connection.idle_since < since:
                connection.transport.abort()
        self._idle = [pooled for pooled in self._idle if pooled.idle_since >= since]

    async def close_idle_connections(self) -> NoReturn:
        while True:
            await asyncio.sleep(self.max_idle_s / 2)
            self.close_idle(time.monotonic() - self.max_idle_s)

    def _take_idle(self) -> UpstreamConnection | None:
        while self._idle:
            if (connection := self._idle.pop()).state is REUSABLE:
                return connection
        return None

    async def _connect(self) -> UpstreamConnection:
        try:
            return (await asyncio.wait_for(self._open(), self.connect_s))[1]
        except (OSError, asyncio.TimeoutError) as error:
            raise UnreachableError(f"{self.name} cannot be reached") from error

    async def _open(self) -> tuple[object, UpstreamConnection]:
        port = self._url.port or (443 if self.tls else 80)
        return await self.loop.create_connection(
            lambda: UpstreamConnection(self), self._url.hostname or "", port, ssl=self.tls
        )

    def _build_head(self, method: str, path: str, content_type: str) -> bytes:
        return (
            f"{method} {self._url.path}{path} HTTP/1.1\r\n{self._fixed_headers}"
            f"Content-Type: {content_type}\r\nContent-Length: "
        ).encode()
