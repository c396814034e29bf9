"""A request's context holds the request, its connection and its trace, and writes its reply."""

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
from workergate.vast.extensions import WILL_RETRY_HEADER


class RequestContext:
    __slots__ = ("connection", "own_headers", "request", "request_idx", "response", "trace")
    response: web.StreamResponse

    def __init__(self, request: web.BaseRequest) -> None:
        self.request = request
        self.connection: ClientConnection = request.protocol  # type: ignore[assignment]
        self.request_idx: int | None = None  # for the log
        self.own_headers: dict[str, str] = {}  # added to any reply; they replace its own
        self.trace = NO_TRACE

    def set_trace(self, trace: TraceContext) -> None:
        self.trace = trace
        if trace.request_id:
            self.own_headers[REQUEST_ID_HEADER] = trace.request_id
            current_request_id.set(trace.request_id)  # each request is a task of its own

    def finish(self, response: web.StreamResponse) -> web.StreamResponse:
        """Add our headers to a handler's response unless it has been sent, and trace its status."""
        if self.own_headers and not response.prepared:
            response.headers.update(self.own_headers)
        if self.connection.is_over_limit:
            response.force_close()
        self.trace.record_status(response.status)
        return response

    @property
    def address(self) -> str | None:
        return self.request.remote

    @property
    def gateway_will_retry(self) -> bool:
        """Return whether a refusal would be retried by the gateway, and so is no lost demand."""
        return WILL_RETRY_HEADER in self.request.headers

    @property
    def has_unsent_bytes(self) -> bool:
        return self.connection.is_write_blocked

    def has_begun_reply(self) -> bool:
        return hasattr(self, "response")

    def disconnect_outcome(self) -> Outcome:
        return Outcome.ERROR if self.connection.aborted_by_us else Outcome.CANCELLED

    def disconnect(self) -> None:
        """Close the connection. The request then ends as if its client had left."""
        self.connection.socket_transport.abort()

    async def send_whole(self, status: int, headers: Headers, body: bytes) -> None:
        request, connection = self.request, self.connection
        self.response = cast(web.StreamResponse, SentReply(status, request.keep_alive))
        if (transport := connection.socket_transport).is_closing():
            raise ConnectionResetError
        reply = encode_reply(request, status, headers, self.own_headers, body)
        request.writer.output_size = 1  # or aiohttp would follow a later fault with a second reply
        if held := connection.writes.write(transport, reply):
            await asyncio.sleep(0)
            if not held.is_made:  # a client that has its reply may have hung up by now too
                raise ConnectionResetError
        if connection.is_write_blocked:
            await request.writer.drain()

    async def begin_stream(self, status: int, headers: Headers) -> Callable[[bytes], None]:
        self.response = web.StreamResponse(status=status, headers=headers)
        self.response.headers.update(self.own_headers)
        await self.response.prepare(self.request)
        transport, chunked = (
            self.connection.socket_transport,
            "Transfer-Encoding" in self.response.headers,
        )
        if self.request.version < HttpVersion11:
            self.connection.reset_on_close(True)  # so that even our own crash is no clean end

        def write(piece: bytes) -> None:
            if not transport.is_closing():
                transport.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)

        return write

    def attach_source(self, source: asyncio.ReadTransport) -> None:
        self.connection.source = source

    def detach_source(self) -> None:
        self.connection.resume_source()
        self.connection.source = None

    async def end_stream(self) -> None:
        await self.response.write_eof()
        if self.request.version < HttpVersion11:
            self.connection.reset_on_close(False)

    def break_stream(self) -> None:
        self.connection.abort()
