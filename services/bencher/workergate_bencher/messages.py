"""What the bencher, its job process and `workergate bench` agree on."""

from msgspec import Struct

from workergate.store import FORMAT_VERSION
from workergate_bencher.report import Report

QUEUE_NAME = f"workergate-v{FORMAT_VERSION}-benchmarks"
QUEUE_KEY = f"rq:queue:{QUEUE_NAME}"  # where RQ keeps it; the resident bencher does not import RQ

# How the bencher's error and warning about these two begin.
BENCHMARK_FAILED = "the benchmark failed"
METRICS_UNREADABLE = "admission uses the wait estimate alone"


class Stage(Struct, frozen=True, tag=True):
    text: str


class Outcome(Struct, frozen=True, tag=True):
    report: Report | None = None
    error: str = ""
