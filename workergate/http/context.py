"""One HTTP request as a service sees it, and the writing of its reply."""

import asyncio
from collections.abc import Callable
from typing import cast

from aiohttp import HttpVersion11, web

from workergate.bus.events import Outcome
from workergate.http.listener import ClientConnection
from workergate.http.tracing import NO_TRACE, REQUEST_ID_HEADER, TraceContext
from workergate.http.whole_reply import SentReply, encode_reply
from workergate.runtime.logs import current_request_id
from workergate.runtime.reply_headers import Headers


class RequestContext:
    __slots__ = ("connection", "own_headers", "request", "request_idx", "response", "trace")
    response: web.StreamResponse

    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.connection: ClientConnection = request.protocol  # type: ignore[assignment]
        self.request_idx: int | None = None  # for the log
        self.own_headers: dict[str, str] = {}  # on any reply, in place of those of the same name
        self.trace = NO_TRACE

    def follow(self, trace: TraceContext) -> None:
        self.trace = trace
        if trace.request_id:
            self.own_headers[REQUEST_ID_HEADER] = trace.request_id
            current_request_id.set(trace.request_id)  # each request is a task of its own

    def finish(self, response: web.StreamResponse) -> web.StreamResponse:
        """For what a handler returns, sent or not."""
        if self.own_headers and not response.prepared:
            response.headers.update(self.own_headers)
        self.trace.record_status(response.status)
        return response

    @property
    def address(self) -> str | None:
        return self.request.remote

    @property
    def has_unsent_bytes(self) -> bool:
        return self.connection.blocked

    @property
    def is_authenticated(self) -> bool:
        """Whether the last signature that was checked on this connection was valid."""
        return self.connection.is_authenticated

    @is_authenticated.setter
    def is_authenticated(self, valid: bool) -> None:
        self.connection.is_authenticated = valid

    def disconnect_outcome(self) -> Outcome:
        return Outcome.ERROR if self.connection.cut_by_us else Outcome.CANCELLED

    def disconnect(self) -> None:
        """As if the client had left."""
        self.connection.socket_transport.abort()

    async def send_whole(self, status: int, headers: Headers, body: bytes) -> None:
        request, connection = self.request, self.connection
        self.response = cast(web.StreamResponse, SentReply(status, request.keep_alive))
        if connection.socket_transport.is_closing():
            raise ConnectionResetError
        connection.socket_transport.writelines(
            encode_reply(request, status, headers, self.own_headers, body)
        )
        request.writer.output_size = 1  # or aiohttp would follow a later fault with a second reply
        if connection.blocked:
            await request.writer.drain()

    async def begin_stream(
        self, status: int, headers: Headers, source: asyncio.ReadTransport | None
    ) -> Callable[[bytes], None]:
        self.response = web.StreamResponse(status=status, headers=headers)
        self.response.headers.update(self.own_headers)
        await self.response.prepare(self.request)
        transport, chunked = (
            self.connection.socket_transport,
            "Transfer-Encoding" in self.response.headers,
        )
        self.connection.source = source
        if self.request.version < HttpVersion11:
            self.connection.reset_on_close(True)  # whatever ends it, even our own death

        def write(piece: bytes) -> None:
            if not transport.is_closing():
                transport.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)

        return write

    def release_source(self) -> None:
        self.connection.resume_source()
        self.connection.source = None

    async def end_stream(self) -> None:
        await self.response.write_eof()
        if self.request.version < HttpVersion11:
            self.connection.reset_on_close(False)

    def break_stream(self) -> None:
        self.connection.cut()
