"""This module measures what a prompt token costs the engine, relative to an answer token."""

import math
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from workergate.bus.signals import Costs
from workergate_bencher.measure.load_generator import now, send_batch
from workergate_bencher.measure.report import FullLength, Step
from workergate_bencher.measure.steps import Call

_MIN_WORDS, _FIRST_WORDS, _MAX_WORDS = 2, 32, 1000
_MAX_BATCH = 8  # One prompt alone does not fill a GPU.
_MAX_GROWTH = 8
_USABLE_SHARE = 0.7  # The margin is needed because long prompts cost more for each token.
_REPEATS = 3
# Prefill is taken to be at most this share of a step's time. Otherwise an error in it would swamp
# the cost of an answer.
_MAX_PREFILL_SHARE = 0.75


class PrefillTiming(NamedTuple):
    token_s: float  # the time to prefill a token in the largest batch
    tokens_per_byte: float
    # This maps a prompt length in tokens to an upper bound on a token's time. The overhead of a
    # request is not subtracted, so that noise cannot make a small batch look free.
    max_token_s: dict[float, float]

    def token_s_at(self, length: float) -> float:
        """Return a token's time in a prompt of that length. On a CPU, short ones cost far less."""
        nearest = min(self.max_token_s, key=lambda timed: abs(math.log(timed / max(length, 1))))
        return min(self.token_s, *(s for timed, s in self.max_token_s.items() if timed >= nearest))


class _Batch(NamedTuple):
    seconds: float
    tokens: float
    bytes: int


async def time_prompts(
    send: Callable[[int], Awaitable[Call]], max_concurrency: int, seconds: float
) -> PrefillTiming | None:
    """Time the prefill of ever larger batches, and subtract the time of an almost empty prompt."""
    deadline = now() + seconds

    async def timed(words: int, count: int) -> _Batch | None:
        calls, took_s = await send_batch(lambda: send(words), count)
        tokens, size = sum(c.prompt_tokens for c in calls), sum(c.prompt_bytes for c in calls)
        return None if any(call.failure for call in calls) else _Batch(took_s, tokens, size)

    empty = [batch for _ in range(2) if (batch := await timed(_MIN_WORDS, 1))]
    words, count, longest = _FIRST_WORDS, 1, _MAX_WORDS
    if not empty or (first := await timed(words, count)) is None:
        return None
    batches = {(words, count): [first]}
    while len(largest := batches[words, count]) < _REPEATS:
        growth = min(_USABLE_SHARE * (deadline - now()) / largest[-1].seconds, _MAX_GROWTH)
        # One timing alone may be a stall, as when the engine compiles for a new length.
        if growth < 1 and len(largest) > 1:
            break
        total = round(words * count * max(growth, 1))
        size = min(total, longest), min(max(total // longest, 1), max_concurrency, _MAX_BATCH)
        if batch := await timed(*size):
            if batch.seconds < largest[-1].seconds / 2:  # That was a stall, so its time is made up.
                deadline += largest[-1].seconds
            batches.setdefault(size, []).append(batch)
            words, count = size
        elif size[0] > words:  # The prompt was longer than the engine's context.
            longest = words
        else:
            break
    best, base = min(largest), min(empty)
    token_s = max(best.seconds - base.seconds, 0) / max(best.tokens - base.tokens, 1)
    fastest = [(n, min(tries)) for (_, n), tries in batches.items()]
    max_s = {max(b.tokens / n, 1): b.seconds / max(b.tokens, 1) for n, b in fastest}
    return PrefillTiming(token_s, best.tokens / best.bytes, max_s) if best.bytes else None


def costs_of(top: Step, saturating: int, prompts: PrefillTiming | None) -> Costs:
    """Return the costs. The score is the rate that `top` would have had without any prefill."""
    if prompts is None:
        return Costs(score=_rounded(top.throughput), saturating=saturating)
    token_s = prompts.token_s_at(top.prompt_length or 0)
    prefill_share = top.throughput * (top.prompt_tokens_each or 0) * token_s
    excess = max(prefill_share / _MAX_PREFILL_SHARE, 1)
    score = top.throughput / (1 - prefill_share / excess)
    return Costs(
        score=_rounded(score),
        saturating=saturating,
        prompt_token=_rounded(prompts.token_s / excess * score),
        tokens_per_byte=_rounded(prompts.tokens_per_byte),
    )


def costs_at(
    full: FullLength, full_workload: float, saturating: int, prompts: PrefillTiming | None
) -> Costs:
    """Return the costs at full length. If prompts are not metered, their time lowers the score."""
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
