"""What a request is expected to cost, what it did cost, and what that teaches. Pure."""

import math
from collections.abc import Hashable

from workergate.bus.events import Spent
from workergate.bus.signals import Costs, TokenCounts
from workergate.payloads.usage import Usage
from workergate.profiles.routes import MAX_WORKLOAD, EngineRequest, LoadedRoute
from workergate.profiles.tokens import Size
from workergate_proxy.engine.exchange import Tally
from workergate_proxy.weighing.tab import Tab
from workergate_proxy.weighing.trend import Trend

CACHED_SHARE_OF_COST = 0.02
_FIRST_GUESS_TOKENS = 500  # of an answer, until replies say otherwise
_PICTURE_TOKENS = 800
_MOST_UNSEEN_TOKENS = 32_768  # a chat template, or a picture behind a URL
_TELLING_SIZE = 1000  # a smaller prompt teaches less
_MOST_KINDS = 1000


class Estimates:
    def __init__(self, costs: Costs) -> None:
        self._prompt_token = costs.prompt_token
        self._tokens_per_byte = Trend(costs.tokens_per_byte, slack=0.01, seen=4)
        self._cached_share = Trend(0.0, slack=1, seen=4)
        self.tokens_per_event = Trend(1.0, slack=1)
        # By kind of request: an answer's tokens, or else the real workload over the formula's.
        self._kinds: dict[Hashable, Trend] = {}
        self._counts = TokenCounts()
        self._counted_answer: Trend | None = None
        self._uncounted_tokens = self._uncounted_answers = 0.0

    def weigh(self, route: LoadedRoute, job: EngineRequest) -> Tab:
        size, tally = job.size, Tally(keeps_whole=route.spec.delivered is not None)
        if size is None or self._prompt_token is None:
            trend = self._kinds.get((route, job.likeness)) or self._kinds.get((route, None))
            workload = min(job.workload * (trend.value if trend else 1), MAX_WORKLOAD)
            most = workload if job.likeness is None else MAX_WORKLOAD
            return Tab(route, job, tally, False, 0.0, workload, most)
        trend = self._kinds.get((route, _magnitude(size.limit)))
        answer = min(trend.value if trend else min(job.workload, _FIRST_GUESS_TOKENS), size.limit)
        tokens = self._prompt_tokens(size)
        reading = self._reading(tokens, tokens * self._cached_share.value)
        most = min(size.answers * size.limit, MAX_WORKLOAD)
        return Tab(route, job, tally, True, min(reading, MAX_WORKLOAD), size.answers * answer, most)

    def settle_tokens(self, tab: Tab, usage: Usage, possible: float, *, whole: bool) -> Spent:
        """`possible` is more than the engine can have done in the time. A count above it is none.

        `whole`: the reply came to its end.
        """
        size, events = tab.job.size, tab.tally.events
        assert size
        prompt, cached = self._settle_prompt(size, usage)
        most = min(2 * tab.most_writing, possible)
        if usage.answer and usage.answer <= most:
            answer: float = usage.answer
            if events > 1:
                self.tokens_per_event.add(answer / events)
        elif events:
            answer = min(events * self.tokens_per_event.value, tab.most_writing)
        elif usage.answer == 0 and usage.prompt:
            answer = 0
        else:
            counted = self._counted_answer
            answer = min(counted.value * size.answers if counted else tab.writing, tab.most_writing)
        self._uncounted_answers += size.answers
        if whole and size.answers:
            kind = tab.route, _magnitude(size.limit)
            trend = self._kinds.get(kind) or self._new_kind(kind, tab.writing / size.answers, 8)
            trend.add(answer / size.answers)
        workload = min(self._reading(prompt, cached) + answer, possible, MAX_WORKLOAD)
        return Spent(workload, round(prompt), round(answer))

    def learn_workload(self, tab: Tab, workload: float) -> None:
        """For a request that is not weighed in tokens."""
        if asked := tab.job.workload:
            for kind in {(tab.route, tab.job.likeness), (tab.route, None)}:
                if trend := self._kinds.get(kind):
                    trend.add(workload / asked)
                elif kind[1] is None:
                    self._new_kind(kind, 1.0, 0.01).add(workload / asked)
                else:  # its first job says more than the formula or any other kind can
                    self._new_kind(kind, workload / asked, 0.01)

    def note_counts(self, counts: TokenCounts) -> None:
        """The engine's own counters stand in for what replies leave out."""
        before, self._counts = self._counts, counts
        prompt, cached = _rise(before.prompt, counts.prompt), _rise(before.cached, counts.cached)
        if prompt and cached is not None:
            self._cached_share.add(min(cached / prompt, 1), min(prompt / _TELLING_SIZE, 4))
        self._uncounted_tokens += _rise(before.answer, counts.answer) or 0
        if before.answer is None:
            self._uncounted_answers = 0
        elif self._uncounted_answers and self._uncounted_tokens:
            mean = self._uncounted_tokens / self._uncounted_answers
            self._counted_answer = self._counted_answer or Trend(mean, slack=8)
            self._counted_answer.add(mean, min(self._uncounted_answers, 8))
            self._uncounted_tokens = self._uncounted_answers = 0

    def _prompt_tokens(self, size: Size) -> float:
        return size.text_bytes * self._tokens_per_byte.value + size.pictures * _PICTURE_TOKENS

    def _reading(self, tokens: float, cached: float) -> float:
        return (tokens - cached * (1 - CACHED_SHARE_OF_COST)) * (self._prompt_token or 0)

    def _settle_prompt(self, size: Size, usage: Usage) -> tuple[float, float]:
        """Its tokens, and how many of them came from the cache."""
        tokens = usage.prompt
        if not tokens or tokens > size.text_bytes + (size.pictures + 1) * _MOST_UNSEEN_TOKENS:
            guess = self._prompt_tokens(size)
            return guess, guess * self._cached_share.value
        weight = min(size.text_bytes / _TELLING_SIZE, 1)
        if weight and not size.pictures:
            self._tokens_per_byte.add(tokens / size.text_bytes, weight)
        if usage.cached is None or usage.cached > tokens:
            return tokens, tokens * self._cached_share.value
        self._cached_share.add(usage.cached / tokens, weight)
        return tokens, usage.cached

    def _new_kind(self, kind: Hashable, value: float, slack: float) -> Trend:
        if len(self._kinds) >= _MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]
        trend = self._kinds[kind] = Trend(value, slack)
        return trend


def _magnitude(limit: float) -> float:
    """Limits within a factor of two predict each other's answers. Others are other clients'."""
    return limit if limit == math.inf else math.frexp(limit)[1]


def _rise(before: float | None, now: float | None) -> float | None:
    """None across a restart of the engine."""
    return None if before is None or now is None or now < before else now - before
