"""What the bencher, its job process and `workergate bench` agree on."""

from msgspec import Struct

from workergate.settings import Settings
from workergate.store import FORMAT_VERSION
from workergate_bencher.report import Report

# How the bencher's error and warning about these two begin.
BENCHMARK_FAILED = "the benchmark failed"
METRICS_UNREADABLE = "admission uses the wait estimate alone"


def queue_name(settings: Settings) -> str:
    """Also the id of its one job, so it holds only what RQ allows there."""
    namespace = settings.redis_namespace.encode().hex()
    return f"workergate-v{FORMAT_VERSION}{namespace and '-'}{namespace}-benchmarks"


def queue_key(settings: Settings) -> str:
    """Where RQ keeps the queue. The resident bencher does not import RQ."""
    return f"rq:queue:{queue_name(settings)}"


class Stage(Struct, frozen=True, tag=True):
    text: str


class Outcome(Struct, frozen=True, tag=True):
    report: Report | None = None
    error: str = ""
