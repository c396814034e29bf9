"""What a request did cost: its counts where it has them, and else the engine's time. Pure."""

import logging

from msgspec import Struct

from workergate.bus.events import Spent
from workergate.errors import PayloadError
from workergate.runtime.logs import Throttle
from workergate_proxy.weighing.clock import EngineClock
from workergate_proxy.weighing.counters import Counters
from workergate_proxy.weighing.estimates import Estimates
from workergate_proxy.weighing.learned import Learned
from workergate_proxy.weighing.tab import Tab

log = logging.getLogger(__name__)

_FASTEST = 8  # times the benchmark's score; a reply that claims more is not believed
_LEAST_TIME_S = 0.1
# The pool of unexplained time holds at most this share of the time of the latest requests.
_MOST_POOLED = 0.25
_LATEST_REQUESTS, _LATEST_ROUNDS = 24, 4


class Settled(Struct, gc=False):
    spent: Spent | None  # None: its estimate stands
    cost: float
    took_s: float  # of a full engine's time
    # The bounds of its cost, as far as they are known without the clock
    least: float
    most: float


class Settlement:
    def __init__(
        self,
        learned: Learned,
        clock: EngineClock,
        estimates: Estimates,
        counters: Counters,
        prompt_workload: float,
    ) -> None:
        self._learned = learned
        self._clock = clock
        self._estimates = estimates
        self._counters = counters
        self._prompt_workload = prompt_workload  # of a token
        # The engine's time that no request has been charged for. It is pooled, because a request
        # is held up by the prompts of all those that run beside it.
        self._unexplained = self._latest_took = 0.0
        self._throttle = Throttle(log)

    def written(self, tab: Tab) -> float:
        """Return what a request has written so far: by its events, or else by its time."""
        if tab.size and tab.streams:
            return tab.events * self._estimates.rates.per_event
        return self._clock.writable(tab)

    def of_unknown_work(self, tab: Tab, spent: Spent | None) -> Settled:
        """Its time says nothing about the engine's speed."""
        cost = spent.workload if spent else 0
        return Settled(spent, cost, tab.share_s, 0, tab.share_s * self._clock.rate)

    def by_tokens(self, tab: Tab, *, is_whole: bool, now: float) -> Settled:
        """`is_whole` is false if the client left."""
        learned, estimates, size = self._learned, self._estimates, tab.size
        spec, price = tab.route.spec.tokens, learned.costs.prompt_token or 0
        assert size
        assert spec
        usage = tab.usage()
        by_time = min(self.written(tab), tab.most_writing) if usage.answer is None else 0
        counts = tab.counts(
            usage, size, estimates.rates, of_one=spec.usage_of_one, unseen_answer=by_time
        )
        if counts.prompt_is_estimate:
            counts.prompt = estimates.possible_prompt(counts.prompt, size)
        self._counters.note_settled(
            size, counts, by_events=counts.answer_is_estimate and tab.streams
        )
        prompt, answer = counts.prompt, counts.answer

        # The part of the prompt that was surely read. None: only the clock can tell.
        learned.states_cache_hits |= bool(counts.cached)
        read: float | None = None
        if counts.cached is not None and learned.states_cache_hits:
            read = prompt - counts.cached
        elif (is_whole or tab.events) and (share := self._counters.read_share) is not None:
            read = prompt * share
        least = (read or 0) * price + answer

        # The rest is charged as far as there was time for it. That may be the reading of what
        # was not cached, or the slower writing that a long context brings.
        took_s = self._clock.took_s(tab, answer)
        doubtful = (prompt - (read or 0)) * price
        if size.has_links and is_whole:  # its time includes the wait for its files
            charged = doubtful * learned.paid_share.value if read is None else 0
        else:
            # A request that was cached must not pay for the prompts of those that still run.
            reserved = 0 if read is None else self._clock.reading
            charged = self._charge(took_s * self._clock.rate, least, doubtful, reserved)
        paid = (read or 0) + charged / price if price else prompt
        read = paid if read is None else read

        workload, cost = read * self._prompt_workload + answer, least + charged
        most = least + doubtful
        if is_whole:
            estimates.learn_tokens(tab, counts, read, paid)
            if tab.request and (delivered := self._by_hook(tab)) is not None:
                workload = cost = least = most = delivered
        possible = _FASTEST * learned.costs.score * (now - tab.admitted_at + _LEAST_TIME_S)
        if cost > possible:
            workload, cost, least = workload * possible / cost, possible, min(least, possible)
        spent = Spent(
            workload,
            round(prompt),
            round(answer),
            counts.prompt_is_estimate,
            counts.answer_is_estimate,
        )
        return Settled(spent, cost, took_s, least, most)

    def by_formula(self, tab: Tab, *, is_whole: bool) -> Settled:
        """For a request that is not weighed in tokens."""
        assert tab.request
        if not is_whole:
            return self.of_unknown_work(tab, Spent(min(self.written(tab), tab.most_writing)))
        workload = self._by_hook(tab)
        is_timed = workload is None and tab.request.likeness is not None
        if is_timed or workload is not None:
            workload = self.written(tab) if workload is None else workload
            self._estimates.learn_workload(tab, workload)
        else:
            workload = tab.workload
        # A bare formula may be in any unit, unless the score was measured with it.
        is_benchmarked = self._learned.costs.prompt_token is None and tab.route.spec.benchmark
        if is_timed or not (is_benchmarked or tab.route.spec.delivered):
            return self.of_unknown_work(tab, Spent(workload))
        took_s = self._clock.took_s(tab, workload)
        return Settled(Spent(workload), workload, took_s, workload, workload)

    def _charge(self, took: float, least: float, doubtful: float, reserved: float) -> float:
        """Return how much of a doubtful cost the engine has had time for."""
        latest = _LATEST_REQUESTS + _LATEST_ROUNDS * self._clock.slots
        self._latest_took += max(took, 0) - self._latest_took / latest
        unexplained = self._unexplained + took - least
        charged = min(max(unexplained - reserved, 0), doubtful)
        most = _MOST_POOLED * self._latest_took
        self._unexplained = min(max(unexplained - charged, -most), most)
        return charged

    def _by_hook(self, tab: Tab) -> float | None:
        assert tab.request
        if not tab.route.spec.delivered:
            return None
        try:
            return tab.route.delivered(tab.request, b"".join(tab.pieces))
        except PayloadError as error:
            self._throttle.warn("delivered", f"{tab.route.path} keeps its estimate: {error}")
            return None
