"""The bencher, its job process and `workergate bench` share these names and messages."""

import secrets

from msgspec import Struct

from workergate.bus.redis_bus import FORMAT_VERSION
from workergate.settings import Settings
from workergate_bencher.measure.report import Report


def queue_name(settings: Settings) -> str:
    """Return the queue's name. It prefixes job ids, so it has only characters valid in those."""
    namespace = settings.redis_namespace.encode().hex()
    return f"workergate-v{FORMAT_VERSION}{namespace and '-'}{namespace}-benchmarks"


def new_job_id(settings: Settings) -> str:
    return f"{queue_name(settings)}-{secrets.token_hex(8)}"


def queue_key(settings: Settings) -> str:
    """Return the Redis key of RQ's queue, so that the resident bencher need not import RQ."""
    return f"rq:queue:{queue_name(settings)}"


class Stage(Struct, frozen=True, tag=True):
    text: str


class Outcome(Struct, frozen=True, tag=True):
    report: Report | None = None
    error: str = ""
