"""The benchmark's RQ queue. There is one job id, so asking twice queues one benchmark."""

from redis import Redis
from redis.backoff import NoBackoff
from redis.retry import Retry
from rq import Queue
from rq.job import Job, JobStatus
from rq.serializers import JSONSerializer

from workergate.settings import Settings
from workergate_bencher.messages import queue_name

_TIMEOUT_S = 3
_KEPT_S = 600
_NO_TIME_LIMIT = -1  # the benchmark keeps its own, and one video job outlasts RQ's default


def open_queue(settings: Settings) -> Queue:
    redis = Redis.from_url(
        settings.redis_url,
        protocol=2,
        socket_timeout=_TIMEOUT_S,
        socket_connect_timeout=_TIMEOUT_S,
        retry=Retry(NoBackoff(), 0),
    )
    return Queue(queue_name(settings), connection=redis, serializer=JSONSerializer)


def enqueue(queue: Queue, *, seconds: float | None = None, metrics: str = "optional") -> Job:
    """Only for when no benchmark is running: a job marked as started is taken for a killed one."""
    if job := queue.fetch_job(queue.name):
        if job.get_status() is JobStatus.QUEUED and job.id in queue.job_ids:
            return job
        job.delete()
    return queue.enqueue(
        "workergate_bencher.job.benchmark",
        kwargs={"seconds": seconds, "metrics": metrics},
        job_id=queue.name,
        job_timeout=_NO_TIME_LIMIT,
        result_ttl=_KEPT_S,
        failure_ttl=_KEPT_S,
    )
