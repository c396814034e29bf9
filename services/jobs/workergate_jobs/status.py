"""The service tells its front twice a second what jobs there are."""

import asyncio
import contextlib
import time
from typing import NoReturn

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.bus.signals import JobCounts, JobSummary
from workergate.jobs.messages import LaneStatus, Report, ServiceStatus
from workergate_jobs.batches.schedule import statuses_of
from workergate_jobs.front import Front
from workergate_jobs.records import BATCH_LANE, Job
from workergate_jobs.store import Store, decode_found, decode_totals

_INTERVAL_S = 0.5
_ALIVE_S = 30
_OTHER_STORAGE = (
    "another router keeps its jobs in another storage, so neither finds the other's; give them the "
    "same JOB_STORAGE, or each its own FLEET_NAME"
)


async def report_status(store: Store, front: Front, storage_id: str) -> NoReturn:
    while True:
        with contextlib.suppress(*REDIS_ERRORS):
            await front.report(Report(status=await _status(store, storage_id)))
        await asyncio.sleep(_INTERVAL_S)


async def _status(store: Store, storage_id: str) -> ServiceStatus:
    reply = await store.script.call("status", _ALIVE_S, store.room_for_starts)
    batches = await store.open_batches()
    pairs, by_lane, listed, deliveries, storages = reply
    totals, lanes = decode_totals(pairs), [_lane(*each) for each in by_lane]
    running = {
        name.removeprefix("running:"): count
        for name, count in totals.items()
        if name.startswith("running:")
    }
    jobs = totals.get("jobs", 0) + totals.get("jobs-spare", 0)
    queued = sum(lane.queued for lane in lanes)
    counts = JobCounts(
        queued=queued,
        running=sum(running.values()),
        ended=jobs - totals.get("scoped", 0) - queued - sum(running.values()),
        stored_bytes=totals.get("bytes", 0) + totals.get("bytes-spare", 0),
        latest=tuple(_summary(decode_found(each).job) for each in listed),
    )
    return ServiceStatus(
        counts=counts if jobs else None,
        lanes=lanes,
        running=running,
        deliveries=deliveries,
        batches=[each for job in batches for each in statuses_of(job, time.time())],
        problem=_OTHER_STORAGE if set(storages) - {storage_id.encode()} else "",
    )


def _lane(name: bytes, queued: int, lacks_room: int | None) -> LaneStatus:
    team, _, rest = name.decode().partition("\n")
    model, _, group = rest.rpartition("\n")
    return LaneStatus(team, model, 0 if group.startswith(BATCH_LANE) else queued, bool(lacks_room))


def _summary(job: Job) -> JobSummary:
    error, age_s = (job.end and job.end.error) or "", round(max(time.time() - job.created_at, 0), 1)
    return JobSummary(id=job.id, route=job.route, state=job.state, age_s=age_s, error=error)
