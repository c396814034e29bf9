"""These pure functions turn calls and metrics readings into one step of the report."""

import itertools
import re
from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from workergate.runtime.percentiles import percentiles
from workergate_bencher.engine.metrics import Reading
from workergate_bencher.measure.report import Percentiles, Step

# This matches a field with generated text, as in `"content": "A"` or `"token": {"text": "A"}`.
_TEXT = re.compile(
    rb'"\w*(?:content|text|token|reasoning|thinking|response|delta|output|chunk)"\s*:\s*"[^"]'
)

# This is called as a stream's chunks arrive, with the number of events with text in each.
OnEvents = Callable[[int], None]


class BenchmarkError(Exception):
    """The benchmark could not produce a score. The message says why."""


class Call(Struct, frozen=True, kw_only=True):
    """A call is one benchmark request. Its times are on the event loop's clock."""

    began_at: float
    ended_at: float
    workload: float  # the workload that it asked for
    delivered: float = 0  # the workload that the reply held
    prompt_bytes: int = 0
    prompt_tokens: float = 0  # the tokens that the engine prefilled, without cached ones
    first_byte_at: float = 0  # In a stream, this is the time of the first token.
    gaps_s: Sequence[float] = ()  # between the chunks of a streamed reply
    failure: str = ""


class Readings:
    """This holds the metrics that the sampler has read since `restart`."""

    def __init__(self, missing: str = "no reading fell within this step") -> None:
        self.taken: list[Reading] = []
        self.missing = self._unexplained = missing  # why `taken` is empty

    def restart(self) -> None:
        self.taken, self.missing = [], self._unexplained

    def added_to(self, step: Step) -> Step:
        """Return the step with the highest reading of each gauge."""

        def peak(gauge: str) -> float | None:
            values = (getattr(reading, gauge) for reading in self.taken)
            return max((value for value in values if value is not None), default=None)

        return replace(
            step,
            waiting=peak("waiting"),
            running=peak("running"),
            kv_usage=peak("kv_usage"),
            no_metrics="" if self.taken else self.missing,
        )


def events_in(chunk: bytes) -> int:
    return len(_TEXT.findall(chunk))


def from_first_token(chunks: Sequence[bytes], chunks_at: list[float]) -> list[float]:
    """Return the times of a stream's chunks, skipping any role or pings before its first text."""
    return chunks_at[next((at for at, chunk in enumerate(chunks) if _TEXT.search(chunk)), 0) :]


def peak_decoding_streams(calls: Sequence[Call]) -> int:
    """Return the most streams that got tokens at the same time."""
    streams = [call for call in calls if call.gaps_s]
    changes = [(call.first_byte_at, 1) for call in streams] + [(c.ended_at, -1) for c in streams]
    return max(itertools.accumulate(change for _, change in sorted(changes)), default=0)


def _percentiles(values: Iterable[float]) -> Percentiles | None:
    found = percentiles(values, 0.5, 0.95)
    return Percentiles(*found) if found else None


def rate_between(calls: Iterable[Call], start: float, end: float) -> float:
    """Return the workload a second, with each call's work spread evenly over its duration.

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
    prefilled = sum(call.prompt_tokens for call in good)
    step = Step(
        concurrency=concurrency,
        scale=scale,
        seconds=seconds,
        successes=len(good),
        failures=len(calls) - len(good),
        first_failure=next((call.failure for call in calls if call.failure), ""),
        throughput=throughput,
        load=concurrency * sum(call.workload for call in calls) / len(calls),
        prompt_tokens_each=prefilled / sum(call.delivered for call in good) if prefilled else None,
        prompt_length=prefilled / len(good) if prefilled else None,
        ttft_s=_percentiles(call.first_byte_at - call.began_at for call in good),
        between_tokens_s=_percentiles(gap for call in good for gap in call.gaps_s),
        duration_s=_percentiles(call.ended_at - call.began_at for call in good),
        writing=peak_decoding_streams(good) or None,
    )
    return readings.added_to(step)
