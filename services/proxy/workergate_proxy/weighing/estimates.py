"""What a request is expected to cost, what it did cost, and what that teaches. Pure.

This runs for every request, so it compares where `min` would cost five times as much.
"""

import math
from collections.abc import Hashable

from msgspec import Struct

from workergate.bus.events import Spent
from workergate.bus.signals import Costs, TokenCounts
from workergate.payloads.usage import Usage
from workergate.profiles.routes import MAX_WORKLOAD, EngineRequest, LoadedRoute
from workergate.profiles.tokens import Size
from workergate_proxy.weighing.tab import Tab
from workergate_proxy.weighing.trend import Trend

_CACHE_SAVES = 0.98  # of a prompt token's cost
_FIRST_GUESS_TOKENS = 500  # of an answer, until replies say otherwise
_PICTURE_TOKENS = 800
_MOST_UNSEEN_TOKENS = 32_768  # a chat template, or a picture behind a URL
_TELLING_SIZE = 1000  # a smaller prompt teaches less
_TELLING_EVENTS = 16  # a shorter stream is mostly its opening and its closing
_MOST_KINDS = 1000
_MOST_TOKENS_AN_EVENT = 16
LESSONS_A_SECOND = 256  # far more than a trend remembers, so further ones would only cost time
_SETTLED_FOR_EACH_OPEN = 4  # the engine's counters also hold what open requests have got so far


class _Settled(Struct):
    """What has been settled since a reading of the engine's counters."""

    counts: TokenCounts
    open_then: int = 0
    requests: int = 0
    answers: float = 0.0
    prompt_tokens: float = 0.0
    answer_tokens: float = 0.0
    # Of those tokens, the ones that no reply stated
    by_bytes: float = 0.0
    by_events: float = 0.0


