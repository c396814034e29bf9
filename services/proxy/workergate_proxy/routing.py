"""Routing says which routes the proxy has, and finds the handler for each request."""

import functools
from collections.abc import Awaitable, Sequence

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.dispatch import Handler, RouteTable
from workergate.http.errors import Cause, HttpError, refuse_websocket
from workergate.http.tracing import Tracing
from workergate.profiles.schema import Profile
from workergate.settings import Settings
from workergate.vast.extensions import OFFER_PATH
from workergate_proxy.backends.engine import EngineBackend, PatternRoute, RouteHandler
from workergate_proxy.jobs.routes import JobRoutes
from workergate_proxy.open_routes import flag_update, ping, relay_health
from workergate_proxy.sessions.routes import SessionRoutes


class Routes:
    def __init__(
        self, tracing: Tracing, table: RouteTable, patterns: Sequence[PatternRoute] = ()
    ) -> None:
        self._tracing = tracing
        self._table = table
        self._patterns = patterns

    def handle(self, context: RequestContext) -> Awaitable[web.StreamResponse]:
        request = context.request
        context.set_trace(self._tracing.of(request))
        key = request.method, request.raw_path
        # A liveness probe must not take a full worker for a dead one.
        if context.connection.is_over_limit and key != ("GET", "/ping"):
            raise HttpError(Cause.TOO_MANY_CONNECTIONS, "the worker has too many connections")
        # Most requests name their route exactly, which spares parsing the URL.
        handler = self._table.get(key) or self._find(request)
        return handler(context)

    def _find(self, request: web.BaseRequest) -> Handler:
        path, table = request.path, self._table
        if handler := table.get((request.method, path)):
            return handler
        for method, paths, handler in self._patterns:
            if method in (request.method, "*") and paths.fullmatch(request.rel_url.path_safe):
                return handler
        refuse_websocket(request)
        if methods := [method for method, known in table if known == path]:
            raise HttpError(Cause.WRONG_METHOD, f"{path} takes {' or '.join(methods)}")
        served = ", ".join(sorted({known for _, known in table}))
        raise HttpError(Cause.UNKNOWN_ROUTE, f"no such route; this worker serves {served}")


def worker_routes(
    *,
    settings: Settings,
    profile: Profile,
    tracing: Tracing,
    backend: EngineBackend,
    serve: RouteHandler,
    serve_offer: Handler,
    sessions: SessionRoutes,
    jobs: JobRoutes,
) -> Routes:
    """Return everything that the worker's main port serves."""
    table: RouteTable = {
        ("GET", "/ping"): ping,
        ("POST", "/pyworker/update"): functools.partial(flag_update, settings),
        ("POST", OFFER_PATH): serve_offer,
        ("POST", "/session/create"): sessions.create,
        ("POST", "/session/get"): sessions.get,
        ("POST", "/session/health"): sessions.health,
        ("POST", "/session/end"): sessions.end,
    }
    for path, route in backend.routes.items():
        table.setdefault(("POST", path), functools.partial(serve, route))
    for path, handler in jobs.routes().items():
        if not backend.declares(path):  # the user's own routes come first
            table.setdefault(("POST", path), handler)
    if profile.health.relay and (health := profile.health.route):
        table["GET", health] = functools.partial(relay_health, backend.control, health)
    return Routes(tracing, table, list(backend.pattern_routes(serve)))
