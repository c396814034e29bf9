"""The meter follows the cost of each open request, and works out the worker's score from that."""

import math

from workergate.bus.events import ActualWork, Opened, Outcome
from workergate.bus.signals import PROMPT_TOKEN_WORKLOAD, EngineMetrics, EngineState, TokenCounts
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.backends.exchange import ExchangeResult
from workergate_proxy.metering.clock import EngineClock
from workergate_proxy.metering.counters import Counters
from workergate_proxy.metering.estimates import Estimates
from workergate_proxy.metering.latency import LatencyTarget, work_ahead
from workergate_proxy.metering.learned import Learned
from workergate_proxy.metering.pricing import Pricing
from workergate_proxy.metering.request_cost import RequestCost
from workergate_proxy.metering.throughput import ThroughputEstimator

_HEADROOM = 1.25  # for a request that has outgrown its estimate
_RECENT_S = 4  # the traffic that the score is for, in seconds of the engine's time
_WIDEST_RATIO = 50  # between workload and cost, for traffic that has next to none of either
_NOTHING = ActualWork(0.0)
_SERVED, _CANCELLED = Outcome.SERVED, Outcome.CANCELLED  # quicker to look up


class Meter:
    """The meter estimates nothing until it has a benchmark's costs. It reads no clock itself."""

    def __init__(
        self,
        journal: Journal,
        slo_ttft_s: float | None,
        max_concurrency: int | None,
        restored: Learned | None = None,
    ) -> None:
        self.score = 0.0
        self.learned: Learned | None = None
        self.target: LatencyTarget | None = None
        self.queued_workload = 0.0  # the workload of the queued jobs that are not tracked yet
        self._journal = journal
        self._slo_ttft_s = slo_ttft_s
        self._max_concurrency = max_concurrency or math.inf
        self._restored = restored
        self._clock = EngineClock()
        self._open_requests: dict[int, RequestCost] = {}
        self._settled_workload = self._settled_cost = 0.0
        self._first_score = 0.0
        self._is_given = False

    @property
    def slots(self) -> int:
        return self._clock.slots

    def calibrate(self, engine: EngineState, now: float) -> None:
        if not engine.costs:
            self._restored, self.learned, self.score = self.learned or self._restored, None, 0
            return
        before = self.learned and (self.learned.costs, self._first_score, self._is_given)
        if before != (engine.costs, engine.score, engine.score_is_given):
            self._start_from(engine, now)
        self._throughput.has_first_score = engine.score_is_first
        self._estimates.context_length = max(engine.context_lengths.values(), default=0)

    def on_metrics(self, sample: EngineMetrics, now: float) -> None:
        if self.learned:
            self._throughput.on_metrics(sample, now)
            self._raise_slots_to(sample.running or 0, now)

    def on_token_counts(self, counts: TokenCounts) -> None:
        if self.learned:
            self._counters.on_token_counts(counts, len(self._open_requests))

    def estimate(self, route: LoadedRoute, engine_request: EngineRequest) -> RequestCost | None:
        return self._estimates.estimate(route, engine_request) if self.learned else None

    def late_by_s(self, request: RequestCost, now: float, part: float = 1) -> float:
        """Return by how much the first token would miss the latency target; 0 or less if not.

        The request waits for this `part` of the load, which is less where teams take turns.
        """
        if self.target is None:
            return 0
        self._clock.advance(now)
        rate = self._clock.rate
        ahead = work_ahead(
            self._open_requests.values(), self._pricing.decoded, self.slots, rate, now
        )
        wait_s = part * (ahead / rate + self.queued_workload / self.score)
        request.due_at = now + wait_s + request.prefill / rate
        return self.target.excess_s(wait_s, request.prefill / rate, now)

    def open(self, request: RequestCost, entry: Opened, now: float) -> None:
        self._open_requests[entry.id], request.entry, request.admitted_at = (
            request,
            entry,
            now,
        )

    def start(self, request: RequestCost, now: float) -> None:
        self._clock.start(request, now)

    def stop(self, request: RequestCost, now: float) -> None:
        """Record that the engine has finished with the request, or that it has left the queue."""
        assert request.entry
        if not request.is_stopped:
            request.is_stopped = True
            del self._open_requests[request.entry.id]
            self._clock.stop(request, now)

    def actual_work(
        self, request: RequestCost, result: ExchangeResult, now: float
    ) -> ActualWork | None:
        """Return the work that the engine really did for an ended request, and learn from it.

        Return None if the worker failed or refused it: its estimate then counts as demand.
        """
        outcome, pricing = result.outcome, self._pricing
        self.stop(request, now)
        is_whole = outcome is _SERVED
        engine_had_started = request.share_s or request.events
        if not (is_whole or (outcome is _CANCELLED and engine_had_started)):
            is_demand = outcome not in (_CANCELLED, Outcome.CALLER_ERROR)
            priced = pricing.without_speed_sample(request, None if is_demand else _NOTHING)
        elif request.size:
            priced = pricing.by_tokens(request, is_whole=is_whole, now=now)
        else:
            priced = pricing.by_formula(request, is_whole=is_whole)
        if request.share_s or priced.cost:
            self._throughput.record_request(
                priced.least, priced.most, priced.took_s, self.slots, now
            )
        if is_whole and priced.least and not (request.size and request.size.has_links):
            self._throughput.correct_first_score(
                priced.least, priced.most, priced.took_s, request.share_s, now - request.admitted_at
            )
        if priced.actual_work:
            self._settled_workload += priced.actual_work.workload
            self._settled_cost += priced.cost
            request.priced_s = priced.cost / self._clock.rate
        if self.target and request.events:
            began_at = request.admitted_at
            self.target.record_first_token(
                request.due_at - began_at, result.first_byte_at - began_at
            )
        return priced.actual_work

    def tick(self, now: float) -> None:
        """Call this once a second. It raises outgrown estimates, and updates the score."""
        if not (learned := self.learned):
            return
        clock, open_requests = self._clock, self._open_requests.values()
        clock.advance(now)
        for request in open_requests:
            decoded = self._pricing.decoded(request)
            if decoded > request.decode and request.decode < request.max_decode:
                self._raise_estimate(request, min(_HEADROOM * decoded, request.max_decode))
        sent = [request for request in open_requests if request.is_sent]
        self._throughput.tick(
            now,
            at_engine=len(sent),
            downloading=sum(
                bool(request.size and request.size.has_links and not request.events)
                for request in sent
            ),
            held_back=len(open_requests) - len(sent),
        )
        clock.engine_queues = self._throughput.engine_queues
        self._estimates.tick()
        self._update_score(learned)

    def _start_from(self, engine: EngineState, now: float) -> None:
        costs, learned = engine.costs, self.learned or self._restored
        assert costs
        if not learned or learned.costs != costs:
            learned = Learned.from_benchmark(costs, engine.score)
        self.learned, self._restored = learned, None
        self._first_score, self._is_given = engine.score, engine.score_is_given
        # A score that the user has set is never changed, so workloads must be this engine's costs.
        own = costs.prompt_token or 0
        prompt_workload = own if self._is_given else PROMPT_TOKEN_WORKLOAD
        self._estimates = Estimates(learned, prompt_workload)
        self._counters = Counters(learned)
        self._throughput = ThroughputEstimator(learned, now)
        self._pricing = Pricing(
            learned, self._clock, self._estimates, self._counters, prompt_workload
        )
        self._clock.calibrate(costs, engine.curve)
        self._clock.slots = costs.saturating
        self._raise_slots_to(engine.limits.slots, now)
        # Without tokens, the benchmark's limit on the load keeps the target.
        target_s = None if costs.prompt_token is None else self._slo_ttft_s
        self.target = LatencyTarget(target_s) if target_s else None
        self._update_score(learned)

    def _raise_slots_to(self, running: float, now: float) -> None:
        self._clock.set_slots(int(min(max(self.slots, running), self._max_concurrency)), now)

    def _raise_estimate(self, request: RequestCost, decode: float) -> None:
        assert request.entry
        request.workload, request.decode = (
            request.workload + decode - request.decode,
            decode,
        )
        self._journal.update_workload(request.entry, request.workload)

    def _update_score(self, learned: Learned) -> None:
        """Make the score the workload that the engine serves in a second of such traffic.

        Open requests count too, so that the score is ready for their load when that is reported.
        """
        self._clock.rate = rate = learned.costs.score * learned.speed
        kept = math.exp(-self._settled_cost / (_RECENT_S * rate))
        learned.recent_workload = kept * learned.recent_workload + self._settled_workload
        learned.recent_cost = kept * learned.recent_cost + self._settled_cost
        self._settled_workload = self._settled_cost = 0.0
        open_requests = self._open_requests.values()
        workload = learned.recent_workload + sum(request.workload for request in open_requests)
        cost = learned.recent_cost + sum(
            request.prefill + request.decode for request in open_requests
        )
        followed = rate * min(max(workload / cost, 1 / _WIDEST_RATIO), _WIDEST_RATIO)
        self.score = self._first_score if self._is_given else followed
