"""What the bencher, its job process and `workergate bench` agree on."""

import secrets

from msgspec import Struct

from workergate.bus.redis_bus import FORMAT_VERSION
from workergate.settings import Settings
from workergate_bencher.measure.report import Report


def queue_name(settings: Settings) -> str:
    """It begins the ids of its jobs too, so it holds only what RQ allows there."""
    namespace = settings.redis_namespace.encode().hex()
    return f"workergate-v{FORMAT_VERSION}{namespace and '-'}{namespace}-benchmarks"


def new_job_id(settings: Settings) -> str:
    return f"{queue_name(settings)}-{secrets.token_hex(8)}"


def queue_key(settings: Settings) -> str:
    """Where RQ keeps the queue. The resident bencher does not import RQ."""
    return f"rq:queue:{queue_name(settings)}"


class Stage(Struct, frozen=True, tag=True):
    text: str


class Outcome(Struct, frozen=True, tag=True):
    report: Report | None = None
    error: str = ""
