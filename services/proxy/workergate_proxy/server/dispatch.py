"""Which handler a request goes to."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError, refuse_websocket
from workergate.http.listener import RequestHandler
from workergate.http.tracing import Tracing
from workergate_proxy.refusals import Refusals

Handler = Callable[[RequestContext], Awaitable[web.StreamResponse]]
RouteTable = Mapping[tuple[str, str], Handler]  # by method and path
Pattern = tuple[str, re.Pattern[str], Handler]  # a method or *, and the paths that it takes


def dispatcher(
    table: RouteTable, refusals: Refusals, tracing: Tracing, patterns: Sequence[Pattern] = ()
) -> RequestHandler:
    async def dispatch(request: web.BaseRequest) -> web.StreamResponse:
        context = RequestContext(request)
        connection = context.connection
        connection.begin_request()
        context.follow(tracing.of(request))
        try:
            # A liveness probe must not take a full worker for a dead one.
            if connection.is_over_limit and (request.method, request.raw_path) != ("GET", "/ping"):
                raise HttpError(Cause.TOO_MANY_CONNECTIONS, "the worker has too many connections")
            # Most requests name their route exactly, which spares parsing the URL.
            handler = table.get((request.method, request.raw_path)) or _find(
                table, patterns, request
            )
            return context.finish(await handler(context))
        except HttpError as refusal:
            answer = refusals.answer(refusal, context.request_idx)
            if refusal.hold:  # only now, when the request's body has been let go
                await refusal.hold()
            return context.finish(answer)
        finally:
            context.trace.end()
            connection.end_request()

    return dispatch


def _find(table: RouteTable, patterns: Sequence[Pattern], request: web.BaseRequest) -> Handler:
    path = request.path
    if handler := table.get((request.method, path)):
        return handler
    for method, pattern, handler in patterns:
        if method in (request.method, "*") and pattern.fullmatch(request.rel_url.path_safe):
            return handler
    refuse_websocket(request)
    if methods := [method for method, known in table if known == path]:
        raise HttpError(Cause.WRONG_METHOD, f"{path} takes {' or '.join(methods)}")
    served = ", ".join(sorted({known for _, known in table}))
    raise HttpError(Cause.UNKNOWN_ROUTE, f"no such route; this worker serves {served}")
