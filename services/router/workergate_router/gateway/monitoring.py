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
from workergate_router.teams.metrics import Metrics

_BETWEEN_REPORTS_S = 10  # at most


class MonitoringRoutes:
    def __init__(self, fleet: Fleet, keys: KeyRegistry, metrics: Metrics) -> None:
        self._fleet = fleet
        self._keys = keys
        self._metrics = metrics
        self._ready_at = time.monotonic() + _BETWEEN_REPORTS_S

    def mark_unready(self) -> None:
        self._ready_at = math.inf

    def routes(self) -> RouteTable:
        handlers = {"/health": self._health, "/ready": self._ready, "/metrics": self._scrape}
        return {("GET", path): handler for path, handler in handlers.items()}

    async def _health(self, _: RequestContext) -> web.Response:
        """Answer 200 even without a worker, because workers must reach the router to join it."""
        ready = self._fleet.count_ready(time.monotonic())
        return json_response({"status": "ok", "ready_workers": ready})

    async def _ready(self, _: RequestContext) -> web.Response:
        """Tell a load balancer whether to send clients to this router."""
        is_ready = time.monotonic() >= self._ready_at
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    async def _scrape(self, context: RequestContext) -> web.Response:
        key = self._keys.authenticate(context.request)
        body = self._metrics.render(None if key.is_operator else key.name)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})
