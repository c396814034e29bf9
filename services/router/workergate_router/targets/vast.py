"""This module gets a ticket from one of Vast's endpoints, and meets the worker that it names.

Only Vast ever sees a key: the console gets the account's, and /route/ the endpoint's.
"""

import asyncio
import collections
import contextlib
import logging
import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from workergate.http.upstream import UpstreamError
from workergate.runtime.logs import LogLimiter, printable
from workergate.settings import variables as var
from workergate.settings.redaction import HIDDEN
from workergate.vast import client as vast
from workergate.vast.extensions import OFFER_PATH, Offer, OfferQuery
from workergate_router.fleet.endpoint import Endpoint, RentedWorker
from workergate_router.targets.worker_clients import Exchange, WorkerClients, failure_of

log = logging.getLogger(__name__)

_CALLS_AT_ONCE = 64
_LOOK_UP_GAP_S = 3  # the console refuses calls that come closer together
_OFFER_S = 6
_NOT_READY_S = 1
# After an error with one of these, the endpoint's key may have expired, or it has been replaced.
_STALE_ENDPOINT = (200, 400, 401, 403, 404)


class Grant(NamedTuple):
    worker: RentedWorker
    ticket: dict[str, Any]


class Query(msgspec.Struct):
    """A query is one request as Vast sees it."""

    cost: float
    request_idx: int  # 0 until Vast has given one


class WrongSetupError(Exception):
    """Vast knows neither the account's key nor the endpoint, so asking again is useless."""


class TicketSource:
    def __init__(
        self,
        endpoint: Endpoint,
        client: vast.ControlPlaneClient,
        workers: WorkerClients,
        shares: Callable[[], dict[str, float]],
    ) -> None:
        self.endpoint = endpoint
        self._client = client
        self._workers = workers
        self._shares = shares
        self._calls = asyncio.Semaphore(_CALLS_AT_ONCE)
        self._looking_up = asyncio.Lock()
        self._looked_up_at = -math.inf
        self._found: vast.Endpoint | vast.ControlPlaneError | None = None
        self._meetings: dict[int, asyncio.Lock] = collections.defaultdict(asyncio.Lock)
        self._log_limiter = LogLimiter(log)

    async def check(self) -> None:
        """Look the endpoint up, so that a mistake is logged before the first request."""
        with contextlib.suppress(WrongSetupError):
            try:
                await self._look_up()
            except vast.ControlPlaneError as error:
                self._record_problem(error)

    async def ask(self, query: Query) -> Grant | None:
        """Ask once, and return a ticket for a worker that takes requests, if Vast has one.

        Raise WrongSetupError, or ControlPlaneError if this call has failed.
        """
        endpoint = self.endpoint
        try:
            answer = await self._route(query)
            worker = await self._worker_of(answer) if answer.get("url") else None
        except vast.ControlPlaneError as error:
            self._record_problem(error)
            raise
        endpoint.problem = ""
        if worker is None:
            endpoint.status = printable(str(answer.get("status") or "no worker is ready"))[:300]
            return None
        # Vast goes on naming a lost worker until it notices the loss.
        if worker.takes_requests(time.monotonic()):
            await self._meet(worker, answer)
        if not worker.takes_requests(time.monotonic()):
            endpoint.status = worker.last_refusal[1]
            return None
        endpoint.latest, endpoint.status, worker.ticket = worker, "", answer
        return Grant(worker, answer)

    async def _route(self, query: Query) -> dict[str, Any]:
        found = await self._look_up()
        try:
            async with self._calls:
                fields = {"endpoint": found.endpoint_name, **msgspec.structs.asdict(query)}
                answer = await self._client.route(found, fields)
            if isinstance(index := answer.get("request_idx"), int):
                query.request_idx = index
            if not answer.get("url") and (error_text := _error_in(answer)):
                self.endpoint.status = "it answers with an error; the router's log has the cause"
                raise vast.ControlPlaneError(error_text.replace(found.api_key, HIDDEN)[:300], 200)
            return answer
        except vast.ControlPlaneError as error:
            if error.status in _STALE_ENDPOINT and self._found is found:
                self._found = None
            raise

    async def _look_up(self) -> vast.Endpoint:
        """Return the endpoint with its key. All waiting requests share one call to the console."""
        async with self._looking_up:
            gap_s = self._looked_up_at + _LOOK_UP_GAP_S - time.monotonic()
            if self._found is None or (gap_s <= 0 and isinstance(self._found, Exception)):
                await asyncio.sleep(gap_s)
                try:
                    self._found = await self._client.endpoint_named(self.endpoint.name)
                except vast.ControlPlaneError as error:
                    self._found = error
                self._looked_up_at = time.monotonic()
        if isinstance(found := self._found, vast.Endpoint):
            return found
        if found.is_transient:
            raise vast.ControlPlaneError(str(found), found.status)
        self._record_problem(found)
        raise WrongSetupError

    async def _worker_of(self, ticket: dict[str, Any]) -> RentedWorker:
        try:
            url = var.url(str(ticket["url"]))
        except ValueError:
            raise vast.ControlPlaneError("/route/ gave a ticket without an address") from None
        tls = await self._client.worker_tls() if url.startswith("https:") else None
        return self.endpoint.worker_at(url, tls, time.monotonic())

    async def _meet(self, worker: RentedWorker, ticket: dict[str, Any]) -> None:
        """Ask the worker what it serves, and tell it the teams' shares, every now and then."""
        if time.monotonic() < worker.offer_expires_at:
            return
        async with self._meetings[worker.id]:
            now, client = time.monotonic(), self._workers.of(worker)
            if now < worker.offer_expires_at or not worker.takes_requests(now):
                return
            try:
                await asyncio.wait_for(self._read_offer(worker, ticket), _OFFER_S)
            except UpstreamError as error:
                self._workers.eject(client, failure_of(error))
            except asyncio.TimeoutError:
                self._workers.eject(client, f"{client.name} does not answer")
        self._meetings.pop(worker.id, None)

    async def _read_offer(self, worker: RentedWorker, ticket: dict[str, Any]) -> None:
        with Exchange(self._workers.of(worker)) as exchange:
            body = msgspec.json.encode({"auth_data": ticket, "payload": OfferQuery(self._shares())})
            reply = await exchange.post(OFFER_PATH, body, b"")
            if reply.status == 429 or reply.status >= 500:
                worker.last_refusal = 503, f"worker {worker.id} is not ready"
                worker.slow_start.cool_down(time.monotonic() + _NOT_READY_S)
                return
            offer = None
            if reply.status == 200:
                await reply.read_to_end()
                with contextlib.suppress(ValueError):
                    offer = msgspec.json.decode(reply.take_body(), type=Offer)
        if not worker.ticket:
            log.info("worker %d is at %s, for %s", worker.id, worker.inner_url, self._title)
        worker.record_offer(offer, time.monotonic())

    @property
    def _title(self) -> str:
        return f"Vast's endpoint {self.endpoint.name}"

    def _record_problem(self, error: vast.ControlPlaneError) -> None:
        self.endpoint.problem = f"{self._title}: {printable(str(error))}"
        self._log_limiter.warn("vast", self.endpoint.problem)


def _error_in(answer: dict[str, Any]) -> str:
    """Return the error that Vast has sent with the status 200, or "" if there is none."""
    error = answer.get("error_msg") or answer.get("error")
    if error or answer.get("success") is False:
        return str(answer.get("msg") or error or "it refuses, and gives no reason")
    return ""
