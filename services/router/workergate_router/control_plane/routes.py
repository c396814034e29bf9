"""These routes stand in for Vast's control plane, for its client and its workers."""

import logging
import math
import re
import time
from collections.abc import Callable
from typing import Annotated, Any, TypeVar

from aiohttp import web
from msgspec import Meta, Struct

from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable
from workergate.http.errors import HttpError
from workergate.runtime.credentials import matches
from workergate.runtime.http_server import json_response
from workergate.runtime.logs import LogLimiter
from workergate.settings import variables as var
from workergate.vast import wire
from workergate.vast.extensions import (
    INNER_URL_HEADER,
    ROUTER_HEADER,
    WORKER_HEADER,
    Bulletin,
    BulletinQuery,
    SharedScore,
)
from workergate_router.control_plane.scores import ScoreCache
from workergate_router.control_plane.ticket_desk import TicketDesk
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Pool
from workergate_router.fleet.worker import Worker, describe, error_of
from workergate_router.identity import ENDPOINT_ID, ENDPOINT_NAME
from workergate_router.small_bodies import decode_body, read_small_body
from workergate_router.teams.key_file import Key
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.registry import TeamRegistry
from workergate_router.teams.usage import Usage

log = logging.getLogger(__name__)


class _Credentials(Struct):
    api_key: str | None = None
    mtoken: str | None = None


class _RouteQuery(Struct):
    endpoint: str | None = None
    endpoint_id: int | None = None
    cost: Annotated[float, Meta(ge=0, le=1e15)] = 100.0
    request_idx: Annotated[int, Meta(ge=0, le=2**63 - 1)] | None = None
    model: str | None = None  # not one of Vast's


class _WorkersQuery(Struct):
    id: int


T = TypeVar("T")


class ControlPlane:
    def __init__(
        self,
        *,
        fleet: Fleet,
        issuer: TicketIssuer,
        desk: TicketDesk,
        keys: KeyRegistry,
        teams: TeamRegistry,
        usage: Usage,
        master_token: str,
        body_budget: BodyBudget,
        on_status: Callable[[list[Pool]], None],
    ) -> None:
        self._fleet = fleet
        self._issuer = issuer
        self._desk = desk
        self._keys = keys
        self._teams = teams
        self._usage = usage
        self._master_token = master_token
        self._body_budget = body_budget
        self._on_status = on_status
        self._scores = ScoreCache()
        self._log_limiter = LogLimiter(log)
        self._created_at = time.time()

    def routes(self) -> RouteTable:
        return {
            ("GET", "/pubkey"): self._public_key,
            ("POST", "/worker_status"): self._worker_status,
            ("POST", "/delete_requests"): self._delete_requests,
            ("POST", "/scores"): self._exchange_score,
            ("POST", "/bulletin"): self._bulletin,
            ("POST", "/route"): self._route,
            ("POST", "/get_endpoint_workers"): self._endpoint_workers,
            ("GET", "/api/v0/endptjobs"): self._endpoints,
            ("GET", "/api/v0/endptjobs/*"): self._one_endpoint,
        }

    async def _from_worker(self, context: RequestContext, shape: type[T]) -> T:
        body = await read_small_body(context.request, self._body_budget)
        if not matches(decode_body(body, _Credentials).mtoken or "", self._master_token):
            advice = "set its MASTER_TOKEN to what `workergate key --master-token` prints"
            self._log_limiter.warn("mtoken", f"refused a worker at {context.address}; {advice}")
            raise HttpError(401, f"the worker's mtoken is wrong; {advice}")
        return decode_body(body, shape)

    async def _from_client(self, context: RequestContext, shape: type[T]) -> tuple[Key, T]:
        body = await read_small_body(context.request, self._body_budget)
        key = self._keys.authenticate(
            context.request, decode_body(body, _Credentials).api_key or ""
        )
        return key, decode_body(body, shape)

    async def _public_key(self, _: RequestContext) -> web.Response:
        pem = self._issuer.public_key_pem
        return web.Response(body=pem, content_type="text/plain", headers={ROUTER_HEADER: "1"})

    async def _bulletin(self, context: RequestContext) -> web.Response:
        """Tell a worker which API keys are valid, which models exist, and the teams' shares."""
        query, now = await self._from_worker(context, BulletinQuery), time.monotonic()
        models = tuple(self._fleet.catalog.listed)
        # Vast's client tells only a worker which model it wants, and that one may have to be woken.
        for name in query.wanted_models.intersection(models):
            self._fleet.record_unserved(name, now, requests=0)
        reqnum = self._issuer.reqnums.latest(time.time())
        key_ids = frozenset(self._teams.of(key).ticket_key_id(key.id) for key in self._keys.valid)
        shares = self._teams.shares()
        return json_response(Bulletin(key_ids=key_ids, reqnum=reqnum, models=models, shares=shares))

    async def _worker_status(self, context: RequestContext) -> web.Response:
        status = await self._from_worker(context, wire.WorkerStatus)
        _check_numbers(status)
        _check_paths(status)
        # A worker that failed to boot may not know its address.
        url = _address("url", status.url) if status.url or not status.error_msg else ""
        inner = context.request.headers.get(INNER_URL_HEADER)
        inner_url = _address(INNER_URL_HEADER, inner) if inner else url
        needs_vast_tickets, now = WORKER_HEADER not in context.request.headers, time.monotonic()
        try:
            changed = self._fleet.record_status(
                status, inner_url, now, needs_vast_tickets=needs_vast_tickets
            )
        except HttpError as refusal:
            self._log_limiter.warn("id", str(refusal))
            raise
        if changed:
            log.info("%s", describe(changed, for_operator=True))
        if worker := self._fleet.find(status.id, now):
            worker.slots.worker_decides_turns = worker.offer.decides_turns
            self._fleet.update(worker, now)
            if status.usage:
                self._usage.record_report(status.usage, self._fleet.model_of(worker))
        self._on_status(self._fleet.pools_of(status.id))
        return json_response({"success": True}, headers={ROUTER_HEADER: "1"})

    async def _delete_requests(self, context: RequestContext) -> web.Response:
        # Only acknowledged: statuses tell the router the load.
        await self._from_worker(context, wire.DeleteRequests)
        return json_response({"success": True})

    async def _exchange_score(self, context: RequestContext) -> web.Response:
        """Answer with the newest benchmark of the workers that are like the caller."""
        return json_response(self._scores.exchange(await self._from_worker(context, SharedScore)))

    async def _route(self, context: RequestContext) -> web.Response:
        key, query = await self._from_client(context, _RouteQuery)
        _check_endpoint(query.endpoint, query.endpoint_id)
        model = query.model or None
        return json_response(
            await self._desk.answer(key, query.cost, model, query.request_idx, context)
        )

    async def _endpoint_workers(self, context: RequestContext) -> web.Response:
        key, query = await self._from_client(context, _WorkersQuery)
        _check_endpoint(None, query.id)
        return json_response([_listed(each, key) for each in self._fleet.workers(time.monotonic())])

    async def _endpoints(self, context: RequestContext) -> web.Response:
        return json_response({"success": True, "results": [self._endpoint(context)]})

    async def _one_endpoint(self, context: RequestContext) -> web.Response:
        endpoint = self._endpoint(context)
        if context.request.path.rstrip("/") != f"/api/v0/endptjobs/{ENDPOINT_ID}":
            raise HttpError(404, f"no such endpoint; this router has only id {ENDPOINT_ID}")
        return json_response({"success": True, "result": endpoint})

    def _endpoint(self, context: RequestContext) -> dict[str, Any]:
        return {
            "id": ENDPOINT_ID,
            "endpoint_name": ENDPOINT_NAME,
            "endpoint_state": "active",
            "api_key": self._keys.authenticate(context.request).secret,  # never another caller's
            "user_id": 0,
            "created_at": self._created_at,
        }


