"""Usage is what each team has used of each model. It is served at /metrics.

No label is a client's text: models and routes come from the workers, and key names from the file.
"""

import collections
import functools
from collections.abc import Callable, Iterator

from prometheus_client import (
    CollectorRegistry,
    Gauge,
    Histogram,
    disable_created_metrics,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

from workergate.payloads.tally import Counts

_BUCKETS_S = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_PREFIX = "workergate_gateway_"


class _Counter(Collector):
    """This counter is a plain dict by labels. The library's own takes a lock for each increment."""

    def __init__(self, name: str, meaning: str, labels: tuple[str, ...]) -> None:
        self._name, self._meaning, self._labels = name, meaning, labels
        self.values: dict[tuple[object, ...], int] = collections.defaultdict(int)

    def collect(self) -> Iterator[Metric]:
        family = CounterMetricFamily(self._name, self._meaning, labels=self._labels)
        for labels, value in self.values.items():
            family.add_metric(list(map(str, labels)), value)
        yield family


class Usage:
    def __init__(
        self, gauges: dict[str, tuple[str, Callable[[], float]]], scaling: Collector
    ) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._registry = registry = CollectorRegistry()
        registry.register(scaling)
        for name, (meaning, read) in gauges.items():
            Gauge(_PREFIX + name, meaning, registry=registry).set_function(read)

        def counter(name: str, meaning: str, *labels: str) -> dict[tuple[object, ...], int]:
            metric = _Counter(_PREFIX + name, meaning, ("model", "key", *labels))
            registry.register(metric)
            return metric.values

        def histogram(name: str, meaning: str) -> Callable[..., Histogram]:
            by = "model", "key"
            metric = Histogram(_PREFIX + name, meaning, by, registry=registry, buckets=_BUCKETS_S)
            return functools.cache(metric.labels)

        self._requests = counter("requests", "Requests that have ended", "route", "status")
        self._tokens = counter("tokens", "Tokens read and written", "kind", "source")
        self._first_byte = histogram("first_byte_seconds", "Until a successful reply's first byte")
        self._duration = histogram("request_seconds", "Until a successful reply's last byte")

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def record_request(self, model: str, key: str, route: str, status: int) -> None:
        self._requests[model, key, route, status] += 1

    def record_times(self, model: str, key: str, first_byte_s: float, whole_s: float) -> None:
        self._first_byte(model, key).observe(first_byte_s)
        self._duration(model, key).observe(whole_s)

    def record_tokens(self, model: str, key: str, counts: Counts) -> None:
        for kind, count, is_estimate in (
            ("prompt", counts.prompt, counts.prompt_is_estimate),
            ("cached", counts.cached, False),
            ("answer", counts.answer, counts.answer_is_estimate),
        ):
            if count:
                source = "estimate" if is_estimate else "engine"
                self._tokens[model, key, kind, source] += round(count)
