"""Pricing works out what an ended request cost: from its token counts, or else the engine's time.

The result is less exact in three cases. A prompt token is priced by the longest prompts that the
benchmark timed, so short prompts are overcharged where long ones cost much more for each token.
And if an engine does not report cache hits, time is the only evidence of them: a picture's download
is then taken for prefill, and an unusually fast prefill for a partial hit.
"""

import logging

from msgspec import Struct

from workergate.bus.events import ActualWork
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


class Priced(Struct, gc=False):
    actual_work: ActualWork | None  # None if its estimate stands
    cost: float  # in this engine's time, whereas `actual_work` is in workload
    took_s: float  # of a full engine's time
    # The bounds of its cost, as far as they are known without the clock
    least: float
    most: float


class Pricing:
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
        # `_unexplained` is the cost that the engine had time for and no request was charged, or is
        # negative if more was charged. It is pooled, because a request is held up by the prompts of
        # all those that run beside it. `_recent_cost_sum` is a fading sum, which bounds the pool.
        self._unexplained = self._recent_cost_sum = 0.0
        self._log_limiter = LogLimiter(log)

    def decoded(self, request: RequestCost) -> float:
        """Return the tokens decoded so far, judged by the events, or else by the time."""
        if request.size and request.streams:
            return request.events * self._estimates.rates.per_event
        return self._clock.decodable(request)

    def without_speed_sample(self, request: RequestCost, actual_work: ActualWork | None) -> Priced:
        """Price a request whose time says nothing about the engine's speed."""
        cost = actual_work.workload if actual_work else 0
        return Priced(actual_work, cost, request.share_s, 0, request.share_s * self._clock.rate)

    def by_tokens(self, request: RequestCost, *, is_whole: bool, now: float) -> Priced:
        """Price a request that is metered in tokens. `is_whole` is false if its client left."""
        counts, price = self._counts(request, now), self._learned.costs.prompt_token or 0
        prompt, answer = counts.prompt, counts.answer

        # The answer is certain work, and so is the part of the prompt that was surely not cached.
        reported = self._uncached_tokens(counts, has_begun=bool(is_whole or request.events))
        uncached, surely_uncached = reported or (0, 0)
        least = surely_uncached * price + answer

        # The rest of the prompt is charged as far as the engine had time for it.
        uncertain = (prompt - surely_uncached) * price
        took_s = self._clock.took_s(request, answer)
        charged = self._charge(request, took_s, least, uncertain, cache_is_known=bool(reported))
        prefilled = surely_uncached + charged / price if price else prompt
        if not reported:
            uncached = prefilled

        workload = uncached * self._prompt_workload + answer
        cost, most = least + charged, least + uncertain
        if is_whole:
            self._estimates.learn_tokens(request, counts, uncached, prefilled)
            if request.engine_request and (delivered := self._by_hook(request)) is not None:
                workload = cost = least = most = delivered
        actual_work = ActualWork(
            workload,
            round(prompt),
            round(answer),
            counts.prompt_is_estimate,
            counts.answer_is_estimate,
        )
        return Priced(actual_work, cost, took_s, least, most)

    def by_formula(self, request: RequestCost, *, is_whole: bool) -> Priced:
        """Price a request whose workload comes from the profile's formula or hooks."""
        assert request.engine_request
        if not is_whole:
            return self.without_speed_sample(
                request, ActualWork(min(self.decoded(request), request.max_decode))
            )
        workload = self._by_hook(request)
        is_timed = workload is None and request.engine_request.likeness is not None
        if is_timed or workload is not None:
            workload = self.decoded(request) if workload is None else workload
            self._estimates.learn_workload(request, workload)
        else:
            workload = request.workload
        # A bare formula may be in any unit, unless the score was measured with it.
        is_benchmarked = self._learned.costs.prompt_token is None and request.route.spec.benchmark
        if is_timed or not (is_benchmarked or request.route.spec.delivered):
            return self.without_speed_sample(request, ActualWork(workload))
        took_s = self._clock.took_s(request, workload)
        return Priced(ActualWork(workload), workload, took_s, workload, workload)

    def _counts(self, request: RequestCost, now: float) -> Counts:
        """Return the reply's token counts, with estimates for those that the engine left out."""
        estimates, size, spec = self._estimates, request.size, request.route.spec.tokens
        assert size
        assert spec
        usage = self._plausible_usage(request, now)
        by_time = min(self.decoded(request), request.max_decode) if usage.answer is None else 0
        counts = request.counts(
            usage,
            size,
            estimates.rates,
            counts_one_answer=spec.usage_of_one,
            assumed_answer=by_time,
        )
        if counts.prompt_is_estimate:
            counts.prompt = estimates.possible_prompt(counts.prompt, size)
        by_events = counts.answer_is_estimate and request.streams
        self._counters.record_request(size, counts, by_events=by_events)
        return counts

    def _plausible_usage(self, request: RequestCost, now: float) -> Usage:
        """Return the reply's counts, unless they are more than the engine can have done."""
        costs, usage, size = self._learned.costs, request.usage(), request.size
        assert size
        prompt = usage.prompt or 0
        # Without a reported hit the whole prompt may still have been cached, so it is left out.
        uncached = prompt - usage.cached if usage.cached else 0
        cost = uncached * (costs.prompt_token or 0) + (usage.answer or 0)
        is_too_fast = cost > _FASTEST * costs.score * (now - request.admitted_at + _LEAST_TIME_S)
        is_too_long = prompt > size.text_bytes + (size.files + 1) * _MOST_UNSEEN_TOKENS
        return Usage() if is_too_fast or is_too_long else usage

    def _uncached_tokens(self, counts: Counts, *, has_begun: bool) -> tuple[float, float] | None:
        """Return the uncached tokens, likely and at least, or None if only the clock can tell."""
        learned = self._learned
        requests_left = (
            _BELIEVED_AFTER_A_HIT if counts.cached else learned.trust_zero_cached_for - 1
        )
        learned.trust_zero_cached_for = max(requests_left, 0)
        if counts.cached is not None and requests_left > 0:
            return (uncached := counts.prompt - counts.cached), uncached
        return self._counters.uncached_tokens(counts.prompt) if has_begun else None

    def _charge(
        self,
        request: RequestCost,
        took_s: float,
        least: float,
        uncertain: float,
        *,
        cache_is_known: bool,
    ) -> float:
        """Return how much of an uncertain cost the engine has had time for.

        That time may have gone into prefill, or into the slower decode that a long context brings.
        """
        took_cost = took_s * self._clock.rate
        if request.size and request.size.has_links:
            # Its time includes the wait for its files, so none of it goes into the pool.
            return 0 if cache_is_known else min(max(took_cost - least, 0), uncertain)
        # A request that was cached must not pay for the prompts of those that still run.
        reserved = self._clock.prefill if cache_is_known else 0
        latest = _LATEST_REQUESTS + _LATEST_ROUNDS * self._clock.slots
        self._recent_cost_sum += max(took_cost, 0) - self._recent_cost_sum / latest
        unexplained = self._unexplained + took_cost - least
        charged = min(max(unexplained - reserved, 0), uncertain)
        most = _MOST_POOLED * self._recent_cost_sum
        self._unexplained = min(max(unexplained - charged, -most), most)
        return charged

    def _by_hook(self, request: RequestCost) -> float | None:
        assert request.engine_request
        if not request.route.spec.delivered:
            return None
        try:
            return request.route.delivered(request.engine_request, b"".join(request.pieces))
        except PayloadError as error:
            self._log_limiter.warn("delivered", f"{request.route.path} keeps its estimate: {error}")
            return None
