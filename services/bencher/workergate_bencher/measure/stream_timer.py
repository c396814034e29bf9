"""This module times a step by the tokens of open streams, for a first score.

The load generator waits for two rounds of whole requests at each concurrency. Here the answers are
long and stay open, so a step needs only a few tokens of each. The streams that get tokens also show
the engine's slots, even if it has no metrics.
"""

import asyncio
import itertools
import statistics
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from workergate_bencher.measure.context import MIN_WORDS, RequestSize
from workergate_bencher.measure.load_generator import LoadGenerator, now
from workergate_bencher.measure.report import Step
from workergate_bencher.measure.steps import Call, OnEvents, Readings

SendPrompt = Callable[[int, int, OnEvents], Awaitable[Call]]

_TRIAL_TOKENS = 16
_TRIALS = 3  # An answer that happens to end at once shows nothing.
_MAX_TOKENS_PER_EVENT = 2
# So many of a trial's tokens may have no text, as those that open a reasoning model's answer.
_SILENT_TOKENS = 4
_SHORTEST_ANSWER_S = 1  # With shorter ones, whole requests are timed just as quickly.
_POLL_S = 0.02
_MIN_ROUNDS = 4  # In a round, each stream gets one event.
# If some streams have not begun, the step takes this much longer, to be sure that they are queued.
_PATIENCE = 2
# The engine's counter and the events are read at different moments, so it takes this many events,
# and this much difference, to believe that the engine merges tokens.
_ENOUGH_EVENTS, _CLEARLY_MORE = 500, 1.15


class _Arrival(NamedTuple):
    at: float
    events: int


class _Count(NamedTuple):
    tokens: float  # by the engine's counter
    events: int


async def open_stream_timer(
    send: SendPrompt, size: RequestSize, readings: Readings
) -> "StreamTimer | None":
    """Return a timer, or None if a trial shows that the engine does not stream token by token."""
    for _ in range(_TRIALS):
        counts: list[int] = []
        call = await send(MIN_WORDS, _TRIAL_TOKENS, counts.append)
        if call.failure or call.delivered >= _TRIAL_TOKENS / _MAX_TOKENS_PER_EVENT:
            break
    if call.failure or sum(counts) < _TRIAL_TOKENS / _MAX_TOKENS_PER_EVENT:
        return None
    if sum(call.gaps_s) / call.delivered * size.answer_tokens < _SHORTEST_ANSWER_S:
        return None
    is_one_each = abs(call.delivered - sum(counts)) <= _SILENT_TOKENS
    tokens_per_event = 1 if is_one_each else call.delivered / sum(counts)
    return StreamTimer(send, size, readings, call, tokens_per_event)


class StreamTimer(LoadGenerator):
    """A step's `scale` is its prompts' length, as a share of a full request's mean context."""

    def __init__(
        self,
        send: SendPrompt,
        size: RequestSize,
        readings: Readings,
        trial: Call,
        tokens_per_event: float,
    ) -> None:
        super().__init__(self._stream, readings)
        self._send_prompt = send
        self._answer_tokens = round(size.answer_tokens)
        self._tokens_per_event = tokens_per_event
        self._ttft_s = trial.first_byte_at - trial.began_at
        prompt_tokens = size.prompt_bytes * trial.prompt_tokens / trial.prompt_bytes
        self.context = prompt_tokens + size.answer_tokens / 2
        self.least_scale = trial.prompt_tokens / self.context
        self._streams: dict[object, list[_Arrival]] = {}
        self._writing = self._events = 0
        self._counts: list[_Count] = []
        self._counted_reading: object = None

    async def step(self, concurrency: int, scale: float, shortest_s: float) -> Step:
        began_at, self._calls = await self._set_callers(concurrency, scale), []
        start, writing = await self._watch(concurrency, shortest_s)
        gaps = [
            (later.events, later.at - earlier.at)
            for arrivals in self._streams.values()
            for earlier, later in itertools.pairwise(arrivals)
            if earlier.at >= start
        ]
        seconds = sum(gap_s for _, gap_s in gaps)
        events_per_s = sum(events for events, _ in gaps) / seconds if seconds else 0
        failures = [call.failure for call in self._calls if call.failure]
        return self._readings.added_to(
            Step(
                concurrency=concurrency,
                scale=scale,
                seconds=now() - began_at,
                successes=writing,
                failures=len(failures),
                first_failure=next(iter(failures), ""),
                throughput=writing * events_per_s * self._event_tokens(),
                load=concurrency * scale * self._answer_tokens,
                writing=writing or None,
            )
        )

    async def _watch(self, concurrency: int, shortest_s: float) -> tuple[float, int]:
        """Wait until no further stream has begun for a while, so that no prefill is timed.

        Return when that time began, and how many streams were usually writing in it.
        """
        peak, start, events_before = -1, now(), self._events
        samples: list[int] = []
        while self._error is None:
            await asyncio.sleep(_POLL_S)
            self._follow_counter()
            if self._writing > peak:
                peak, start, events_before, samples = self._writing, now(), self._events, []
                self._readings.restart()
            if self._writing:
                samples.append(self._writing)
            if peak < concurrency and now() - start < self._ttft_s + shortest_s:
                events_before = self._events  # The other streams may still be on their way.
            patience = 1 if peak == concurrency else _PATIENCE
            has_rounds = self._events - events_before >= patience * _MIN_ROUNDS * max(peak, 1)
            only_fails = not self._writing and len(self._calls) >= _MIN_ROUNDS * concurrency
            if (has_rounds or only_fails) and now() - start >= patience * shortest_s:
                return start, statistics.median_high(samples or [0])
        raise self._error

    async def _stream(self, scale: float) -> Call:
        arrivals: list[_Arrival] = []
        self._streams[key := object()] = arrivals
        is_open = True

        def on_events(events: int) -> None:
            if is_open:
                self._writing += not arrivals
                self._events += events
                arrivals.append(_Arrival(now(), events))

        # Each further word is one token, or a little more.
        words = MIN_WORDS + round((scale - self.least_scale) * self.context)
        try:
            call = await self._send_prompt(words, self._answer_tokens, on_events)
        finally:
            self._writing -= bool(arrivals)
            is_open = False
        if call.failure:
            del self._streams[key]
        return call

    def _follow_counter(self) -> None:
        latest = self._readings.taken[-1] if self._readings.taken else None
        if latest is not self._counted_reading and latest and latest.tokens:
            self._counted_reading = latest
            self._counts.append(_Count(latest.tokens.answer or 0, self._events))

    def _event_tokens(self) -> float:
        """Return the tokens in an event. A busy vLLM merges them, which only its counter shows.

        A counter can only raise the number, because some engines count a request when it ends.
        """
        if self._counts:
            first, last = self._counts[0], self._counts[-1]
            tokens, events = last.tokens - first.tokens, last.events - first.events
            if (
                events >= _ENOUGH_EVENTS
                and tokens > _CLEARLY_MORE * self._tokens_per_event * events
            ):
                return tokens / events
        return self._tokens_per_event
