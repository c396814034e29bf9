"""What a load test records, as it is stored in JSON, and the figures drawn from it."""

from collections import Counter
from collections.abc import Iterable

from msgspec import Struct

from workergate.runtime.percentiles import percentiles

FORMAT_VERSION = 1
# Start a request later than this, and the rate is no longer the one that was asked for.
LATE_S = 0.1
TOLERATED_LATE_SHARE = 0.01


class Request(Struct, gc=False):
    """A duration is None if the request did not get that far."""

    due_s: float  # since the test began
    late_s: float
    outcome: str = "interrupted"  # the worker's status, or what went wrong instead
    ok: bool = False
    worker: str | None = None
    route_s: float | None = None
    worker_s: float | None = None
    # These two count from `due_s`, so that a slow tester cannot flatter the worker.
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


class Spread(Struct):
    p50: float
    p95: float
    p99: float
    max: float


class WorkerSummary(Struct):
    requests: int
    succeeded: int
    latency_s: Spread | None


class Summary(Struct, kw_only=True):
    """Timings are those of the requests that succeeded."""

    sent: int
    succeeded: int
    duration_s: float
    sent_per_s: float | None
    succeeded_per_s: float
    late: int
    fell_behind: bool
    cpu_s_per_request: float
    outcomes: dict[str, int]
    latency_s: Spread | None
    route_s: Spread | None
    worker_s: Spread | None
    first_token_s: Spread | None
    workers: dict[str, WorkerSummary]


class Utilisation(Struct, kw_only=True):
    saturating_rps: float
    measured: float  # the rate that was sent, over the one that saturates
    reported: float | None  # the workers' load over their scores


class Results(Struct, kw_only=True):
    version: int = FORMAT_VERSION
    started_at: float
    plan: Plan
    summary: Summary
    examples: dict[str, str]  # for each way of failing, its first message
    ready_workers: list[tuple[float, int | None]]  # None: the control plane did not say
    requests: list[Request]
    utilisation: Utilisation | None = None


def spread(durations: Iterable[float | None]) -> Spread | None:
    found = percentiles((each for each in durations if each is not None), 0.5, 0.95, 0.99, 1)
    return Spread(*found) if found else None


def summarise(requests: list[Request], cpu_s: float) -> Summary:
    good = [request for request in requests if request.ok]
    duration_s = max(request.ended_s for request in requests)
    sending_s = max(request.due_s + request.late_s for request in requests)
    late = sum(request.late_s > LATE_S for request in requests)
    per_worker = Counter(request.worker for request in requests if request.worker)
    workers = {}
    for url, count in sorted(per_worker.items()):
        latencies = [request.latency_s for request in good if request.worker == url]
        workers[url] = WorkerSummary(count, len(latencies), spread(latencies))
    return Summary(
        sent=len(requests),
        succeeded=len(good),
        duration_s=duration_s,
        sent_per_s=(len(requests) - 1) / sending_s if len(requests) > 1 else None,
        succeeded_per_s=len(good) / duration_s,
        late=late,
        fell_behind=late > TOLERATED_LATE_SHARE * len(requests),
        cpu_s_per_request=cpu_s / len(requests),
        outcomes=dict(Counter(request.outcome for request in requests).most_common()),
        latency_s=spread(request.latency_s for request in good),
        route_s=spread(request.route_s for request in good),
        worker_s=spread(request.worker_s for request in good),
        first_token_s=spread(request.first_token_s for request in good),
        workers=workers,
    )


def readable(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1000:.{1 if seconds < 0.1 else 0}f} ms"
