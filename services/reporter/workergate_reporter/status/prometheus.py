"""The status and the histograms in Prometheus's text format."""

from collections.abc import Iterator

from msgspec.structs import asdict
from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector

from workergate.bus.signals import EngineMetrics
from workergate.bus.status import Status
from workergate_reporter.status.stats import Stats

disable_created_metrics()  # type: ignore[no-untyped-call]


def render_metrics(status: Status, stats: Stats) -> bytes:
    registry = CollectorRegistry()
    registry.register(_Snapshot(status))
    return generate_latest(registry) + generate_latest(stats.histograms)


class _Snapshot(Collector):
    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status
        yield _counter("requests", "Settled requests.", "outcome", status.outcomes)
        yield _counter("refusals", "Answers that the proxy gave itself.", "cause", status.refusals)
        if status.tokens:
            yield _counter("tokens", "Tokens of settled requests.", "kind", asdict(status.tokens))
        if estimated := status.estimated_tokens:
            yield _counter("estimated_tokens", "Those without a count.", "kind", asdict(estimated))
        alive = GaugeMetricFamily("workergate_service_up", "Heard lately.", labels=["service"])
        for name, heartbeat in status.services.items():
            alive.add_metric([name], heartbeat.alive)
        yield alive
        jobs = GaugeMetricFamily("workergate_jobs", "Jobs that are held.", labels=["state"])
        for state in ("queued", "running", "ended") if status.services["proxy"].alive else ():
            jobs.add_metric([state], getattr(status.jobs, state, 0))
        yield jobs
        for name, meaning, value in _gauges(status):
            if value is not None:  # a missing reading is not a zero
                yield GaugeMetricFamily(f"workergate_{name}", meaning, value)


def _gauges(status: Status) -> list[tuple[str, str, float | None]]:
    engine = status.engine or EngineMetrics()
    reported_at = status.last_report.at if status.last_report else None
    return [
        ("ready", "1 while requests are admitted.", status.ready),
        ("score", "Workload a second, as it is reported.", status.score),
        ("measured_score", "The benchmark's, before any correction.", status.measured_score),
        ("utilisation_ratio", "Reported load over score, in the last minute.", status.utilisation),
        ("mean_workload", "Of the latest requests that were served.", status.mean_workload),
        ("load", "Workload in flight.", status.load),
        ("working_requests", "Admitted and not ended.", status.working),
        ("waiting_requests", "In the proxy's queue.", status.waiting),
        ("longest_wait_seconds", "Age of the first in the queue.", status.longest_wait_s),
        ("sessions", "Open sessions.", status.sessions),
        ("job_bytes", "What jobs take on disk.", status.jobs.stored_bytes if status.jobs else 0),
        ("owed_deliveries", "Uploads and webhooks still to be made.", status.deliveries),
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
