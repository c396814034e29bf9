"""The routes of Vast's control plane that its client and its workers use, for one endpoint."""

import logging
import math
import time
from typing import Annotated, Any, TypeVar

from aiohttp import web
from msgspec import Meta, Struct

from workergate.runtime.http_server import json_response
from workergate.runtime.logs import Throttle
from workergate.settings import variables as var
from workergate.vast import wire
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.fleet import Fleet, Worker, describe
from workergate_router.identity import ENDPOINT_ID, ENDPOINT_NAME
from workergate_router.inbound import RefusalError, decode_body, matches, read_body, require_key

log = logging.getLogger(__name__)

_MAX_BODY_MB = 2  # ten times a full post of deletions


class _Credentials(Struct):
    api_key: str | None = None
    mtoken: str | None = None


class _RouteQuery(Struct):
    endpoint: str | None = None
    endpoint_id: int | None = None
    cost: Annotated[float, Meta(ge=0, le=1e15)] = 100.0
    request_idx: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None


class _WorkersQuery(Struct):
    id: int


T = TypeVar("T")


class ControlPlane:
    def __init__(self, fleet: Fleet, office: TicketIssuer, api_key: str, master_token: str) -> None:
        self._fleet = fleet
        self._issuer = office
        self._api_key = api_key
        self._master_token = master_token
        self._throttle = Throttle(log)
        self._endpoint = {
            "id": ENDPOINT_ID,
            "endpoint_name": ENDPOINT_NAME,
            "endpoint_state": "active",
            "api_key": api_key,
            "user_id": 0,
            "created_at": time.time(),
        }

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/pubkey/", self._public_key),
            web.post("/worker_status/", self._worker_status),
            web.post("/delete_requests/", self._delete_requests),
            web.post("/route/", self._route),
            web.post("/get_endpoint_workers/", self._endpoint_workers),
            web.get("/api/v0/endptjobs/", self._endpoints),
            web.get("/api/v0/endptjobs/{id}/", self._one_endpoint),
        ]

    async def _from_worker(self, request: web.Request, shape: type[T]) -> T:
        body = await read_body(request, _MAX_BODY_MB)
        if not matches(decode_body(body, _Credentials).mtoken or "", self._master_token):
            advice = "set its MASTER_TOKEN to what `workergate key --master-token` prints"
            self._throttle.warn("mtoken", f"refused a worker at {request.remote}; {advice}")
            raise RefusalError(401, f"the worker's mtoken is wrong; {advice}")
        return decode_body(body, shape)

    async def _from_client(self, request: web.Request, shape: type[T]) -> T:
        body = await read_body(request, _MAX_BODY_MB)
        require_key(request, self._api_key, decode_body(body, _Credentials).api_key or "")
        return decode_body(body, shape)

    async def _public_key(self, _: web.Request) -> web.Response:
        return web.Response(body=self._issuer.public_key_pem, content_type="text/plain")

    async def _worker_status(self, request: web.Request) -> web.Response:
        status = await self._from_worker(request, wire.WorkerStatus)
        _check_numbers(status)
        # A worker that failed to boot may not know its address.
        url = _address("url", status.url) if status.url or not status.error_msg else ""
        inner = request.headers.get(wire.INNER_URL_HEADER)
        inner_url = _address(wire.INNER_URL_HEADER, inner) if inner else url
        if self._fleet.hear(status, inner_url, time.monotonic()):
            log.info("%s", describe(status))
        return json_response({"success": True})

    async def _delete_requests(self, request: web.Request) -> web.Response:
        # Only acknowledged: the router keeps no queue, and statuses tell it the load.
        await self._from_worker(request, wire.DeleteRequests)
        return json_response({"success": True})

    async def _route(self, request: web.Request) -> web.Response:
        query = await self._from_client(request, _RouteQuery)
        _check_endpoint(query.endpoint, query.endpoint_id)
        request_idx = query.request_idx or self._issuer.new_request_idx()
        now = time.monotonic()
        if worker := self._fleet.route(query.cost, now):
            return json_response(self._issuer.issue(worker.status, query.cost, request_idx))
        why = self._fleet.why_not_ready(now)
        return json_response({"endpoint": ENDPOINT_NAME, "request_idx": request_idx, "status": why})

    async def _endpoint_workers(self, request: web.Request) -> web.Response:
        _check_endpoint(None, (await self._from_client(request, _WorkersQuery)).id)
        return json_response([_listed(worker) for worker in self._fleet.workers(time.monotonic())])

    async def _endpoints(self, request: web.Request) -> web.Response:
        require_key(request, self._api_key)
        return json_response({"success": True, "results": [self._endpoint]})

    async def _one_endpoint(self, request: web.Request) -> web.Response:
        require_key(request, self._api_key)
        if request.match_info["id"] != str(ENDPOINT_ID):
            raise RefusalError(404, f"no such endpoint; this router has only id {ENDPOINT_ID}")
        return json_response({"success": True, "result": self._endpoint})


def _check_endpoint(name: str | None, number: int | None) -> None:
    advice = f"this router has one endpoint: {ENDPOINT_NAME!r}, with id {ENDPOINT_ID}"
    if name is None and number is None:
        raise RefusalError(400, f"give `endpoint` or `endpoint_id`; {advice}")
    for given, known in ((name, ENDPOINT_NAME), (number, ENDPOINT_ID)):
        if given not in (None, known):
            raise RefusalError(400, f"there is no endpoint {given!r:.100}; {advice}")


def _check_numbers(status: wire.WorkerStatus) -> None:
    for name in (
        "max_perf",
        "cur_load",
        "new_load",
        "rej_load",
        "cur_perf",
        "disk_usage",
        "loadtime",
    ):
        if not math.isfinite(value := getattr(status, name)):
            raise RefusalError(400, f"{name} is {value}; use a finite number")


def _address(place: str, text: str) -> str:
    try:
        return var.url(text)
    except ValueError as advice:
        raise RefusalError(400, f"{place} is {text!r:.100}; use {advice}") from None


def _listed(worker: Worker) -> dict[str, Any]:
    status = worker.status
    not_ready = "ERROR" if status.error_msg else "MODEL_LOADING"
    return {
        "id": status.id,
        "status": "IDLE" if worker.ready else not_ready,  # Vast's word for "routable"
        "url": status.url,
        "error_msg": status.error_msg,
        "cur_load": status.cur_load,
        "new_load": status.new_load,
        "cur_perf": status.cur_perf,
        "perf": status.max_perf,
        "measured_perf": status.max_perf,
        "reqs_working": status.num_requests_working,
        "disk_usage": status.disk_usage,
        "demand_s": worker.demand_s,  # not one of Vast's
    }
