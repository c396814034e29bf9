"""A request's record gathers what happens to it, for the usage, demand, trace and log."""

import logging
import time

from workergate.http.context import RequestContext
from workergate.http.errors import HttpError
from workergate_router.attempt import Attempt, Completed, NotStarted, Result
from workergate_router.errors import status_of
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.tokens import count_tokens
from workergate_router.request import JOB_ROUTES, GatewayRequest
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.teams.key_file import Key
from workergate_router.teams.usage import Usage

log = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # nginx's status for a client that hung up
# A request that ends in one of these is demand for more workers.
_UNSERVED = (429, 503, _CLIENT_LEFT)


class RequestRecord:
    """The request is counted once, when the record's `with` block ends."""

    __slots__ = (
        *("_began_at", "_context", "_fleet", "_is_reported", "_key", "_model", "_request"),
        *("_route", "_scheduler", "_usage", "status", "worker_id"),
    )

    def __init__(
        self, context: RequestContext, key: Key, usage: Usage, fleet: Fleet, scheduler: Scheduler
    ) -> None:
        self._context, self._key = context, key
        self._usage, self._fleet, self._scheduler = usage, fleet, scheduler
        self._began_at = time.monotonic()
        self._route = self._route_label()
        self._request: GatewayRequest | None = None
        self._model: str | None = None
        self._is_reported = False  # whether a worker reports its load, as served or as rejected
        self.status = _CLIENT_LEFT  # unless it ends in another way
        self.worker_id: int | None = None  # of the worker that has the request, or may have

    def __enter__(self) -> None:
        trace = self._context.trace
        trace.begin("gateway", self._route, self._context.request)
        trace.set_attribute("key", self._key.name)

    def begin(self, request: GatewayRequest) -> None:
        self._request = request
        self._context.request_idx = request.request_idx

    def add(self, attempt: Attempt, result: Result) -> None:
        """Record an attempt. This is the one place where tokens are counted."""
        request, self._model = self._request, attempt.model
        assert request
        if isinstance(result, NotStarted):
            # Our workers report only a final attempt's refusal, but the PyWorker reports each one.
            is_reported = attempt.is_final or not attempt.worker.has_offer
            self._is_reported |= is_reported and result.is_refusal
            return
        self._is_reported = True
        if not (isinstance(result, Completed) and result.error):
            self.worker_id = attempt.worker.id
        if request.job or result.reply_stats is None:
            return
        if counts := count_tokens(request.payload, attempt, result.reply_stats):
            self._usage.record_tokens(attempt.model, self._key.name, counts)

    def finish(self, status: int, first_byte_at: float) -> None:
        """Record that a reply has been sent."""
        assert self._request
        self.status = status
        if status < 300 and not self._request.job:
            now = time.monotonic()
            first_byte_s, whole_s = (first_byte_at or now) - self._began_at, now - self._began_at
            self._usage.record_times(self._model or "", self._key.name, first_byte_s, whole_s)
        elif status >= 500:
            self._context.trace.record_failure()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        request, model, status = self._request, self._model, self.status
        if isinstance(error, HttpError):
            status = status_of(error)
        elif isinstance(error, Exception) and not isinstance(error, ConnectionError):
            status = 500
        if model is None:
            model = self._scheduler.model_for(request) if request else ""
        route = self._route or self._route_label()  # its worker may have joined meanwhile
        self._usage.record_request(model, self._key.name, route, status)
        if request and status in _UNSERVED and not self._is_reported:
            self._fleet.record_unserved(model, time.monotonic())
        self._context.trace.set_attribute("model", model)
        if log.isEnabledFor(logging.DEBUG):
            about = {"request_idx": self._context.request_idx}
            log.debug("%s of key %s ended: %d", route, self._key.name, status, extra=about)

    def _route_label(self) -> str:
        """Return the path only if it is known, so that no client can invent a label."""
        path = self._context.request.path
        return path if path in self._fleet.catalog.paths or path in JOB_ROUTES else ""