class Estimates:
    def __init__(self, costs: Costs) -> None:
        self.lessons_left = LESSONS_A_SECOND
        self._prompt_token = costs.prompt_token
        self._tokens_per_byte = Trend(costs.tokens_per_byte, slack=0.01, seen=4)
        self._cached_share = Trend(0.0, slack=1, seen=4)
        self.tokens_per_event = Trend(1.0, seen=2)
        # By kind of request: an answer's tokens, or else the real workload over the formula's.
        self._kinds: dict[Hashable, Trend] = {}
        self._counts = TokenCounts()
        self._counted_answer: Trend | None = None
        self._settled = _Settled(self._counts)

    def weigh(self, route: LoadedRoute, request: EngineRequest) -> Tab:
        size, keeps_whole = request.size, route.spec.delivered is not None
        if size is None or self._prompt_token is None:
            trend = self._kinds.get((route, request.likeness)) or self._kinds.get((route, None))
            workload = min(request.workload * (trend.value if trend else 1), MAX_WORKLOAD)
            most = workload if request.likeness is None else MAX_WORKLOAD
            return Tab(
                route, workload, 0.0, workload, most, request=request, keeps_whole=keeps_whole
            )
        limit, answers = size.limit, size.answers
        # Limits within a factor of two predict each other's answers. Others are other clients'.
        kind = route, limit if limit == math.inf else math.frexp(limit)[1]
        trend = self._kinds.get(kind)
        answer = trend.value if trend else min(request.workload, _FIRST_GUESS_TOKENS)
        writing = answers * (answer if answer < limit else limit)
        tokens = size.text_bytes * self._tokens_per_byte.value + size.pictures * _PICTURE_TOKENS
        reading = tokens * (1 - self._cached_share.value * _CACHE_SAVES) * self._prompt_token
        if (most := answers * limit) > MAX_WORKLOAD:
            most = MAX_WORKLOAD
        tab = Tab(route, reading + writing, reading, writing, most, size, tokens, kind)
        if keeps_whole:
            tab.request, tab.keeps_whole = request, True
        return tab

    def settle_tokens(self, tab: Tab, usage: Usage, possible: float, *, whole: bool) -> Spent:
        """`possible` is more than the engine can have done in the time. A count above it is none.

        `whole`: the reply came to its end.
        """
        size, settled = tab.size, self._settled
        assert size
        if size.answers > 1 and (spec := tab.route.spec.tokens) and spec.usage_of_one:
            # A stream's events are of all its answers.
            usage = Usage() if tab.events else _for_all(usage, size)
        stated = usage.prompt
        if stated and stated <= size.text_bytes + (size.pictures + 1) * _MOST_UNSEEN_TOKENS:
            prompt: float = stated
            cached: float | None = usage.cached
        else:
            prompt, stated, cached = tab.prompt_tokens, None, None
            settled.by_bytes += prompt
        if cached is None or cached > prompt:
            cached = prompt * self._cached_share.value
        answer: float = usage.answer or 0
        is_counted = 0 < answer <= possible and answer <= 2 * tab.most_writing
        if not is_counted:
            answer = self._guess_answer(tab, size, usage)
        settled.requests += 1
        settled.answers += size.answers
        settled.prompt_tokens += prompt
        settled.answer_tokens += answer
        if self.lessons_left > 0 or tab.kind not in self._kinds:
            self.lessons_left -= 1
            if stated:
                self._learn_prompt(size, stated, usage.cached)
            if is_counted and (events := tab.events) >= _TELLING_EVENTS:
                self.tokens_per_event.add(answer / events, min(events / 100, 1))
            if whole and size.answers:
                trend = self._kinds.get(tab.kind)
                trend = trend or self._new_kind(tab.kind, tab.writing / size.answers, 8)
                trend.add(answer / size.answers)
        workload = (prompt - cached * _CACHE_SAVES) * (self._prompt_token or 0) + answer
        return Spent(workload if workload < possible else possible, int(prompt), int(answer))

    def is_in_the_scores_unit(self, tab: Tab) -> bool:
        """For a request that is not weighed in tokens. A bare formula may be in any unit."""
        if tab.request and tab.request.likeness is not None:  # it is reckoned from the score
            return False
        return tab.keeps_whole or (self._prompt_token is None and bool(tab.route.spec.benchmark))

    def learn_workload(self, tab: Tab, workload: float) -> None:
        """For a request that is not weighed in tokens."""
        assert tab.request
        if asked := tab.request.workload:
            for kind in {(tab.route, tab.request.likeness), (tab.route, None)}:
                if trend := self._kinds.get(kind):
                    trend.add(workload / asked)
                elif kind[1] is None:
                    self._new_kind(kind, 1.0, 0.01).add(workload / asked)
                else:  # its first request says more than the formula or any other kind can
                    self._new_kind(kind, workload / asked, 0.01)

    def note_counts(self, counts: TokenCounts, open_now: int) -> None:
        """The engine's own counters stand in for what replies leave out."""
        before, self._counts = self._counts, counts
        prompt, cached = _rise(before.prompt, counts.prompt), _rise(before.cached, counts.cached)
        if prompt and cached is not None:
            self._cached_share.add(min(cached / prompt, 1), min(prompt / _TELLING_SIZE, 4))
        settled = self._settled
        fewest = max(_SETTLED_FOR_EACH_OPEN * max(settled.open_then, open_now), 1)
        if settled.requests >= fewest:
            self._learn_from(settled, counts)
        elif settled.requests or open_now:
            return
        self._settled = _Settled(counts, open_now)

    def _learn_from(self, settled: _Settled, counts: TokenCounts) -> None:
        """Moves each guess to where the settled tokens would have been the counted ones."""
        weight = min(settled.requests, 8)
        if (prompt := _rise(settled.counts.prompt, counts.prompt)) and settled.by_bytes:
            sample = min(self._tokens_per_byte.value * prompt / settled.prompt_tokens, 1)
            self._tokens_per_byte.add(sample, weight * settled.by_bytes / settled.prompt_tokens)
        if not (answer := _rise(settled.counts.answer, counts.answer)) or not settled.answers:
            return
        if settled.by_events:
            sample = self.tokens_per_event.value * answer / settled.answer_tokens
            guessed = settled.by_events / settled.answer_tokens
            self.tokens_per_event.add(min(sample, _MOST_TOKENS_AN_EVENT), weight * guessed)
        self._counted_answer = self._counted_answer or Trend(answer / settled.answers, slack=8)
        self._counted_answer.add(answer / settled.answers, weight)

    def _guess_answer(self, tab: Tab, size: Size, usage: Usage) -> float:
        if events := tab.events:
            answer = min(events * self.tokens_per_event.value, tab.most_writing)
            self._settled.by_events += answer
            return answer
        if usage.answer == 0 and usage.prompt:
            return 0
        counted = self._counted_answer
        return min(counted.value * size.answers if counted else tab.writing, tab.most_writing)

    def _learn_prompt(self, size: Size, tokens: int, cached: int | None) -> None:
        weight = min(size.text_bytes / _TELLING_SIZE, 1)
        if tokens <= size.text_bytes and not size.pictures:  # else it was not all text
            self._tokens_per_byte.add(tokens / size.text_bytes, weight)
        if cached is not None and cached <= tokens:
            self._cached_share.add(cached / tokens, weight)

    def _new_kind(self, kind: Hashable, value: float, slack: float) -> Trend:
        if len(self._kinds) >= _MOST_KINDS:
            del self._kinds[next(iter(self._kinds))]
        trend = self._kinds[kind] = Trend(value, slack)
        return trend


def _for_all(of_one: Usage, size: Size) -> Usage:
    answer = of_one.answer and int(of_one.answer * size.answers)
    return Usage(answer=answer) if size.prompts > 1 else Usage(of_one.prompt, of_one.cached, answer)


def _rise(before: float | None, now: float | None) -> float | None:
    """None across a restart of the engine."""
    return None if before is None or now is None or now < before else now - before
