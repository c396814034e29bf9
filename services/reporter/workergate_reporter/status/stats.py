"""This module keeps the operator's counts, histograms and history, until the reporter restarts."""

import collections
import itertools

from msgspec import Struct
from prometheus_client import CollectorRegistry, Histogram

from workergate.bus.events import ActualWork, Closed, Kind, Outcome
from workergate.bus.status import Tokens
from workergate.runtime.percentiles import percentiles

BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900)
HISTORY_POINTS = 600
_UTILISATION_POINTS = 60
_MEAN_REQUESTS = 200


class Sample(Struct, gc=False):
    """A sample is one point of /history. It covers the requests that ended since the last one."""

    at: float
    load: float
    ended: int
    first_byte_p95_s: float | None
    duration_p50_s: float | None
    duration_p95_s: float | None


class Stats:
    def __init__(self) -> None:
        self.histograms = CollectorRegistry()
        self._queue = self._histogram("queue", "Time in the proxy's queue.")
        self._first_byte = self._histogram("first_byte", "Time to the reply's first byte.")
        self._duration = self._histogram("duration", "Time to the reply's end.")
        self.history: collections.deque[Sample] = collections.deque(maxlen=HISTORY_POINTS)
        self.tokens: Tokens | None = None
        self.estimated_tokens: Tokens | None = None
        self._workloads: collections.deque[float] = collections.deque(maxlen=_MEAN_REQUESTS)
        # One entry is added each second, with the time, the total demand so far, and the score.
        self._demand: collections.deque[tuple[float, float, float]] = collections.deque(
            maxlen=_UTILISATION_POINTS + 1
        )
        self._outcomes: collections.Counter[Outcome] = collections.Counter()
        self._recent_first_bytes: list[float] = []
        self._recent_durations: list[float] = []

    @property
    def outcomes(self) -> dict[str, int]:
        return {outcome.name.lower(): self._outcomes[outcome] for outcome in Outcome}

    @property
    def utilisation(self) -> float | None:
        spans = [
            (now - before, (demand - demand_before) / score)
            for (before, demand_before, _), (now, demand, score) in itertools.pairwise(self._demand)
            if score
        ]
        return sum(span[1] for span in spans) / sum(span[0] for span in spans) if spans else None

    @property
    def mean_workload(self) -> float | None:
        return sum(self._workloads) / len(self._workloads) if self._workloads else None

    def record_demand(self, demand: float, score: float, now: float) -> None:
        self._demand.append((now, demand, score))

    def add(self, settled: list[Closed]) -> None:
        self._outcomes.update([event.outcome for event in settled])
        if counted := [
            event.actual_work
            for event in settled
            if event.actual_work and event.actual_work.prompt_tokens
        ]:
            self._add_tokens(counted)
        ran = [event for event in settled if event.started_at and event.kind is not Kind.SESSION]
        self._workloads.extend(
            (event.actual_work or event).workload
            for event in ran[-_MEAN_REQUESTS:]
            if event.outcome is Outcome.SERVED
        )
        first_bytes = [
            event.first_byte_at - event.entered_at for event in ran if event.first_byte_at
        ]
        durations = [event.completed_at - event.entered_at for event in ran]
        waits = [event.started_at - event.entered_at for event in ran]
        for histogram, times in (
            (self._queue, waits),
            (self._first_byte, first_bytes),
            (self._duration, durations),
        ):
            for seconds in times:
                histogram.observe(seconds)
        self._recent_first_bytes += first_bytes
        self._recent_durations += durations

    def record_sample(self, load: float, now: float) -> None:
        first_bytes, durations = self._recent_first_bytes, self._recent_durations
        self._recent_first_bytes, self._recent_durations = [], []
        first_byte = next(iter(percentiles(first_bytes, 0.95)), None)
        median, p95 = percentiles(durations, 0.5, 0.95) or (None, None)
        self.history.append(Sample(now, load, len(durations), first_byte, median, p95))

    def _add_tokens(self, counted: list[ActualWork]) -> None:
        self.tokens = tokens = self.tokens or Tokens()
        self.estimated_tokens = estimated = self.estimated_tokens or Tokens()
        for actual_work in counted:
            tokens.prompt += actual_work.prompt_tokens
            tokens.answer += actual_work.answer_tokens
            estimated.prompt += actual_work.prompt_tokens * actual_work.prompt_is_estimate
            estimated.answer += actual_work.answer_tokens * actual_work.answer_is_estimate

    def _histogram(self, name: str, help_text: str) -> Histogram:
        name = f"workergate_{name}_seconds"
        return Histogram(name, help_text, buckets=BUCKETS_S, registry=self.histograms)