def _check_endpoint(name: str | None, number: int | None) -> None:
    advice = f"this router has one endpoint: {ENDPOINT_NAME!r}, with id {ENDPOINT_ID}"
    if name is None and number is None:
        raise HttpError(400, f"give `endpoint` or `endpoint_id`; {advice}")
    for given, known in ((name, ENDPOINT_NAME), (number, ENDPOINT_ID)):
        if given not in (None, known):
            raise HttpError(400, f"there is no endpoint {given!r:.100}; {advice}")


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
            raise HttpError(400, f"{name} is {value}; use a finite number")


def _check_paths(status: wire.WorkerStatus) -> None:
    """Refuse a route that is not a path, because the gateway writes it into its requests."""
    for route in status.serves.routes if status.serves else ():
        if not re.fullmatch(r"/[!-~]*", route.path):
            raise HttpError(400, f"it serves {route.path!r:.100}, which is not a path")


def _address(place: str, text: str) -> str:
    try:
        return var.url(text)
    except ValueError as advice:
        raise HttpError(400, f"{place} is {text!r:.100}; use {advice}") from None


def _listed(worker: Worker, key: Key) -> dict[str, Any]:
    status = worker.status
    not_ready = "ERROR" if status.error_msg else "MODEL_LOADING"
    return {
        "id": status.id,
        "status": "IDLE" if worker.ready else not_ready,  # Vast's word for "routable"
        "url": status.url,
        "error_msg": error_of(worker, for_operator=key.is_operator),
        "cur_load": status.cur_load,
        "new_load": status.new_load,
        "cur_perf": status.cur_perf,
        "perf": status.max_perf,
        "measured_perf": status.max_perf,
        "reqs_working": status.num_requests_working,
        "disk_usage": status.disk_usage,
        "demand_s": worker.demand_s,  # not one of Vast's
    }
