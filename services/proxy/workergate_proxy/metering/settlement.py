"""What a request did cost: its counts where it has them, and else the engine's time. Pure."""

import logging

from msgspec import Struct

from workergate.bus.events import ActualCost
from workergate.errors import PayloadError
from workergate.payloads.reply_stats import Counts
from workergate.payloads.usage import Usage
from workergate.runtime.logs import LogLimiter
from workergate_proxy.metering.clock import EngineClock
from workergate_proxy.metering.counters import Counters
from workergate_proxy.metering.estimates import Estimates
from workergate_proxy.metering.learned import Learned
from workergate_proxy.metering.request_cost import RequestCost

log = logging.getLogger(__name__)

_FASTEST = 8  # times the benchmark's score; a reply that claims more is not believed
_LEAST_TIME_S = 0.1
_MOST_UNSEEN_TOKENS = 262_144  # of a file, or of a conversation that the engine has stored
_BELIEVED_AFTER_A_HIT = 100  # requests
# The pool of unexplained time holds at most this share of the time of the latest requests.
_MOST_POOLED = 0.25
_LATEST_REQUESTS, _LATEST_ROUNDS = 24, 4


class Settled(Struct, gc=False):
    actual_cost: ActualCost | None  # None: its estimate stands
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
        self._log_limiter = LogLimiter(log)

    def written(self, request_cost: RequestCost) -> float:
        """Return what a request has written so far: by its events, or else by its time."""
        if request_cost.size and request_cost.streams:
            return request_cost.events * self._estimates.rates.per_event
        return self._clock.writable(request_cost)

    def of_unknown_work(self, request_cost: RequestCost, actual_cost: ActualCost | None) -> Settled:
        """Its time says nothing about the engine's speed."""
        cost = actual_cost.workload if actual_cost else 0
        return Settled(
            actual_cost, cost, request_cost.share_s, 0, request_cost.share_s * self._clock.rate
        )

    def by_tokens(self, request_cost: RequestCost, *, is_whole: bool, now: float) -> Settled:
        """`is_whole` is false if the client left."""
        learned, estimates, size = self._learned, self._estimates, request_cost.size
        spec, price = request_cost.route.spec.tokens, learned.costs.prompt_token or 0
        assert size
        assert spec
        usage = self._believable(request_cost, now)
        by_time = (
            min(self.written(request_cost), request_cost.most_writing)
            if usage.answer is None
            else 0
        )
        counts = request_cost.counts(
            usage, size, estimates.rates, of_one=spec.usage_of_one, unseen_answer=by_time
        )
        if counts.prompt_is_estimate:
            counts.prompt = estimates.possible_prompt(counts.prompt, size)
        self._counters.note_settled(
            size, counts, by_events=counts.answer_is_estimate and request_cost.streams
        )
        prompt, answer = counts.prompt, counts.answer

        known = self._read_tokens(counts, has_begun=bool(is_whole or request_cost.events))
        read, surely_read = known or (0, 0)
        least = surely_read * price + answer

        # The rest is charged as far as there was time for it. That may be the reading of what
        # was not cached, or the slower writing that a long context brings.
        took_s = self._clock.took_s(request_cost, answer)
        doubtful = (prompt - surely_read) * price
        took = took_s * self._clock.rate
        if size.has_links:  # its time includes the wait for its files, so no other request gets it
            charged = 0 if known else min(max(took - least, 0), doubtful)
        else:
            # A request that was cached must not pay for the prompts of those that still run.
            reserved = self._clock.reading if known else 0
            charged = self._charge(took, least, doubtful, reserved)
        paid = surely_read + charged / price if price else prompt
        read = read if known else paid

        workload, cost = read * self._prompt_workload + answer, least + charged
        most = least + doubtful
        if is_whole:
            estimates.learn_tokens(request_cost, counts, read, paid)
            if request_cost.request and (delivered := self._by_hook(request_cost)) is not None:
                workload = cost = least = most = delivered
        actual_cost = ActualCost(
            workload,
            round(prompt),
            round(answer),
            counts.prompt_is_estimate,
            counts.answer_is_estimate,
        )
        return Settled(actual_cost, cost, took_s, least, most)

    def by_formula(self, request_cost: RequestCost, *, is_whole: bool) -> Settled:
        """For a request that is not weighed in tokens."""
        assert request_cost.request
        if not is_whole:
            return self.of_unknown_work(
                request_cost, ActualCost(min(self.written(request_cost), request_cost.most_writing))
            )
        workload = self._by_hook(request_cost)
        is_timed = workload is None and request_cost.request.likeness is not None
        if is_timed or workload is not None:
            workload = self.written(request_cost) if workload is None else workload
            self._estimates.learn_workload(request_cost, workload)
        else:
            workload = request_cost.workload
        # A bare formula may be in any unit, unless the score was measured with it.
        is_benchmarked = (
            self._learned.costs.prompt_token is None and request_cost.route.spec.benchmark
        )
        if is_timed or not (is_benchmarked or request_cost.route.spec.delivered):
            return self.of_unknown_work(request_cost, ActualCost(workload))
        took_s = self._clock.took_s(request_cost, workload)
        return Settled(ActualCost(workload), workload, took_s, workload, workload)

    def _believable(self, request_cost: RequestCost, now: float) -> Usage:
        """Return the reply's counts, unless they are more than the engine can have done."""
        costs, usage, size = self._learned.costs, request_cost.usage(), request_cost.size
        assert size
        prompt = usage.prompt or 0
        read = prompt - usage.cached if usage.cached else 0  # else it may be cached unsaid
        cost = read * (costs.prompt_token or 0) + (usage.answer or 0)
        is_too_fast = cost > _FASTEST * costs.score * (
            now - request_cost.admitted_at + _LEAST_TIME_S
        )
        is_too_long = prompt > size.text_bytes + (size.files + 1) * _MOST_UNSEEN_TOKENS
        return Usage() if is_too_fast or is_too_long else usage

    def _read_tokens(self, counts: Counts, *, has_begun: bool) -> tuple[float, float] | None:
        """Return the uncached tokens, likely and at least, or None if only the clock can tell."""
        learned = self._learned
        left = _BELIEVED_AFTER_A_HIT if counts.cached else learned.believed_cache_counts - 1
        learned.believed_cache_counts = max(left, 0)
        if counts.cached is not None and left > 0:
            return (read := counts.prompt - counts.cached), read
        return self._counters.read_tokens(counts.prompt) if has_begun else None

    def _charge(self, took: float, least: float, doubtful: float, reserved: float) -> float:
        """Return how much of a doubtful cost the engine has had time for."""
        latest = _LATEST_REQUESTS + _LATEST_ROUNDS * self._clock.slots
        self._latest_took += max(took, 0) - self._latest_took / latest
        unexplained = self._unexplained + took - least
        charged = min(max(unexplained - reserved, 0), doubtful)
        most = _MOST_POOLED * self._latest_took
        self._unexplained = min(max(unexplained - charged, -most), most)
        return charged

    def _by_hook(self, request_cost: RequestCost) -> float | None:
        assert request_cost.request
        if not request_cost.route.spec.delivered:
            return None
        try:
            return request_cost.route.delivered(request_cost.request, b"".join(request_cost.pieces))
        except PayloadError as error:
            self._log_limiter.warn(
                "delivered", f"{request_cost.route.path} keeps its estimate: {error}"
            )
            return None
