"""This module opens the benchmark's RQ queue and adds jobs to it."""

from redis import Redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from rq import Queue
from rq.serializers import JSONSerializer

from workergate.settings import Settings
from workergate_bencher.score.messages import queue_name

_TIMEOUT_S = 3
_KEPT_S = 600
# The benchmark has its own limit, and one video request outlasts RQ's default.
_NO_TIME_LIMIT = -1


def open_queue(settings: Settings) -> Queue:
    redis = Redis.from_url(
        settings.redis_url,
        protocol=2,
        socket_timeout=_TIMEOUT_S,
        socket_connect_timeout=_TIMEOUT_S,
        retry=Retry(NoBackoff(), 0),
    )
    return Queue(queue_name(settings), connection=redis, serializer=JSONSerializer)


def enqueue(
    queue: Queue, job_id: str, *, seconds: float | None = None, metrics: str = "optional"
) -> str:
    """Queue a benchmark unless one is waiting, and return the id of the job that will run."""
    if waiting := queue.get_job_ids(0, 1):
        return str(waiting[0])
    queue.enqueue(
        "workergate_bencher.score.job.benchmark",
        kwargs={"seconds": seconds, "metrics": metrics},
        job_id=job_id,
        job_timeout=_NO_TIME_LIMIT,
        result_ttl=_KEPT_S,
        failure_ttl=_KEPT_S,
    )
    return job_id
