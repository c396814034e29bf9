"""The dispatcher finds each request's handler, and turns its errors into replies."""

import logging
import time
from collections.abc import Callable, Collection

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.errors import ENDS_THE_CONNECTION, Cause, HttpError, refuse_websocket
from workergate.http.tracing import Tracing
from workergate_router.errors import DO_NOT_REPEAT, RefusalError
from workergate_router.handlers import Handler, RouteTable
from workergate_router.server.cors import apply_cors
from workergate_router.server.not_found import why_not_found

log = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        *,
        control: RouteTable,
        listing: RouteTable,
        forward: Handler,
        is_forwarded: Callable[[str], bool],
        served_paths: Callable[[], Collection[str]],
        tracing: Tracing,
        origins: Collection[str],
    ) -> None:
        """`control` is served even past MAX_CONNECTIONS, or a full router would lose its fleet."""
        self._table = control | listing
        self._control = frozenset(control.values())
        self._forward = forward
        self._is_forwarded = is_forwarded
        self._served_paths = served_paths
        self._tracing = tracing
        self._origins = origins
        self.open_requests = 0
        self.open_client_requests = 0  # without those of the control plane
        self.last_client_request_at = 0.0  # when it ended
        self.handing_over = self.stopping = False

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        context = RequestContext(request)
        context.connection.begin_request()
        self.open_requests += 1
        closes = context.connection.is_over_limit
        if self.handing_over:
            context.own_headers["Connection"] = "close"
        try:
            try:
                response = await self._serve(context)
            except RefusalError as refusal:
                response = refusal.reply(request)
                refusal.__traceback__ = None  # it holds the body, in a cycle
            except HttpError as refusal:
                response = RefusalError.of(refusal).reply(request)
                refusal.__traceback__ = None
                closes |= refusal.cause in ENDS_THE_CONNECTION
            except Exception:
                if request.writer.output_size:  # too late for a reply, so aiohttp cuts it
                    raise
                log.exception("a request has failed")
                fault = RefusalError(500, "the router has failed; its log says why", DO_NOT_REPEAT)
                response, closes = fault.reply(request), True
            if closes:
                response.force_close()
            return context.finish(response)
        finally:
            self.open_requests -= 1
            context.trace.end()
            context.connection.end_request()

    async def _serve(self, context: RequestContext) -> web.StreamResponse:
        request = context.request
        method = "GET" if request.method == "HEAD" else request.method
        handler = self._find(method, path := request.path)
        if (self._origins or method == "OPTIONS") and (
            preflight := apply_cors(context, self._origins)
        ) is not None:
            return preflight
        if handler not in self._control:
            context.follow(self._tracing.of(request, make_id=True))
            context.own_headers["Request-Id"] = context.trace.request_id  # Anthropic's name for it
            if method == "GET":
                refuse_websocket(request)
            if context.connection.is_over_limit:
                raise HttpError(Cause.TOO_MANY_CONNECTIONS, "the router has too many connections")
            if self.stopping:
                raise HttpError(Cause.DRAINING, "the router is stopping")
        if handler and handler in self._control:
            return await handler(context)
        if handler:
            self.open_client_requests += 1
            try:
                return await handler(context)
            finally:
                self.open_client_requests -= 1
                self.last_client_request_at = time.monotonic()
        if allowed := next((other for other in ("GET", "POST") if self._find(other, path)), None):
            raise RefusalError(405, f"use {allowed}, not {request.method}", {"Allow": allowed})
        raise RefusalError(404, why_not_found(path, self._served_paths()))

    def _find(self, method: str, path: str) -> Handler | None:
        # Vast's paths end in a slash, which people leave out.
        if handler := self._table.get((method, path.rstrip("/"))):
            return handler
        if method == "POST" and self._is_forwarded(path):
            return self._forward
        for (takes, known), handler in self._table.items():
            if takes == method and known.endswith("*") and path.startswith(known[:-1]):
                return handler
        return None
