"""Turning calls and metrics readings into one step of the report. No I/O."""

import itertools
import re
from collections.abc import Iterable, Sequence

from msgspec import Struct

from workergate.runtime.percentiles import percentiles
from workergate_bencher.engine.metrics import Reading
from workergate_bencher.measure.report import Percentiles, Step

# A field with generated text, as in `"content": "A"` or `"token": {"text": "A"}`.
_TEXT = re.compile(
    rb'"\w*(?:content|text|token|reasoning|thinking|response|delta|output|chunk)"\s*:\s*"[^"]'
)


class BenchmarkError(Exception):
    """The benchmark has no score to give. The text says why."""


class Call(Struct, frozen=True, kw_only=True):
    """One request. Times are the event loop's."""

    began_at: float
    ended_at: float
    workload: float  # what it asked for
    delivered: float = 0  # what the reply held
    prompt_bytes: int = 0
    prompt_tokens: float = 0  # those that the engine had to read, without the cached ones
    first_byte_at: float = 0  # in a stream, that of the first token
    gaps_s: Sequence[float] = ()  # between the chunks of a streamed reply
    failure: str = ""


class Readings:
    """The metrics sampler's findings since `restart`."""

    def __init__(self, missing: str = "no reading fell within this step") -> None:
        self.taken: list[Reading] = []
        self.missing = self._unexplained = missing  # why `taken` is empty

    def restart(self) -> None:
        self.taken, self.missing = [], self._unexplained


def from_first_token(chunks: Sequence[bytes], chunks_at: list[float]) -> list[float]:
    """Return the times of a stream's chunks, without a role or pings that come before its text."""
    return chunks_at[next((at for at, chunk in enumerate(chunks) if _TEXT.search(chunk)), 0) :]


def most_writing(calls: Sequence[Call]) -> int:
    """Return the most streams that got tokens at the same time."""
    streams = [call for call in calls if call.gaps_s]
    changes = [(call.first_byte_at, 1) for call in streams] + [(c.ended_at, -1) for c in streams]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _spread(values: Iterable[float]) -> Percentiles | None:
    found = percentiles(values, 0.5, 0.95)
    return Percentiles(*found) if found else None


def rate_between(calls: Iterable[Call], start: float, end: float) -> float:
    """Workload a second, with each call's work spread over its life.

    Counting the replies that end in the window would be off by a whole batch, because an engine
    with many slots ends them together.
    """
    work = 0.0
    for call in calls:
        inside = min(call.ended_at, end) - max(call.began_at, start)
        if inside > 0:
            work += call.delivered * inside / (call.ended_at - call.began_at)
    return work / (end - start)


def summarize(
    calls: Sequence[Call],
    readings: Readings,
    *,
    concurrency: int,
    scale: float,
    throughput: float,
    seconds: float,
) -> Step:
    good = [call for call in calls if not call.failure]

    read = sum(call.prompt_tokens for call in good)

    def most(gauge: str) -> float | None:
        values = (getattr(reading, gauge) for reading in readings.taken)
        return max((value for value in values if value is not None), default=None)

    return Step(
        concurrency=concurrency,
        scale=scale,
        seconds=seconds,
        successes=len(good),
        failures=len(calls) - len(good),
        first_failure=next((call.failure for call in calls if call.failure), ""),
        throughput=throughput,
        load=concurrency * sum(call.workload for call in calls) / len(calls),
        prompt_tokens_each=read / sum(call.delivered for call in good) if read else None,
        prompt_length=read / len(good) if read else None,
        ttft_s=_spread(call.first_byte_at - call.began_at for call in good),
        between_tokens_s=_spread(gap for call in good for gap in call.gaps_s),
        duration_s=_spread(call.ended_at - call.began_at for call in good),
        writing=most_writing(good) or None,
        waiting=most("waiting"),
        running=most("running"),
        kv_usage=most("kv_usage"),
        no_metrics="" if readings.taken else readings.missing,
    )
