"""Routing finds the handler for each request that reaches the router."""

import time
from collections.abc import Callable, Collection

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.dispatch import Handler, RouteTable
from workergate.http.errors import Cause, HttpError, refuse_websocket
from workergate.http.tracing import Tracing
from workergate_router.server.cors import apply_cors
from workergate_router.server.not_found import why_not_found


class Routes:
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
        """`control` is served even past MAX_CONNECTIONS, or a full router would lose its fleet.

        In both tables, a path that ends in /* takes anything there.
        """
        self._table = control | listing
        self._control = frozenset(control.values())
        self._forward = forward
        self._is_forwarded = is_forwarded
        self._served_paths = served_paths
        self._tracing = tracing
        self._origins = origins
        self.open_client_requests = 0  # without those of the control plane
        self.last_client_request_at = 0.0  # when it ended
        # A router that is about to stop still serves, but closes each connection after its reply,
        # so that the client moves to another router.
        self.handing_over = False
        self.stopping = False

    async def handle(self, context: RequestContext) -> web.StreamResponse:
        request = context.request
        if self.handing_over:
            context.own_headers["Connection"] = "close"
        method = "GET" if request.method == "HEAD" else request.method
        handler = self._find(method, path := request.path)
        if (self._origins or method == "OPTIONS") and (
            preflight := apply_cors(context, self._origins)
        ) is not None:
            return preflight
        if handler and handler in self._control:
            return await handler(context)

        context.set_trace(self._tracing.of(request, make_id=True))
        context.own_headers["Request-Id"] = context.trace.request_id  # Anthropic's name for it
        if method == "GET":
            refuse_websocket(request)
        if context.connection.is_over_limit:
            raise HttpError(Cause.TOO_MANY_CONNECTIONS, "the router has too many connections")
        if self.stopping:
            raise HttpError(Cause.DRAINING, "the router is stopping")
        if handler is None:
            raise self._no_route(request.method, path)
        self.open_client_requests += 1
        try:
            return await handler(context)
        finally:
            self.open_client_requests -= 1
            self.last_client_request_at = time.monotonic()

    def _no_route(self, method: str, path: str) -> HttpError:
        if allowed := next((other for other in ("GET", "POST") if self._find(other, path)), None):
            return HttpError(405, f"use {allowed}, not {method}", {"Allow": allowed})
        return HttpError(404, why_not_found(path, self._served_paths()))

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
