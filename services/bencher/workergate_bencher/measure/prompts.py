"""What a prompt token costs the engine, beside an answer token."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from workergate.bus.signals import Costs
from workergate_bencher.measure.pool import at_once, now
from workergate_bencher.measure.report import FullLength, Step
from workergate_bencher.measure.steps import Call

_FEWEST_WORDS, _FIRST_WORDS, _MOST_WORDS = 2, 32, 1000
_MOST_AT_ONCE = 8  # one prompt alone does not fill a GPU
_FASTEST_GROWTH = 8
_SPARE = 0.7  # long prompts cost more than their share
_REPEATS = 3
_MOST_OF_A_STEP = 0.75  # or an error here would swamp the cost of an answer


class Prompts(NamedTuple):
    token_s: float  # in the largest batch
    tokens_per_byte: float
    # By a batch's tokens per prompt. Whole times, so that noise cannot make a small one look free.
    most_token_s: dict[float, float]

    def token_s_at(self, length: float) -> float:
        """On a CPU, a token of a short prompt can cost far less than one of a long prompt."""
        nearest = min(self.most_token_s, key=lambda timed: abs(math.log(timed / max(length, 1))))
        return min(self.token_s, *(s for timed, s in self.most_token_s.items() if timed >= nearest))


class _Batch(NamedTuple):
    seconds: float
    tokens: float
    bytes: int


async def time_prompts(
    send: Callable[[int], Awaitable[Call]], most_at_once: int, seconds: float
) -> Prompts | None:
    """From ever larger batches, less the time of a request with next to no prompt."""
    deadline = now() + seconds

    async def timed(words: int, count: int) -> _Batch | None:
        calls, took_s = await at_once(lambda: send(words), count)
        tokens, size = sum(c.prompt_tokens for c in calls), sum(c.prompt_bytes for c in calls)
        return None if any(call.failure for call in calls) else _Batch(took_s, tokens, size)

    empty = [batch for _ in range(2) if (batch := await timed(_FEWEST_WORDS, 1))]
    words, count, longest = _FIRST_WORDS, 1, _MOST_WORDS
    if not empty or (first := await timed(words, count)) is None:
        return None
    batches = {(words, count): [first]}
    while len(largest := batches[words, count]) < _REPEATS:
        growth = min(_SPARE * (deadline - now()) / largest[-1].seconds, _FASTEST_GROWTH)
        if growth < 1:
            break
        total = round(words * count * growth)
        size = min(total, longest), min(max(total // longest, 1), most_at_once, _MOST_AT_ONCE)
        if batch := await timed(*size):
            batches.setdefault(size, []).append(batch)
            words, count = size
        elif size[0] > words:  # longer than the engine's context
            longest = words
        else:
            break
    best, base = min(largest), min(empty)
    token_s = max(best.seconds - base.seconds, 0) / max(best.tokens - base.tokens, 1)
    fastest = [(n, min(tries)) for (_, n), tries in batches.items()]
    most_s = {max(b.tokens / n, 1): b.seconds / max(b.tokens, 1) for n, b in fastest}
    return Prompts(token_s, best.tokens / best.bytes, most_s) if best.bytes else None


def costs_of(top: Step, saturating: int, prompts: Prompts | None) -> Costs:
    """The score is the rate of `top`, had the engine spent no time on that step's prompts."""
    if prompts is None:
        return Costs(score=_rounded(top.throughput), saturating=saturating)
    token_s = prompts.token_s_at(top.prompt_length or 0)
    reading_share = top.throughput * (top.prompt_tokens_each or 0) * token_s
    excess = max(reading_share / _MOST_OF_A_STEP, 1)
    score = top.throughput / (1 - reading_share / excess)
    return Costs(
        score=_rounded(score),
        saturating=saturating,
        prompt_token=_rounded(prompts.token_s / excess * score),
        tokens_per_byte=_rounded(prompts.tokens_per_byte),
    )


def costs_at(
    full: FullLength, full_workload: float, saturating: int, prompts: Prompts | None
) -> Costs:
    """Where prompts are not weighed, the score must pay for their time."""
    if prompts is None:
        score = full_workload / (full_workload / full.writing + full.reading_s)
        return Costs(score=_rounded(score), saturating=saturating)
    return Costs(
        score=_rounded(full.writing),
        saturating=saturating,
        prompt_token=_rounded(prompts.token_s * full.writing),
        tokens_per_byte=_rounded(prompts.tokens_per_byte),
    )


def _rounded(number: float) -> float:
    return float(f"{number:.6g}")
