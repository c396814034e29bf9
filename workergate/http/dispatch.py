"""Every request of the proxy and the router starts and ends here."""

import logging
from collections.abc import Awaitable, Callable

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.errors import DO_NOT_REPEAT, Cause, HttpError

log = logging.getLogger(__name__)

Handler = Callable[[RequestContext], Awaitable[web.StreamResponse]]
RouteTable = dict[tuple[str, str], Handler]  # by method and path
ErrorRenderer = Callable[[HttpError, RequestContext], web.Response]

_CLOSES_THE_CONNECTION = (
    Cause.DRAINING,
    Cause.INTERNAL_ERROR,
    Cause.SLOW_BODY,
    Cause.TEAM_QUEUE_FULL,
    Cause.TOO_MANY_CONNECTIONS,
    Cause.WEBSOCKET,
)


class Dispatcher:
    """The dispatcher calls a service's handler, and turns what that raises into a reply."""

    def __init__(self, service: str, handle: Handler, render_error: ErrorRenderer) -> None:
        self.open_requests = 0
        self._service = service
        self._handle = handle
        self._render_error = render_error

    async def __call__(self, request: web.BaseRequest) -> web.StreamResponse:
        context = RequestContext(request)
        context.connection.begin_request()
        self.open_requests += 1
        try:
            return context.finish(await self._handle(context))
        except HttpError as error:
            return context.finish(await self._error_reply(error, context))
        except Exception:
            if request.writer.output_size:  # the reply has begun, so aiohttp has to cut it
                context.trace.record_failure()
                raise
            log.exception("a request has failed")
            message = f"the {self._service} has failed; its log says why"
            fault = HttpError(Cause.INTERNAL_ERROR, message, DO_NOT_REPEAT)
            return context.finish(await self._error_reply(fault, context))
        finally:
            self.open_requests -= 1
            context.trace.end()
            context.connection.end_request()

    async def _error_reply(self, error: HttpError, context: RequestContext) -> web.Response:
        # The traceback is in a reference cycle that would keep the request's body in memory.
        error.__traceback__ = None
        response = self._render_error(error, context)
        if error.cause in _CLOSES_THE_CONNECTION:
            response.force_close()
        if error.delay:
            await error.delay()
        return response
