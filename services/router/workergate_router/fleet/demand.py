"""Demand is the number of workers that each model's traffic would keep busy."""

import collections
import math
from dataclasses import dataclass, field
from typing import NamedTuple

WINDOW_S = 60
_SHORTEST_SPAN_S = 10
_REMEMBERED_REQUESTS = 1000


class BatchNeed(NamedTuple):
    model: str
    lines: int  # that are left
    busy_workers: float  # so many would finish them in time; 0 while their cost is unknown


@dataclass
class _Second:
    at: int
    work_s: float = 0.0
    unserved: int = 0
    ended: int = 0


@dataclass
class _Traffic:
    seconds: collections.deque[_Second] = field(default_factory=collections.deque)
    # These sums over the latest requests give the mean cost, for those that no worker has metered.
    work_s: float = 0.0
    requests: float = 0.0

    def forget_old(self, now: float) -> None:
        while self.seconds and self.seconds[0].at <= now - WINDOW_S:
            self.seconds.popleft()

    def this_second(self, now: float) -> _Second:
        if not self.seconds or self.seconds[-1].at != math.ceil(now):
            self.forget_old(now)
            self.seconds.append(_Second(math.ceil(now)))
        return self.seconds[-1]


class Demand:
    def __init__(self, now: float) -> None:
        self._began_at = now
        self._traffic: dict[str, _Traffic] = collections.defaultdict(_Traffic)

    def record_work(self, model: str, work_s: float, requests: int, now: float) -> None:
        """Record what a worker has admitted or refused, in seconds of its own time."""
        traffic = self._traffic[model]
        if work_s > 0:
            traffic.this_second(now).work_s += work_s
        kept = 0.5 if traffic.requests > _REMEMBERED_REQUESTS else 1
        traffic.work_s = kept * traffic.work_s + work_s
        traffic.requests = kept * traffic.requests + requests

    def record_ended(self, model: str, requests: int, now: float) -> None:
        self._traffic[model].this_second(now).ended += requests

    def past_requests(self, model: str, now: float) -> int:
        """Count the requests of the last minute that are neither open nor waiting."""
        traffic = self._traffic[model]
        traffic.forget_old(now)
        return sum(second.ended + second.unserved for second in traffic.seconds)

    def record_unserved(self, model: str, now: float, requests: int = 1) -> None:
        """Record requests that no worker will report. 0 means that a counted client still waits."""
        self._traffic[model].this_second(now).unserved += requests

    def wanted_models(self, now: float) -> set[str]:
        for traffic in self._traffic.values():
            traffic.forget_old(now)
        return {model for model, traffic in self._traffic.items() if traffic.seconds}

    def knows_cost_of(self, model: str) -> bool:
        return bool(self._traffic[model].requests)

    def busy_workers(self, model: str, waiting: int, backlogs_s: list[float], now: float) -> float:
        """Return the demand. `backlogs_s` is each worker's open work, which also keeps it busy."""
        traffic = self._traffic[model]
        traffic.forget_old(now)
        unweighed = waiting + sum(second.unserved for second in traffic.seconds)
        work_s = sum(second.work_s for second in traffic.seconds)
        work_s += unweighed * traffic.work_s / traffic.requests if traffic.requests else 0
        span_s = min(max(now - self._began_at, _SHORTEST_SPAN_S), WINDOW_S)
        return max(work_s / span_s, sum(min(each / WINDOW_S, 1) for each in backlogs_s))
