"""The open requests' tabs, and the score that follows from them. The time is passed in."""

import math

from workergate.bus.events import ActualCost, Opened, Outcome
from workergate.bus.signals import PROMPT_TOKEN_WORKLOAD, EngineMetrics, EngineState, TokenCounts
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.engine.exchange import ExchangeResult
from workergate_proxy.metering.capacity import Capacity
from workergate_proxy.metering.clock import EngineClock
from workergate_proxy.metering.counters import Counters
from workergate_proxy.metering.estimates import Estimates
from workergate_proxy.metering.latency import LatencyTarget, work_ahead
from workergate_proxy.metering.learned import Learned
from workergate_proxy.metering.request_cost import RequestCost
from workergate_proxy.metering.settlement import Settlement

_HEADROOM = 1.25  # for a request that has outgrown its estimate
_RECENT_S = 4  # the traffic that the score is for, in seconds of the engine's time
_WIDEST_RATIO = 50  # between workload and cost, for traffic that has next to none of either
_NOTHING = ActualCost(0.0)
_SERVED, _CANCELLED = Outcome.SERVED, Outcome.CANCELLED  # quicker to look up


class Meter:
    """Until it has a benchmark's costs, it weighs nothing."""

    def __init__(
        self,
        journal: Journal,
        slo_ttft_s: float | None,
        max_concurrency: int | None,
        remembered: Learned | None = None,
    ) -> None:
        self.score = 0.0
        self.learned: Learned | None = None
        self.target: LatencyTarget | None = None
        self.parked = 0.0  # the workload of the queued jobs that have no tab yet
        self._journal = journal
        self._slo_ttft_s = slo_ttft_s
        self._max_concurrency = max_concurrency or math.inf
        self._remembered = remembered
        self._clock = EngineClock()
        self._tabs: dict[int, RequestCost] = {}
        self._settled_workload = self._settled_cost = 0.0
        self._first_score = 0.0
        self._is_given = False

    @property
    def slots(self) -> int:
        return self._clock.slots

    def calibrate(self, engine: EngineState, now: float) -> None:
        if not engine.costs:
            self._remembered, self.learned, self.score = self.learned or self._remembered, None, 0
            return
        before = self.learned and (self.learned.costs, self._first_score, self._is_given)
        if before != (engine.costs, engine.score, engine.score_is_given):
            self._start_from(engine, now)
        self._estimates.context_length = max(engine.context_lengths.values(), default=0)

    def note_sample(self, sample: EngineMetrics, now: float) -> None:
        if self.learned:
            self._capacity.note_gauges(sample, now)
            self._note_running(sample.running or 0, now)

    def note_counts(self, counts: TokenCounts) -> None:
        if self.learned:
            self._counters.note_reading(counts, len(self._tabs))

    def weigh(self, route: LoadedRoute, request: EngineRequest) -> RequestCost | None:
        return self._estimates.weigh(route, request) if self.learned else None

    def late_by_s(self, tab: RequestCost, now: float) -> float:
        """Above 0, admitting it would miss the latency target."""
        if self.target is None:
            return 0
        self._clock.advance(now)
        rate = self._clock.rate
        ahead = work_ahead(self._tabs.values(), self._settlement.written, self.slots, rate, now)
        wait_s = ahead / rate + self.parked / self.score
        tab.due_at = now + wait_s + tab.reading / rate
        return self.target.excess_s(wait_s, tab.reading / rate, now)

    def open(self, tab: RequestCost, entry: Opened, now: float) -> None:
        self._tabs[entry.id], tab.entry, tab.admitted_at = tab, entry, now

    def start(self, tab: RequestCost, now: float) -> None:
        self._clock.start(tab, now)

    def stop(self, tab: RequestCost, now: float) -> None:
        """The engine has let go of it, or it has left the queue."""
        assert tab.entry
        if not tab.is_stopped:
            tab.is_stopped = True
            del self._tabs[tab.entry.id]
            self._clock.stop(tab, now)

    def settle(self, tab: RequestCost, ending: ExchangeResult, now: float) -> ActualCost | None:
        """Return None if the worker failed or refused it, so that its estimate stays demand."""
        outcome, settlement = ending.outcome, self._settlement
        self.stop(tab, now)
        is_whole = outcome is _SERVED
        if not (is_whole or (outcome is _CANCELLED and (tab.share_s or tab.events))):
            is_demand = outcome not in (_CANCELLED, Outcome.CALLER_ERROR)
            settled = settlement.of_unknown_work(tab, None if is_demand else _NOTHING)
        elif tab.size:
            settled = settlement.by_tokens(tab, is_whole=is_whole, now=now)
        else:
            settled = settlement.by_formula(tab, is_whole=is_whole)
        if tab.share_s or settled.cost:
            self._capacity.note_end(settled.least, settled.most, settled.took_s, self.slots, now)
        if settled.actual_cost:
            self._settled_workload += settled.actual_cost.workload
            self._settled_cost += settled.cost
        if self.target and tab.events:
            began_at = tab.admitted_at
            self.target.note_first_token(tab.due_at - began_at, ending.first_byte_at - began_at)
        return settled.actual_cost

    def tick(self, now: float) -> None:
        """Call this once a second. It grows the requests that need it, and moves the score."""
        if not (learned := self.learned):
            return
        clock, tabs = self._clock, self._tabs.values()
        clock.advance(now)
        for tab in tabs:
            if (written := self._settlement.written(tab)) > tab.writing < tab.most_writing:
                self._grow(tab, min(_HEADROOM * written, tab.most_writing))
        sent = [tab for tab in tabs if tab.is_sent]
        self._capacity.tick(
            now,
            at_engine=len(sent),
            downloading=sum(
                bool(tab.size and tab.size.has_links and not tab.events) for tab in sent
            ),
            held_back=len(tabs) - len(sent),
        )
        clock.engine_queues = self._capacity.engine_queues
        self._estimates.tick()
        self._follow_the_traffic(learned)

    def _start_from(self, engine: EngineState, now: float) -> None:
        costs, learned = engine.costs, self.learned or self._remembered
        assert costs
        if not learned or learned.costs != costs:
            learned = Learned.from_benchmark(costs, engine.score)
        self.learned, self._remembered = learned, None
        self._first_score, self._is_given = engine.score, engine.score_is_given
        # A given score cannot follow the traffic, so the workloads have to be this engine's costs.
        own = costs.prompt_token or 0
        prompt_workload = own if self._is_given else PROMPT_TOKEN_WORKLOAD
        self._estimates = Estimates(learned, prompt_workload)
        self._counters = Counters(learned)
        self._capacity = Capacity(learned, now)
        self._settlement = Settlement(
            learned, self._clock, self._estimates, self._counters, prompt_workload
        )
        self._clock.calibrate(costs, engine.curve)
        self._clock.slots = costs.saturating
        self._note_running(engine.limits.slots, now)
        # Without tokens, the benchmark's limit on the load keeps the target.
        target_s = None if costs.prompt_token is None else self._slo_ttft_s
        self.target = LatencyTarget(target_s) if target_s else None
        self._follow_the_traffic(learned)

    def _note_running(self, running: float, now: float) -> None:
        self._clock.set_slots(int(min(max(self.slots, running), self._max_concurrency)), now)

    def _grow(self, tab: RequestCost, writing: float) -> None:
        assert tab.entry
        tab.workload, tab.writing = tab.workload + writing - tab.writing, writing
        self._journal.reweigh(tab.entry, tab.workload)

    def _follow_the_traffic(self, learned: Learned) -> None:
        """Make the score the workload that the engine serves in a second of such traffic.

        Open requests count too, so that the score is ready for their load when that is reported.
        """
        self._clock.rate = rate = learned.costs.score * learned.speed
        kept = math.exp(-self._settled_cost / (_RECENT_S * rate))
        learned.recent_workload = kept * learned.recent_workload + self._settled_workload
        learned.recent_cost = kept * learned.recent_cost + self._settled_cost
        self._settled_workload = self._settled_cost = 0.0
        tabs = self._tabs.values()
        workload = learned.recent_workload + sum(tab.workload for tab in tabs)
        cost = learned.recent_cost + sum(tab.reading + tab.writing for tab in tabs)
        followed = rate * min(max(workload / cost, 1 / _WIDEST_RATIO), _WIDEST_RATIO)
        self.score = self._first_score if self._is_given else followed
