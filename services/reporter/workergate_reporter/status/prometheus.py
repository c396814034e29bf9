"""This module renders the status and the histograms in Prometheus's text format."""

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
        yield _counter(
            "requests",
            "Requests that have ended, by outcome: served, caller_error (the engine's 4xx), "
            "error, cancelled or rejected.",
            "outcome",
            status.outcomes,
        )
        yield _counter(
            "refusals",
            "Requests that the proxy refused itself, by cause.",
            "cause",
            status.refusals,
        )
        if status.tokens:
            yield _counter(
                "tokens", "Tokens of requests that have ended.", "kind", asdict(status.tokens)
            )
        if estimated := status.estimated_tokens:
            yield _counter(
                "estimated_tokens",
                "The part of workergate_tokens_total that is estimated, "
                "because the engine gave no count.",
                "kind",
                asdict(estimated),
            )
        alive = GaugeMetricFamily(
            "workergate_service_up",
            "1 if the service has sent a heartbeat in the last 3.5 seconds.",
            labels=["service"],
        )
        for name, heartbeat in status.services.items():
            alive.add_metric([name], heartbeat.alive)
        yield alive
        jobs = GaugeMetricFamily(
            "workergate_jobs", "Jobs that the worker holds, by state.", labels=["state"]
        )
        for state in ("queued", "running", "ended") if status.services["proxy"].alive else ():
            jobs.add_metric([state], getattr(status.jobs, state, 0))
        yield jobs
        for name, help_text, value in _gauges(status):
            if value is not None:  # A missing reading must not show as zero.
                yield GaugeMetricFamily(f"workergate_{name}", help_text, value)


def _gauges(status: Status) -> list[tuple[str, str, float | None]]:
    engine = status.engine or EngineMetrics()
    reported_at = status.last_report.at if status.last_report else None
    return [
        ("ready", "1 while requests are admitted.", status.ready),
        ("score", "The workload a second that the worker reports it can serve.", status.score),
        (
            "measured_score",
            "The benchmark's score, before traffic corrects it.",
            status.measured_score,
        ),
        (
            "utilisation_ratio",
            "The last minute's reported load divided by the score.",
            status.utilisation,
        ),
        (
            "mean_workload",
            "The mean workload of the last 200 requests that were served.",
            status.mean_workload,
        ),
        ("load", "Workload in flight.", status.load),
        ("working_requests", "Open requests and jobs, including queued ones.", status.working),
        (
            "waiting_requests",
            "Requests in the proxy's queue. Of the queued jobs, only the next one counts.",
            status.waiting,
        ),
        (
            "longest_wait_seconds",
            "How long the oldest queued request has waited.",
            status.longest_wait_s,
        ),
        ("sessions", "Open sessions.", status.sessions),
        ("job_bytes", "Disk space that jobs take.", status.jobs.stored_bytes if status.jobs else 0),
        ("owed_deliveries", "Uploads and webhooks still to be made.", status.deliveries),
        (
            "backlog_requests",
            "Requests that have ended, but that the control plane has not acknowledged.",
            status.backlog,
        ),
        ("set_aside_items", "Stored items that could not be used.", status.set_aside),
        ("last_report_timestamp_seconds", "When a status was last acknowledged.", reported_at),
        ("engine_waiting_requests", "Requests in the engine's own queue.", engine.waiting),
        ("engine_running_requests", "Requests running in the engine.", engine.running),
        ("engine_kv_usage_ratio", "Share of the KV cache in use.", engine.kv_usage),
    ]


def _counter(name: str, help_text: str, label: str, counts: dict[str, int]) -> Metric:
    family = CounterMetricFamily(f"workergate_{name}", help_text, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
