"""/v1/models lists the names that clients can ask for, and removes one that is gone for good."""

import time
from typing import Any

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable
from workergate.http.errors import HttpError
from workergate.runtime.http_server import json_response
from workergate_router.fleet.fleet import Fleet
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.registry import TeamRegistry


class ModelRoutes:
    def __init__(self, fleet: Fleet, keys: KeyRegistry, teams: TeamRegistry) -> None:
        self._fleet = fleet
        self._keys = keys
        self._teams = teams
        self._created = int(time.time())

    def routes(self) -> RouteTable:
        return {
            ("GET", "/v1/models"): self._list,
            ("GET", "/v1/models/*"): self._retrieve,
            ("DELETE", "/v1/models/*"): self._delete,
        }

    async def _list(self, context: RequestContext) -> web.Response:
        entries = self._entries(context)
        first, last = next(iter(entries), None), next(reversed(entries), None)
        page = {"has_more": False, "first_id": first, "last_id": last}
        return json_response({"object": "list", "data": list(entries.values()), **page})

    async def _retrieve(self, context: RequestContext) -> web.Response:
        return json_response(self._named_entry(context))

    async def _delete(self, context: RequestContext) -> web.Response:
        if not self._keys.authenticate(context.request).is_operator:
            raise HttpError(403, "only the key named default may remove a model")
        name = self._named_entry(context)["id"]
        if name in self._fleet.catalog.models:
            raise HttpError(409, f"{name} has a worker or is in ROUTER_MODELS, so it stays")
        self._fleet.forget_model(name)
        return json_response({"id": name, "object": "model", "deleted": True})

    def _named_entry(self, context: RequestContext) -> dict[str, Any]:
        entries, name = self._entries(context), context.request.path.removeprefix("/v1/models/")
        if name not in entries:
            message = f"no such model; this router serves {', '.join(map(repr, entries))}"
            raise HttpError(404, message, code="model_not_found")
        return entries[name]

    def _entries(self, context: RequestContext) -> dict[str, dict[str, Any]]:
        """Authenticate the caller, and return the models that its team may use."""
        team = self._teams.of(self._keys.authenticate(context.request))
        workers = self._fleet.workers(time.monotonic())
        entries = {
            name: self._entry(name) for name in filter(team.may_use, self._fleet.catalog.listed)
        }
        for worker in workers:
            for name, length in worker.offer.context_lengths.items():
                if entry := entries.get(name):
                    # The shortest, because a request may go to any of the model's workers.
                    entry["max_model_len"] = min(length, entry.get("max_model_len", length))
        return entries

    def _entry(self, name: str) -> dict[str, Any]:
        """Describe a model with the fields of OpenAI's client, and then those of Anthropic's."""
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "workergate",
            "type": "model",
            "display_name": name,
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
            "lifecycle": "active",
        }
