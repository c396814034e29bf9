"""This module defines a load test's results, as they are stored in JSON, and summarises them."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from workergate.runtime.percentiles import percentiles

FORMAT_VERSION = 1
# A request that starts later than this counts as late: the test is not keeping its rate.
LATE_S = 0.1
TOLERATED_LATE_SHARE = 0.01


class Request(Struct, gc=False):
    """This is the record of one request. A duration is None if the request did not get that far.

    `route_s` is the time to get a ticket, including any wait for a worker. `worker_s` is the time
    from having the ticket to the end of the reply.
    """

    due_s: float  # This counts from the start of the test.
    late_s: float
    outcome: str = "interrupted"  # This is the worker's HTTP status, or what went wrong instead.
    ok: bool = False
    worker: str | None = None
    route_s: float | None = None
    worker_s: float | None = None
    # These two count from `due_s`, so that a slow load generator cannot hide latency.
    first_token_s: float | None = None
    latency_s: float = 0

    @property
    def ended_s(self) -> float:
        return self.due_s + self.latency_s


class Plan(Struct, kw_only=True):
    instance: str
    endpoint: str
    route: str
    requests: int
    rps: float


class Percentiles(Struct):
    p50: float
    p95: float
    p99: float
    max: float


class WorkerSummary(Struct):
    requests: int
    succeeded: int
    latency_s: Percentiles | None


class Summary(Struct, kw_only=True):
    """This sums up a load test. Its timings cover only the requests that succeeded."""

    sent: int
    succeeded: int
    duration_s: float
    sent_per_s: float | None
    succeeded_per_s: float
    late: int
    fell_behind: bool
    cpu_s_per_request: float
    outcomes: dict[str, int]
    latency_s: Percentiles | None
    route_s: Percentiles | None
    worker_s: Percentiles | None
    first_token_s: Percentiles | None
    workers: dict[str, WorkerSummary]


class Utilisation(Struct, kw_only=True):
    saturating_rps: float
    measured: float  # This is the rate that was sent, divided by the saturating rate.
    reported: float | None  # This is the workers' load divided by their scores.


class Results(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    started_at: float
    plan: Plan
    summary: Summary
    examples: dict[str, str]  # This has the first message of each kind of failure.
    # Each entry is a time and a count. The count is None if the control plane did not answer.
    ready_workers: list[tuple[float, int | None]]
    requests: list[Request]
    utilisation: Utilisation | None = None


def percentiles_of(durations: Iterable[float | None]) -> Percentiles | None:
    found = percentiles((each for each in durations if each is not None), 0.5, 0.95, 0.99, 1)
    return Percentiles(*found) if found else None


def summarise(requests: list[Request], cpu_s: float) -> Summary:
    successful = [request for request in requests if request.ok]
    duration_s = max(request.ended_s for request in requests)
    sending_s = max(request.due_s + request.late_s for request in requests)
    late = sum(request.late_s > LATE_S for request in requests)
    per_worker = Counter(request.worker for request in requests if request.worker)
    workers = {}
    for url, count in sorted(per_worker.items()):
        latencies = [request.latency_s for request in successful if request.worker == url]
        workers[url] = WorkerSummary(count, len(latencies), percentiles_of(latencies))
    return Summary(
        sent=len(requests),
        succeeded=len(successful),
        duration_s=duration_s,
        sent_per_s=(len(requests) - 1) / sending_s if len(requests) > 1 else None,
        succeeded_per_s=len(successful) / duration_s,
        late=late,
        fell_behind=late > TOLERATED_LATE_SHARE * len(requests),
        cpu_s_per_request=cpu_s / len(requests),
        outcomes=dict(Counter(request.outcome for request in requests).most_common()),
        latency_s=percentiles_of(request.latency_s for request in successful),
        route_s=percentiles_of(request.route_s for request in successful),
        worker_s=percentiles_of(request.worker_s for request in successful),
        first_token_s=percentiles_of(request.first_token_s for request in successful),
        workers=workers,
    )


def format_duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"
