"""The status and the histograms in Prometheus's text format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from workergate.signals import Pressure
from workergate.status import Status
from workergate_reporter.stats import BUCKETS_S, Histogram, Stats


def render_metrics(status: Status, stats: Stats) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(status, stats))
    return generate_latest(registry)


class _Snapshot(Collector):
    def __init__(self, status: Status, stats: Stats) -> None:
        self._status = status
        self._stats = stats

    def collect(self) -> Iterator[Metric]:
        status, stats = self._status, self._stats
        yield _counter("requests", "Settled requests.", "outcome", status.outcomes)
        yield _counter("refusals", "Answers that the proxy gave itself.", "cause", status.refusals)
        yield _histogram("queue", "Time in the proxy's queue.", stats.queue)
        yield _histogram("first_byte", "Time to the reply's first byte.", stats.first_byte)
        yield _histogram("duration", "Time to the reply's end.", stats.duration)
        alive = GaugeMetricFamily("workergate_service_up", "Heard lately.", labels=["service"])
        for name, heartbeat in status.services.items():
            alive.add_metric([name], heartbeat.alive)
        yield alive
        for name, meaning, value in _gauges(status):
            if value is not None:  # a missing reading is not a zero
                yield GaugeMetricFamily(f"workergate_{name}", meaning, value)


def _gauges(status: Status) -> list[tuple[str, str, float | None]]:
    engine = status.engine or Pressure()
    reported_at = status.last_report.at if status.last_report else None
    return [
        ("ready", "1 while requests are admitted.", status.ready),
        ("score", "Measured workload a second.", status.score),
        ("load", "Workload in flight.", status.load),
        ("working_requests", "Admitted and not ended.", status.working),
        ("waiting_requests", "In the proxy's queue.", status.waiting),
        ("longest_wait_seconds", "Age of the first in the queue.", status.longest_wait_s),
        ("sessions", "Open sessions.", status.sessions),
        ("backlog_requests", "Ended and not acknowledged.", status.backlog),
        ("set_aside_items", "Stored items that could not be used.", status.set_aside),
        ("last_report_timestamp_seconds", "The last acknowledged status.", reported_at),
        ("engine_waiting_requests", "In the engine's own queue.", engine.waiting),
        ("engine_running_requests", "Running in the engine.", engine.running),
        ("engine_kv_usage_ratio", "Share of the KV cache in use.", engine.kv_usage),
    ]


def _counter(name: str, meaning: str, label: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"workergate_{name}", meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family


def _histogram(name: str, meaning: str, histogram: Histogram) -> Metric:
    bounds = map(floatToGoString, BUCKETS_S)
    buckets = list(zip(bounds, histogram.at_most, strict=True))
    return HistogramMetricFamily(f"workergate_{name}_seconds", meaning, buckets, histogram.total_s)
