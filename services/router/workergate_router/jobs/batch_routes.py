"""This module authenticates the calls to OpenAI's Batch API, and passes them to the job service."""

import asyncio
import functools
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.http import HttpProcessingError

from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable
from workergate.http.errors import Cause, HttpError, malformed
from workergate.jobs.link import JobLink
from workergate.jobs.messages import Caller
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.handler import Gateway
from workergate_router.teams.keys import KeyRegistry

_ROUTES = {
    "/v1/files": (("GET", ""), ("POST", ""), ("GET", "/*"), ("DELETE", "/*")),
    "/v1/batches": (("GET", ""), ("POST", ""), ("GET", "/*"), ("POST", "/*")),
}


class BatchRoutes:
    def __init__(
        self, link: JobLink, keys: KeyRegistry, fleet: Fleet, gateway: Gateway, body_s: float
    ) -> None:
        self._link = link
        self._keys = keys
        self._fleet = fleet
        self._gateway = gateway
        self._body_s = body_s

    def routes(self) -> RouteTable:
        return {
            (method, path + rest): functools.partial(self._serve, path)
            for path, calls in _ROUTES.items()
            for method, rest in calls
        }

    async def _serve(self, path: str, context: RequestContext) -> web.StreamResponse:
        request = context.request
        if request.method == "POST" and request.path in self._fleet.catalog.paths:
            return await self._gateway.serve(context)  # a worker's own route comes first
        key = self._keys.authenticate(request)
        record = self._gateway.record(context, key.name, route=path)
        caller = Caller(key.name, len(self._keys.team_names) > 1, request.content_length or 0)
        with record:
            await self._link.relay_batch_call(caller, context, self._body(request))
            record.status = context.response.status
        return context.response

    async def _body(self, request: web.BaseRequest) -> AsyncIterator[bytes]:
        """Yield the body. A large file may arrive slowly, so only a pause is too long."""
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        try:
            while piece := await asyncio.wait_for(request.content.readany(), self._body_s):
                yield piece
        except asyncio.TimeoutError:
            raise HttpError(Cause.SLOW_BODY, "the body arrived too slowly") from None
        except (web.RequestPayloadError, HttpProcessingError):
            raise malformed({"body": "the transfer encoding is broken"}) from None
