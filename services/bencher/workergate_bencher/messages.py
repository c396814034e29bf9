"""What the bencher, its job process and `workergate bench` agree on."""

import re

from msgspec import Struct

from workergate.settings import Settings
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


def without_keys(text: str, settings: Settings) -> str:
    """For the engine's own words, which end up in our log and in reports."""
    for key in filter(None, (settings.engine_api_key, settings.engine_metrics_key)):
        text = re.sub(rf"(?<!\w){re.escape(key)}(?!\w)", "<key>", text)
    return text
