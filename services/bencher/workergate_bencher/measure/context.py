"""This module estimates the decode speed of full-length requests when none fits in the time.

A token costs more the more tokens come before it. So the tokens of a whole answer cost, on average,
what the middle one does. A short answer to a prompt of that length shows this cost.
"""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from workergate_bencher.measure.load_generator import now, send_batch
from workergate_bencher.measure.report import FullLength, Step
from workergate_bencher.measure.steps import Call, peak_decoding_streams

MIN_WORDS, _TRIAL_WORDS = 12, 64
_MIN_TOKENS, _MAX_TOKENS = 16, 128  # These bound an answer's length.
_DECODE_SHARE = 0.25  # This share of the time goes to decoding, and the rest to prefill.
_USABLE_SHARE = 0.85
# Extrapolation stops at this many times the distance between the two timed contexts. Beyond that,
# noise would decide the result.
_MAX_EXTRAPOLATION = 4
# A stream that is this many times faster than whole requests was buffered and sent at once.
_MAX_SPEEDUP = 4


class TooSlowError(Exception):
    """Only the shortest prompt fits in the time."""


class RequestSize(NamedTuple):
    prompt_bytes: int
    answer_tokens: float


class _Speed(NamedTuple):
    """This is a batch's speed, timed from the moment that all its prompts were prefilled."""

    token_s: float  # the engine's time to decode one token
    context: float  # the mean number of tokens before each decoded one
    prompt_token_s: float
    prompt_tokens: float  # for each request
    prompt_bytes: float


def is_streamed(step: Step) -> bool:
    """Return whether the step's replies seem to have been streamed as they were decoded.

    The bound is loose, because answers may stop early. The first batch gives the exact test.
    """
    return _stream_token_s(step) * step.throughput * _MAX_SPEEDUP**2 >= 1


def fits(step: Step, seconds: float) -> bool:
    """Return whether decoding both batches leaves half of the time for the long prompts."""
    return 2 * _MIN_TOKENS * _stream_token_s(step) <= seconds / 2


def _stream_token_s(step: Step) -> float:
    if not (step.duration_s and step.ttft_s):
        return 0
    return (step.duration_s.p50 - step.ttft_s.p50) * step.concurrency / step.load


async def time_full_length(
    send: Callable[[int, int], Awaitable[Call]],
    count: int,
    throughput: float,
    full: RequestSize,
    seconds: float,
) -> FullLength | None:
    """Time short prompts and then long ones. Return None if the replies do not show their speed.

    `send` takes the number of words in a prompt and of tokens in its answer. `count` concurrent
    requests fill the engine, which then has `throughput` with short requests. This raises
    TooSlowError if no long prompt fits in the time.
    """
    deadline = now() + seconds

    async def batch(words: int, tokens: int) -> list[Call]:
        return (await send_batch(lambda: send(words, tokens), count))[0]

    calls = await batch(MIN_WORDS, _MIN_TOKENS)
    # The other requests only waited for a slot.
    if 0 < (streams := peak_decoding_streams(calls)) < count:
        count = streams
        calls = await batch(MIN_WORDS, _MIN_TOKENS)
    short = _speed(calls, _MIN_TOKENS)
    if short is None or short.token_s * throughput * _MAX_SPEEDUP < 1:
        return None
    # Tiny prompts overstate the cost of a token, especially while the engine still runs cancelled
    # requests. So a longer prompt is timed too.
    prompt_token_s, trial = short.prompt_token_s, await send(_TRIAL_WORDS, 1)
    if trial.prompt_tokens and not trial.failure:
        prompt_token_s = min(
            prompt_token_s, (trial.ended_at - trial.began_at) / trial.prompt_tokens
        )
    each_s = _USABLE_SHARE * (deadline - now()) / count
    max_tokens = min(_DECODE_SHARE * each_s / short.token_s, _MAX_TOKENS, full.answer_tokens)
    tokens = round(max(max_tokens, _MIN_TOKENS))
    wanted = _full_prompt_tokens(full, short) + (full.answer_tokens - tokens) / 2
    fitting = (each_s - tokens * short.token_s) / max(prompt_token_s, 1e-9)
    # Each further word is one token, or a little more.
    words = round(min(wanted, fitting) - short.prompt_tokens) + MIN_WORDS
    if words <= MIN_WORDS and fitting < wanted:
        raise TooSlowError
    words = max(words, MIN_WORDS)
    long = _speed(await batch(words, tokens), tokens)
    return _at_full_length(short, long, full, count) if long else None


def _at_full_length(short: _Speed, long: _Speed, full: RequestSize, count: int) -> FullLength:
    """Extrapolate to full length, assuming that a token's time is linear in its context."""
    prompt_tokens = _full_prompt_tokens(full, long)
    context = prompt_tokens + full.answer_tokens / 2
    extrapolation = (context - long.context) / max(long.context - short.context, 1)
    token_s = long.token_s + min(extrapolation, _MAX_EXTRAPOLATION) * max(
        long.token_s - short.token_s, 0
    )
    return FullLength(
        concurrency=count,
        context=context,
        timed_context=long.context,
        writing=1 / token_s,
        reading_s=prompt_tokens * long.prompt_token_s,
        is_cut_off=extrapolation > _MAX_EXTRAPOLATION,
    )


def _full_prompt_tokens(full: RequestSize, speed: _Speed) -> float:
    return full.prompt_bytes * speed.prompt_tokens / speed.prompt_bytes


def _speed(calls: Sequence[Call], asked: int) -> _Speed | None:
    if any(call.failure or not call.prompt_tokens for call in calls):
        return None
    prefilled_at = max(call.first_byte_at for call in calls)
    # A batching engine ends the first answers early, and the others then speed up. So the timing
    # stops when a tenth have ended, and counts only the streams that were still open.
    ends = sorted(call.ended_at for call in calls if call.ended_at > prefilled_at)
    if not ends:
        return None
    until = ends[len(ends) // 10]
    mean_open = sum(min(end, until) - prefilled_at for end in ends) / (until - prefilled_at)
    streams, work, seconds = 0, 0.0, 0.0
    for call in calls:
        starts = itertools.accumulate(call.gaps_s, initial=call.first_byte_at)
        gaps_s = [
            gap
            for start, gap in zip(starts, call.gaps_s, strict=False)
            if prefilled_at <= start < until
        ]
        after_first_token = call.delivered - 1
        if gaps_s and after_first_token > 0:
            streams += 1
            work += after_first_token * len(gaps_s) / len(call.gaps_s)
            seconds += sum(gaps_s)
    # The requests ran one after another, or were not streamed.
    if 2 * streams <= len(calls) or not seconds:
        return None
    prompt_tokens = sum(call.prompt_tokens for call in calls) / len(calls)
    prefill_s = max(prefilled_at - min(call.began_at for call in calls), 1e-6)
    return _Speed(
        token_s=seconds / work / mean_open,
        context=prompt_tokens + asked / 2,
        prompt_token_s=prefill_s / prompt_tokens / len(calls),
        prompt_tokens=prompt_tokens,
        prompt_bytes=sum(call.prompt_bytes for call in calls) / len(calls),
    )
