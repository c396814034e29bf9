"""Counts, histograms and recent history for the operator. They start afresh with the reporter."""

import bisect
import collections
import math

from msgspec import Struct

from workergate.events import Closed, Kind, Outcome

BUCKETS_S = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 900, math.inf)
HISTORY_POINTS = 600


class Histogram:
    def __init__(self) -> None:
        self.at_most = [0] * len(BUCKETS_S)
        self.total_s = 0.0

    def add(self, seconds: list[float]) -> None:
        seconds.sort()
        self.total_s += sum(seconds)
        for index, bound in enumerate(BUCKETS_S):
            self.at_most[index] += bisect.bisect_right(seconds, bound)


class Moment(Struct, gc=False):
    """The latencies are of the requests that ended since the moment before."""

    at: float
    load: float
    ended: int
    first_byte_p95_s: float | None
    duration_p50_s: float | None
    duration_p95_s: float | None


def _percentile(seconds: list[float], share: float) -> float | None:
    seconds.sort()
    return seconds[math.ceil(share * len(seconds)) - 1] if seconds else None


class Stats:
    def __init__(self) -> None:
        self.queue = Histogram()
        self.first_byte = Histogram()
        self.duration = Histogram()
        self.history: collections.deque[Moment] = collections.deque(maxlen=HISTORY_POINTS)
        self._outcomes: collections.Counter[Outcome] = collections.Counter()
        self._recent_first_bytes: list[float] = []
        self._recent_durations: list[float] = []

    @property
    def outcomes(self) -> dict[str, int]:
        return {outcome.name.lower(): self._outcomes[outcome] for outcome in Outcome}

    def add(self, settled: list[Closed]) -> None:
        self._outcomes.update([end.outcome for end in settled])
        ran = [end for end in settled if end.started_at and end.kind is not Kind.SESSION]
        first_bytes = [end.first_byte_at - end.entered_at for end in ran if end.first_byte_at]
        durations = [end.completed_at - end.entered_at for end in ran]
        self.queue.add([end.started_at - end.entered_at for end in ran])
        self.first_byte.add(first_bytes)
        self.duration.add(durations)
        self._recent_first_bytes += first_bytes
        self._recent_durations += durations

    def note_moment(self, load: float, now: float) -> None:
        first_bytes, durations = self._recent_first_bytes, self._recent_durations
        self._recent_first_bytes, self._recent_durations = [], []
        latencies = _percentile(durations, 0.5), _percentile(durations, 0.95)
        first_byte = _percentile(first_bytes, 0.95)
        self.history.append(Moment(now, load, len(durations), first_byte, *latencies))
