"""Pooled HTTP/1.1 connections to the engine, parsed by llhttp.

A general client costs more per request than all the rest of the proxy, and wakes a task for each
piece of a stream. This one sends a prebuilt head, and hands pieces straight to a callback.
"""

import asyncio
import contextlib
import functools
import ssl
import time
from collections.abc import Callable
from typing import NoReturn, cast
from urllib.parse import urlsplit

import httptools

# Under the 5 s after which uvicorn and llama.cpp close; in llama.cpp each also holds a thread.
_MAX_IDLE_S = 2.0
# A kept connection that closes this soon was being closed already: the job cannot have started.
_CLOSED_AT_ONCE_S = 0.1
_CONNECT_S = 10
_PASSED_HEADERS = {
    name.lower().encode(): name
    for name in (
        "Cache-Control",
        "Content-Disposition",
        "Content-Encoding",
        "Content-Language",
        "Content-Length",
        "Content-Type",
        "Retry-After",
    )
}


class EngineError(Exception):
    """The engine cannot be reached, or did not finish its reply."""


class EngineConnection(asyncio.Protocol):
    """Carries one exchange at a time. The body gathers in `pieces` until a `sink` takes over."""

    transport: asyncio.Transport

    def __init__(self, client: "EngineClient") -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.pieces: list[bytes] = []
        self.on_body = self.pieces.append
        self.sink: Callable[[bytes], None] | None = None
        self.answered = self.complete = self.closed = self.reusable = False
        self.idle_since = 0.0
        self._client = client
        self._chunked = False
        self._waiter: asyncio.Future[None] | None = None
        self._parser: httptools.HttpResponseParser | None = httptools.HttpResponseParser(self)

    def send(self, head: bytes, body: bytes | memoryview) -> None:
        self.status, self.headers = 0, {}
        self.answered = self.complete = self._chunked = False
        if not self.transport.is_closing():
            self.transport.writelines((head, body))

    def progress(self) -> "asyncio.Future[None]":
        """Done when the reply has ended or broken or, without a sink, when more of it is here."""
        self._waiter = self._client.loop.create_future()
        if self.complete or self.closed:
            self._waiter.set_result(None)
        return self._waiter

    def take_body(self) -> bytes:
        body = b"".join(self.pieces)
        self.pieces.clear()
        return body

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.complete or self._parser is None:  # nothing was asked
            self._drop()
            return
        self.answered = self._client.heard = True
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._drop()
            return
        if self.sink is not None and self.pieces:
            self.sink(self.take_body())
        if self.complete or (self.status and self.sink is None):
            self._wake()

    def eof_received(self) -> None:
        if self.status and not self._chunked and "Content-Length" not in self.headers:
            self.complete = True  # such a reply ends with its connection
        self.reusable = False

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed, self.reusable, self._parser = True, False, None
        self._wake()

    def on_header(self, name: bytes, value: bytes) -> None:
        name = name.lower()
        if passed := _PASSED_HEADERS.get(name):
            self.headers[passed] = value.decode(errors="replace")
        elif name == b"transfer-encoding":
            self._chunked = True

    def on_headers_complete(self) -> None:
        assert self._parser is not None
        if (status := self._parser.get_status_code()) >= 200:
            # llama.cpp closes after a stream without saying so, and when busy not at once.
            is_stream = self.headers.get("Content-Type", "").startswith("text/event-stream")
            self.status, self.reusable = status, self._parser.should_keep_alive() and not is_stream

    def on_message_complete(self) -> None:
        self.complete = self.status != 0

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def _drop(self) -> None:
        self.reusable = False
        self.transport.abort()


class EngineClient:
    def __init__(self, url: str, api_key: str) -> None:
        self.loop = asyncio.get_running_loop()
        self.heard = False  # set by each reply byte, for whoever watches for a stall
        self._url = urlsplit(url)
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        authorization = f"Authorization: Bearer {api_key}\r\n" if api_key else ""
        self._fixed_headers = f"Host: {self._url.netloc}\r\n{authorization}"
        self._head = functools.lru_cache(maxsize=64)(self._build_head)
        self._idle: list[EngineConnection] = []

    async def request(
        self, method: str, path: str, content_type: str, body: bytes | memoryview
    ) -> EngineConnection:
        """The connection, once the reply's head is here. The caller must `release` it."""
        head = b"%b%d\r\n\r\n" % (self._head(method, path, content_type), len(body))
        kept = self._take_idle()
        while True:
            connection = kept or await self._connect()
            sent_at = time.monotonic()
            connection.send(head, body)
            try:
                await connection.progress()
            except asyncio.CancelledError:
                connection.transport.abort()
                raise
            if connection.status:
                return connection
            if not kept or connection.answered or time.monotonic() - sent_at > _CLOSED_AT_ONCE_S:
                raise EngineError("the engine closed the connection without an answer")
            kept = None

    def release(self, connection: EngineConnection) -> None:
        """Keep it if its exchange ended cleanly. Closing it is what stops an unfinished job."""
        connection.sink = None
        connection.pieces.clear()
        transport = connection.transport
        if connection.complete and connection.reusable and not transport.get_write_buffer_size():
            connection.idle_since = time.monotonic()
            self._idle.append(connection)
        else:
            transport.abort()

    async def close_idle_connections(self) -> NoReturn:
        while True:
            await asyncio.sleep(_MAX_IDLE_S / 2)
            cutoff = time.monotonic() - _MAX_IDLE_S
            for connection in self._idle:
                if connection.idle_since < cutoff:
                    connection.transport.abort()
            self._idle = [kept for kept in self._idle if kept.idle_since >= cutoff]

    def _take_idle(self) -> EngineConnection | None:
        while self._idle:
            if (connection := self._idle.pop()).reusable:
                return connection
        return None

    async def _connect(self) -> EngineConnection:
        port = self._url.port or (443 if self._tls else 80)
        opening = self.loop.create_connection(
            lambda: EngineConnection(self), self._url.hostname or "", port, ssl=self._tls
        )
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            return (await asyncio.wait_for(opening, _CONNECT_S))[1]
        raise EngineError("the engine cannot be reached")

    def _build_head(self, method: str, path: str, content_type: str) -> bytes:
        return (
            f"{method} {self._url.path}{path} HTTP/1.1\r\n{self._fixed_headers}"
            f"Content-Type: {content_type}\r\nContent-Length: "
        ).encode()
