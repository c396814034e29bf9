"""The gateway answers /health, /ready and /metrics by itself."""

import math
import time

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable
from workergate.runtime.http_server import json_response
from workergate_router.fleet.fleet import Fleet
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.usage import Usage

_BETWEEN_REPORTS_S = 10  # at most


class MonitoringRoutes:
    def __init__(self, fleet: Fleet, keys: KeyRegistry, usage: Usage) -> None:
        self._fleet = fleet
        self._keys = keys
        self._usage = usage
        self._ready_at = time.monotonic() + _BETWEEN_REPORTS_S

    def mark_unready(self) -> None:
        self._ready_at = math.inf

    def routes(self) -> RouteTable:
        handlers = {"/health": self._health, "/ready": self._ready, "/metrics": self._metrics}
        return {("GET", path): handler for path, handler in handlers.items()}

    async def _health(self, _: RequestContext) -> web.Response:
        """Answer 200 even without a worker, because workers must reach the router to join it."""
        ready = self._fleet.count_ready(time.monotonic())
        return json_response({"status": "ok", "ready_workers": ready})

    async def _ready(self, _: RequestContext) -> web.Response:
        """Tell a load balancer whether to send clients to this router."""
        is_ready = time.monotonic() >= self._ready_at
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    async def _metrics(self, context: RequestContext) -> web.Response:
        self._keys.authenticate(context.request)
        return web.Response(
            body=self._usage.render(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )
