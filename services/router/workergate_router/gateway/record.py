"""A request's record gathers what happens to it, and enters that into the router's books once."""

import time

from msgspec import Struct

from workergate.http.context import RequestContext
from workergate.http.errors import HttpError
from workergate.payloads.reply_stats import Counts
from workergate.vast.usage import OWN, VAST
from workergate_router.attempt import Attempt, Completed, NotStarted, Result
from workergate_router.errors import status_of
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker
from workergate_router.gateway.access_log import AccessLine, AccessLog
from workergate_router.gateway.tokens import (
    claim_tokens,
    continued_counts,
    count_tokens,
    engine_seconds,
)
from workergate_router.request import GatewayRequest
from workergate_router.resuming.seam import Seam
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.teams.limiter import Limiter
from workergate_router.teams.limits import Hold, TokenClaim
from workergate_router.teams.metrics import Metrics
from workergate_router.teams.usage import Usage

_CLIENT_LEFT = 499  # nginx's status for a client that hung up
_UNSERVED = (429, 503, _CLIENT_LEFT)


class Books(Struct, frozen=True, kw_only=True):
    """These are all the places in which a request is counted."""

    fleet: Fleet  # for the demand
    limiter: Limiter
    usage: Usage
    metrics: Metrics
    access_log: AccessLog


class RequestRecord:
    """The request is counted when the record's `with` block ends, however it ends."""

    __slots__ = (
        *(
            "_began_at",
            "_books",
            "_context",
            "_counts",
            "_engine_s",
            "_is_demand",
            "_line",
            "_request",
            "_hold",
        ),
        *("_scheduler", "_sent_at", "status", "worker"),
    )

    def __init__(
        self, context: RequestContext, team: str, books: Books, scheduler: Scheduler, route: str
    ) -> None:
        self._context, self._books, self._scheduler = context, books, scheduler
        self._began_at = self._sent_at = time.monotonic()
        self._line = AccessLine(context.trace.request_id, team, route or self._route_label())
        self._request: GatewayRequest | None = None
        self._hold: Hold | None = None
        self._counts: Counts | None = None
        self._engine_s: float | None = None  # None while there is nothing to bill
        # A request that ends unserved is demand for more workers. This is false if its team's limit
        # has refused it, or if a worker reports its load already.
        self._is_demand = False
        self.status = _CLIENT_LEFT  # unless it ends in another way
        self.worker: Worker | None = None  # the one that has the request, or may have

    def __enter__(self) -> None:
        trace = self._context.trace
        trace.begin("gateway", self._line.route, self._context.request)
        trace.set_attribute("key", self._line.team)

    def begin(self, request: GatewayRequest) -> None:
        self._request, self._is_demand = request, True
        self._context.request_idx = self._line.request_idx = request.request_idx

    async def reserve(self, request: GatewayRequest) -> None:
        """Reserve the request in its team's limits, or raise a 429."""
        team, worker = request.team, self._scheduler.likely_worker(request)
        claim = claim_tokens(request, worker) if team.has_token_limit else TokenClaim()
        if request.spare:
            claim = claim._replace(is_spare=True)
        self._is_demand = False
        self._hold = await self._books.limiter.reserve(team, claim, self._context)
        self._is_demand = True

    def begin_attempt(self, attempt: Attempt, moves: int) -> None:
        line, self._sent_at = self._line, time.monotonic()
        line.model, line.worker, line.attempts = attempt.model, attempt.worker.id, line.attempts + 1
        line.served_by = VAST if attempt.ticket else OWN
        if not line.route and attempt.route in attempt.worker.offer.routes:
            line.route = attempt.route.path
        if not moves:
            line.wait_ms = int((self._sent_at - self._began_at) * 1000)
        elif moves > line.moves:
            line.moves = moves
            self._books.metrics.record_move(line.model, line.team)
            self._context.trace.set_attribute("moves", moves)

    def end_attempt(self, attempt: Attempt, result: Result, seam: Seam | None) -> float:
        """Count an attempt's usage, and return the engine time that it took.

        However often a request moves, its team pays for one prompt and one answer.
        """
        request = self._request
        assert request
        if isinstance(result, NotStarted):
            # Our workers report only a final attempt's refusal, but the PyWorker reports each one.
            if result.is_refusal and (attempt.is_final or not attempt.worker.has_offer):
                self._is_demand = False
            return 0
        self._is_demand = False
        if not (isinstance(result, Completed) and result.error):
            self.worker = attempt.worker
        now, counts = time.monotonic(), None
        if result.reply_stats is not None:
            counts = count_tokens(request.payload, attempt, result.reply_stats)
        is_continuation = seam is not None and seam.answer_tokens > 0
        added = counts
        if seam and counts and is_continuation:
            added, counts = continued_counts(counts, seam)
        engine_s = engine_seconds(attempt, added, now - self._sent_at, now)
        if result.reply_stats is not None:  # an attempt that the worker failed is not billed
            earlier_s = self._engine_s if is_continuation else 0
            self._counts, self._engine_s = counts, (earlier_s or 0) + engine_s
        return engine_s

    def finish(self, status: int, first_byte_at: float) -> None:
        """Record that a reply has been sent."""
        assert self._request
        self.status, line = status, self._line
        if status < 300 and not self._request.spare:  # a batch's line may wait for hours
            now = time.monotonic()
            first_byte_s, whole_s = (first_byte_at or now) - self._began_at, now - self._began_at
            self._books.metrics.record_times(line.model, line.team, first_byte_s, whole_s)
            line.first_byte_ms = int(first_byte_s * 1000)
        elif status >= 500:
            self._context.trace.record_failure()

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        request, line, books, now = self._request, self._line, self._books, time.monotonic()
        line.status, line.total_ms = self.status, int((now - self._began_at) * 1000)
        if isinstance(error, HttpError):
            line.status = status_of(error)
        elif isinstance(error, Exception) and not isinstance(error, ConnectionError):
            line.status = 500
        if request and not line.attempts:
            line.model = self._scheduler.model_for(request)
        line.route = line.route or self._route_label()  # its worker may have joined meanwhile
        if self._engine_s is not None:
            self._bill(self._counts, self._engine_s)
        if self._hold:
            tokens = line.input_tokens + line.output_tokens
            books.limiter.settle(self._hold, tokens if self.worker else None)
        # More workers of the router's own would have served what has gone to Vast.
        is_unserved = (self._is_demand and line.status in _UNSERVED) or line.served_by == VAST
        if is_unserved and not (request and request.spare):
            books.fleet.record_unserved(line.model, now)
        books.metrics.record_request(line.model, line.team, line.route, line.status)
        books.access_log.add(line)
        self._context.trace.set_attribute("model", line.model)

    def _bill(self, counts: Counts | None, engine_s: float) -> None:
        line = self._line
        self._books.usage.record(line.team, line.model, counts, engine_s, line.served_by)
        line.engine_ms = round(engine_s * 1000)
        if counts:
            self._books.metrics.record_tokens(line.model, line.team, counts)
            line.input_tokens, line.output_tokens = round(counts.prompt), round(counts.answer)
            line.cached_tokens = counts.cached or 0
            line.estimated = counts.prompt_is_estimate or counts.answer_is_estimate

    def _route_label(self) -> str:
        """Return the path only if it is known, so that no client can invent a label."""
        path = self._context.request.path
        return path if path in self._books.fleet.catalog.paths else ""
