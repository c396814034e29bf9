"""These metrics are updated for every request, so they take no locks, unlike the library's own."""

import bisect
import collections
import itertools
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0, 600.0)
_TEAM = 1  # the place of the team among a sample's labels


class Counter(Collector):
    def __init__(self, name: str, meaning: str, labels: tuple[str, ...]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self.values: dict[tuple[object, ...], int] = collections.defaultdict(int)

    def collect(self, team: str | None = None) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for labels, value in self.values.items():
            if team in (None, labels[_TEAM]):
                family.add_metric(list(map(str, labels)), value)
        yield family


class Histogram(Collector):
    def __init__(self, name: str, meaning: str, labels: tuple[str, ...]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self._sums_s: dict[tuple[str, ...], float] = collections.defaultdict(float)
        self._counts: dict[tuple[str, ...], list[int]] = collections.defaultdict(
            lambda: [0] * (len(_BUCKETS_S) + 1)
        )

    def observe(self, labels: tuple[str, ...], seconds: float) -> None:
        self._counts[labels][bisect.bisect_left(_BUCKETS_S, seconds)] += 1
        self._sums_s[labels] += seconds

    def collect(self, team: str | None = None) -> Iterator[Metric]:
        family = HistogramMetricFamily(self._name, self._meaning, labels=self._labels)
        bounds = (*map(str, _BUCKETS_S), "+Inf")
        for labels, counts in self._counts.items():
            if team in (None, labels[_TEAM]):
                buckets = list(zip(bounds, itertools.accumulate(counts), strict=True))
                family.add_metric(labels, buckets, self._sums_s[labels])
        yield family
