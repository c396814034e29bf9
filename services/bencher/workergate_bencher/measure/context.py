"""How fast an engine writes at the context of a full request, when no full request fits the time.

A token costs more the more tokens come before it. So the tokens of a whole answer cost, on average,
what the middle one does, and a short answer to a prompt of that length shows it.
"""

import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from workergate_bencher.measure.pool import at_once, now
from workergate_bencher.measure.report import FullLength, Step
from workergate_bencher.measure.steps import Call, most_writing

_FEWEST_WORDS, _TRIAL_WORDS = 12, 64
_FEWEST_TOKENS, _MOST_TOKENS = 16, 128  # of an answer
_WRITING_SHARE = 0.25  # of the time; the rest is for reading the prompts
_SPARE = 0.85
_FURTHEST_REACH = 4  # times the distance between the two timed contexts, or noise would decide
_MOST_GAIN = 4  # a stream that is so much faster than whole requests was held back, and then sent


class TooSlowError(Exception):
    """No prompt that is longer than the shortest fits the time."""


class RequestSize(NamedTuple):
    prompt_bytes: int
    answer_tokens: float


class _Pace(NamedTuple):
    """A batch, from the moment that all its prompts were read."""

    token_s: float  # the engine's time for a token of an answer
    context: float  # the mean number of tokens before each one
    prompt_token_s: float
    prompt_tokens: float  # of each request
    prompt_bytes: float


def is_streamed(step: Step) -> bool:
    """The bound is loose, because answers may stop early. The first batch is the exact test."""
    return _stream_token_s(step) * step.throughput * _MOST_GAIN**2 >= 1


def fits(step: Step, seconds: float) -> bool:
    """Whether the answers of both batches leave half of the time for the long prompts."""
    return 2 * _FEWEST_TOKENS * _stream_token_s(step) <= seconds / 2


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
    """Time short prompts, then long ones. Return None if the replies do not show their pace.

    `send` takes a prompt's words and an answer's tokens. `count` requests at once fill the engine,
    which then has `throughput` with short requests. Raises TooSlowError.
    """
    deadline = now() + seconds

    async def batch(words: int, tokens: int) -> list[Call]:
        return (await at_once(lambda: send(words, tokens), count))[0]

    calls = await batch(_FEWEST_WORDS, _FEWEST_TOKENS)
    if 0 < (writers := most_writing(calls)) < count:  # the others only waited for a slot
        count = writers
        calls = await batch(_FEWEST_WORDS, _FEWEST_TOKENS)
    short = _pace(calls, _FEWEST_TOKENS)
    if short is None or short.token_s * throughput * _MOST_GAIN < 1:
        return None
    # Tiny prompts look dear, the more so behind requests that the engine has yet to drop.
    prompt_token_s, trial = short.prompt_token_s, await send(_TRIAL_WORDS, 1)
    if trial.prompt_tokens and not trial.failure:
        prompt_token_s = min(
            prompt_token_s, (trial.ended_at - trial.began_at) / trial.prompt_tokens
        )
    each_s = _SPARE * (deadline - now()) / count
    most_tokens = min(_WRITING_SHARE * each_s / short.token_s, _MOST_TOKENS, full.answer_tokens)
    tokens = round(max(most_tokens, _FEWEST_TOKENS))
    wanted = _full_prompt_tokens(full, short) + (full.answer_tokens - tokens) / 2
    fitting = (each_s - tokens * short.token_s) / max(prompt_token_s, 1e-9)
    # Each further word is one token, or a little more.
    words = round(min(wanted, fitting) - short.prompt_tokens) + _FEWEST_WORDS
    if words <= _FEWEST_WORDS and fitting < wanted:
        raise TooSlowError
    words = max(words, _FEWEST_WORDS)
    long = _pace(await batch(words, tokens), tokens)
    return _at_full_length(short, long, full, count) if long else None


def _at_full_length(short: _Pace, long: _Pace, full: RequestSize, count: int) -> FullLength:
    """A token's time grows in a straight line with its context."""
    prompt_tokens = _full_prompt_tokens(full, long)
    context = prompt_tokens + full.answer_tokens / 2
    reach = (context - long.context) / max(long.context - short.context, 1)
    token_s = long.token_s + min(reach, _FURTHEST_REACH) * max(long.token_s - short.token_s, 0)
    return FullLength(
        concurrency=count,
        context=context,
        timed_context=long.context,
        writing=1 / token_s,
        reading_s=prompt_tokens * long.prompt_token_s,
        is_cut_off=reach > _FURTHEST_REACH,
    )


def _full_prompt_tokens(full: RequestSize, pace: _Pace) -> float:
    return full.prompt_bytes * pace.prompt_tokens / pace.prompt_bytes


def _pace(calls: Sequence[Call], asked: int) -> _Pace | None:
    if any(call.failure or not call.prompt_tokens for call in calls):
        return None
    read_at = max(call.first_byte_at for call in calls)
    writers, work, seconds = 0, 0.0, 0.0
    for call in calls:
        starts = itertools.accumulate(call.gaps_s, initial=call.first_byte_at)
        gaps_s = [gap for start, gap in zip(starts, call.gaps_s, strict=False) if start >= read_at]
        after_first_token = call.delivered - 1
        if gaps_s and after_first_token > 0:
            writers += 1
            work += after_first_token * len(gaps_s) / len(call.gaps_s)
            seconds += sum(gaps_s)
    if 2 * writers <= len(calls) or not seconds:  # they took turns, or were not streamed
        return None
    prompt_tokens = sum(call.prompt_tokens for call in calls) / len(calls)
    reading_s = max(read_at - min(call.began_at for call in calls), 1e-6)
    return _Pace(
        token_s=seconds / work / len(calls),
        context=prompt_tokens + asked / 2,
        prompt_token_s=reading_s / prompt_tokens / len(calls),
        prompt_tokens=prompt_tokens,
        prompt_bytes=sum(call.prompt_bytes for call in calls) / len(calls),
    )
