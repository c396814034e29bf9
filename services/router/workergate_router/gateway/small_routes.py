"""What the gateway answers by itself: the models, its health and its metrics."""

import math
import time
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST

from workergate.http.client import Client
from workergate.runtime.http_server import json_response
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.usage import Usage
from workergate_router.inbound import RefusalError, RouteTable
from workergate_router.keys.registry import Keys

_BETWEEN_REPORTS_S = 10  # at most


class SmallRoutes:
    def __init__(self, fleet: Fleet, keys: Keys, usage: Usage) -> None:
        self._fleet = fleet
        self._keys = keys
        self._usage = usage
        self._created = int(time.time())
        self._ready_at = time.monotonic() + _BETWEEN_REPORTS_S

    def withdraw(self) -> None:
        self._ready_at = math.inf

    def monitoring(self) -> RouteTable:
        handlers = {"/health": self._health, "/ready": self._ready, "/metrics": self._metrics}
        return {("GET", path): handler for path, handler in handlers.items()}

    def listing(self) -> RouteTable:
        return {("GET", "/v1/models"): self._models, ("GET", "/v1/models/*"): self._one_model}

    async def _health(self, _: Client) -> web.Response:
        """200 even without a worker, because workers must reach the router to join it."""
        ready = self._fleet.count_ready(time.monotonic())
        return json_response({"status": "ok", "ready_workers": ready})

    async def _ready(self, _: Client) -> web.Response:
        """Whether it should get clients that another router could serve."""
        is_ready = time.monotonic() >= self._ready_at
        return json_response({"ready": is_ready}, 200 if is_ready else 503)

    async def _metrics(self, client: Client) -> web.Response:
        self._keys.require(client.request)
        return web.Response(
            body=self._usage.render(), headers={"Content-Type": CONTENT_TYPE_LATEST}
        )

    async def _models(self, client: Client) -> web.Response:
        names = self._names(client)
        page = {"has_more": False, "first_id": names[0], "last_id": names[-1]}
        return json_response({"object": "list", "data": list(map(self._entry, names)), **page})

    async def _one_model(self, client: Client) -> web.Response:
        names, name = self._names(client), client.request.path.removeprefix("/v1/models/")
        if name not in names:
            message = f"no such model; this router serves {', '.join(map(repr, names))}"
            raise RefusalError(404, message, code="model_not_found")
        return json_response(self._entry(name))

    def _names(self, client: Client) -> list[str]:
        self._keys.require(client.request)
        self._fleet.advance(time.monotonic())
        return self._fleet.catalog.listed

    def _entry(self, name: str) -> dict[str, Any]:
        """With the fields of OpenAI's client, and then those of Anthropic's."""
        created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created))
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "workergate",
            "type": "model",
            "display_name": name,
            "created_at": created_at,
        }
