"""The open requests' tabs: weighing them, following them at the engine, and settling them.

The time is passed in.
"""

import logging
import math

from workergate.bus.events import Opened, Outcome, Spent
from workergate.bus.signals import Costs, Pressure, TokenCounts
from workergate.errors import PayloadError
from workergate.payloads.usage import read_usage
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.runtime.logs import Throttle
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.engine.exchange import Ending
from workergate_proxy.weighing.capacity import Capacity
from workergate_proxy.weighing.estimates import LESSONS_A_SECOND, Estimates
from workergate_proxy.weighing.latency import LatencyTarget, work_ahead
from workergate_proxy.weighing.tab import Tab

log = logging.getLogger(__name__)

_HEADROOM = 1.25  # for a request that has outgrown its estimate
_FASTEST = 8  # times the benchmark's score; a reply that claims more is not believed
_LEAST_TIME_S = 0.1
_QUEUE_SEEN_FOR_S = 5
_NOTHING = Spent(0.0)
_SERVED, _CALLER_ERROR = Outcome.SERVED, Outcome.CALLER_ERROR  # quicker to look up


class Meter:
    """Until it has a benchmark's costs, it weighs nothing."""

    def __init__(
        self, journal: Journal, slo_ttft_s: float | None, max_concurrency: int | None
    ) -> None:
        self._journal = journal
        self._slo_ttft_s = slo_ttft_s
        self._max_concurrency = max_concurrency or math.inf
        self._costs: Costs | None = None
        self._estimates: Estimates
        self._capacity = Capacity()
        self.target: LatencyTarget | None = None
        self.slots = 1
        self.parked = 0.0  # the workload of the queued jobs that have no tab yet
        self._tabs: dict[int, Tab] = {}
        self._sample, self._sampled_at = Pressure(), -math.inf
        self._throttle = Throttle(log)

    @property
    def score(self) -> float:
        return self._capacity.score if self._costs else 0

    def calibrate(self, costs: Costs | None, slots: float) -> None:
        """`slots`: the most requests that the benchmark saw running."""
        if costs and costs != self._costs:
            self._estimates = Estimates(costs)
            self._capacity.calibrate(costs)
            self.slots = costs.saturating
            self._note_running(slots)
            # Without tokens, the benchmark's limit on the load keeps the target.
            target_s = None if costs.prompt_token is None else self._slo_ttft_s
            self.target = LatencyTarget(target_s) if target_s else None
        self._costs = costs

    def note_sample(self, sample: Pressure, now: float) -> None:
        self._sampled_at = now
        self._capacity.advance(now)
        # Twice in a row: a batching engine lists each arrival as waiting for a moment.
        self._capacity.engine_queues = bool(sample.waiting and self._sample.waiting)
        self._sample = sample
        self._note_running(sample.running or 0)

    def note_counts(self, counts: TokenCounts) -> None:
        if self._costs:
            self._estimates.note_counts(counts, len(self._tabs))

    def weigh(self, route: LoadedRoute, request: EngineRequest) -> Tab | None:
        return self._estimates.weigh(route, request) if self._costs else None

    def late_by_s(self, tab: Tab, now: float) -> float:
        """Above 0, admitting it would miss the latency target."""
        if self.target is None:
            return 0
        self._capacity.advance(now)
        score = self._capacity.score
        ahead = work_ahead(self._tabs.values(), self._written, self.slots, score, now)
        wait_s = (ahead + self.parked) / score
        tab.due_at = now + wait_s + tab.reading / score
        return self.target.excess_s(wait_s, tab.reading / score, now)

    def open(self, tab: Tab, entry: Opened, now: float) -> None:
        capacity = self._capacity
        if now >= capacity.next_step_at:  # `advance` checks too, but most requests spare the call
            capacity.advance(now)
        capacity.open += 1
        self._tabs[entry.id], tab.entry, tab.admitted_at = tab, entry, now

    def start(self, tab: Tab) -> None:
        """This follows its own `open` or another's `stop`, so the clock is current."""
        capacity = self._capacity
        capacity.at_engine += 1
        tab.began_at_share_s = capacity.share_s
        tab.reading_share_s -= capacity.reading_share_s

    def stop(self, tab: Tab, now: float) -> None:
        """The engine has let go of it, or it has left the queue."""
        capacity, entry = self._capacity, tab.entry
        assert entry
        if now >= capacity.next_step_at:
            capacity.advance(now)
        capacity.open -= 1
        if capacity.round:
            capacity.round.discard(entry.id)
        del self._tabs[entry.id]
        if tab.began_at_share_s is not None:
            capacity.at_engine -= 1
            tab.share_s = capacity.share_s - tab.began_at_share_s
            tab.reading_share_s += capacity.reading_share_s

    def settle(self, tab: Tab, ending: Ending, now: float) -> Spent | None:
        """None for a request that the worker failed or refused: its estimate stays demand."""
        outcome, capacity = ending.outcome, self._capacity
        if tab.share_s is None:
            self.stop(tab, now)
            return _NOTHING if outcome is Outcome.CANCELLED else None
        if outcome is _CALLER_ERROR:
            return _NOTHING
        tab.count_whole()
        spent, work, whole = None, None, outcome is _SERVED
        if tab.size and (whole or (outcome is Outcome.CANCELLED and tab.events)):
            possible = _FASTEST * capacity.measured * (now - tab.admitted_at + _LEAST_TIME_S)
            usage = read_usage(b"".join(tab.pieces), tab.first_piece)
            spent = self._estimates.settle_tokens(tab, usage, possible, whole=whole)
            if tab.keeps_whole and whole and (workload := self._by_hook(tab)) is not None:
                spent.workload = workload
            work = spent.workload
        elif whole:
            spent = Spent(self._workload_of(tab, tab.share_s))
            work = spent.workload if self._estimates.is_in_the_scores_unit(tab) else None
        elif outcome is Outcome.CANCELLED:
            read = min(tab.reading_share_s * self.score, tab.reading)
            spent = Spent(max(read, min(tab.share_s * self.score, tab.reading + tab.most_writing)))
            work = 0 if tab.size and tab.streams else None  # it was still waiting
        capacity.note_end(work, tab.share_s, self.slots, self._tabs)
        if self.target and tab.events:
            began_at = tab.admitted_at
            self.target.note_first_token(tab.due_at - began_at, ending.first_byte_at - began_at)
        return spent

    def tick(self, now: float) -> None:
        """About once a second: requests that have outgrown their estimates grow."""
        self._capacity.advance(now)
        self._capacity.engine_queues &= now - self._sampled_at < _QUEUE_SEEN_FOR_S
        if self._costs:
            self._estimates.lessons_left = LESSONS_A_SECOND
        for tab in self._tabs.values():
            if tab.writing < tab.most_writing and (written := self._written(tab)) > tab.writing:
                assert tab.entry
                tab.writing = min(_HEADROOM * written, tab.most_writing)
                tab.workload = tab.reading + tab.writing
                self._journal.reweigh(tab.entry, tab.workload)

    def _note_running(self, running: float) -> None:
        self.slots = int(min(max(self.slots, running), self._max_concurrency))

    def _written(self, tab: Tab) -> float:
        """So far: by its events, or else by its share of the engine's time."""
        if tab.size and tab.streams:
            return tab.events * self._estimates.tokens_per_event.value
        if tab.began_at_share_s is None:
            return 0
        share_s = self._capacity.share_s - tab.began_at_share_s
        return max(share_s * self._capacity.score - tab.reading, 0)

    def _workload_of(self, tab: Tab, share_s: float) -> float:
        workload = self._by_hook(tab) if tab.keeps_whole else None
        if workload is None and tab.request and tab.request.likeness is not None:
            workload = share_s * self._capacity.score
        if workload is None:
            return tab.workload
        self._estimates.learn_workload(tab, workload)
        return workload

    def _by_hook(self, tab: Tab) -> float | None:
        assert tab.request
        try:
            return tab.route.delivered(tab.request, b"".join(tab.pieces))
        except PayloadError as error:
            self._throttle.warn("delivered", f"{tab.route.path} keeps its estimate: {error}")
            return None
