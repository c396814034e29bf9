"""The job store tracks the worker's jobs, the disk space that they take, and their expiry.

If a result's delivery has failed for good and nobody has fetched it, it is the only copy. It then
stays past its expiry, until its space is needed.
"""

import asyncio
import heapq
import logging
import shutil
import time
from collections.abc import Iterator

from msgspec import Struct

from workergate.http.errors import Cause, HttpError, retry_after
from workergate.jobs.folder import JobFolder
from workergate.jobs.records import Delivery, Job, JobResult
from workergate.runtime.files import Pieces
from workergate.runtime.logs import LogLimiter
from workergate.settings import MB, Settings

log = logging.getLogger(__name__)

_SHARE_FOR_NEW_JOBS = 0.75  # the rest is for the results of accepted jobs
_RECHECK_S = 10


class JobEntry(Struct, eq=False):
    """This is a stored job, with the state that is kept only in memory."""

    job: Job
    size: int  # bytes on disk: the request until the job ends, and the result
    arrived_at: float  # on the monotonic clock
    refusals: int = 0  # how often the engine has refused the job
    was_fetched: bool = False
    storing: "asyncio.Task[HttpError | None] | None" = None  # set while the job is written
    finishing: "asyncio.Task[None] | None" = None  # set while the job's end is written

    @property
    def is_over(self) -> bool:
        return bool(self.finishing or self.job.end)


class JobStore:
    def __init__(self, settings: Settings) -> None:
        self.folder = JobFolder(settings.state_dir)
        self.by_id: dict[str, JobEntry] = {}
        self.by_idempotency_key: dict[str, JobEntry] = {}
        self.stored_bytes = 0
        self.keep_s = settings.job_keep_seconds
        self._max_jobs = settings.max_jobs
        self._max_bytes = settings.job_storage_mb * MB
        self._expiries: list[tuple[float, str]] = []
        self._undelivered: dict[str, JobEntry] = {}  # past their expiry, oldest first
        self._evicted: list[str] = []  # forgotten, but still on disk
        self._expiring = asyncio.Lock()  # a job must not expire while it gets new addresses
        self._log_limiter = LogLimiter(log)

    @property
    def ended(self) -> int:
        return len(self._expiries) + len(self._undelivered)

    def expires_at(self, job: Job) -> float | None:
        if job.end is None or job.id in self._undelivered:
            return None
        return job.end.at + self.keep_s

    def load(self) -> Iterator[JobEntry]:
        """Yield the jobs that earlier proxies left, oldest first. This blocks on the disk."""
        now, monotonic_now = time.time(), time.monotonic()
        for job, size in sorted(self.folder.load(), key=lambda f: f.job.entry.id):
            job_entry = JobEntry(job, size, monotonic_now - max(now - job.entry.entered_at, 0))
            self._put(job_entry)
            if job.end:
                heapq.heappush(self._expiries, (job.end.at + self.keep_s, job.id))
            yield job_entry

    def refusal(self, size: int) -> HttpError | None:
        """Return the error with which to refuse a new job of `size` bytes, or None if it fits."""
        allowed_bytes = _SHARE_FOR_NEW_JOBS * self._max_bytes
        if size > allowed_bytes:
            return HttpError(Cause.TOO_LARGE, "the job is too large for JOB_STORAGE_MB")
        if len(self.by_id) - len(self._undelivered) >= self._max_jobs:
            message = f"this worker holds its limit of {self._max_jobs} jobs (MAX_JOBS)"
        elif not self._can_hold(size, allowed_bytes):
            message = "this worker's room for jobs is full (JOB_STORAGE_MB)"
        else:
            return None
        next_expiry_s = self._expiries[0][0] - time.time() if self._expiries else self.keep_s
        return HttpError(Cause.TOO_MANY_JOBS, message, retry_after(next_expiry_s))

    def accept(self, job_entry: JobEntry) -> None:
        """Take a job that `refusal` has let through."""
        self._put(job_entry)
        self._evict_down_to(_SHARE_FOR_NEW_JOBS * self._max_bytes, self._max_jobs)

    def record_fetch(self, job_entry: JobEntry) -> None:
        job_entry.was_fetched = True
        self._let_expire(job_entry.job.id)

    def _let_expire(self, job_id: str) -> None:
        if self._undelivered.pop(job_id, None):
            heapq.heappush(self._expiries, (time.time() + self.keep_s, job_id))

    def _put(self, job_entry: JobEntry) -> None:
        self.by_id[job_entry.job.id] = job_entry
        self.stored_bytes += job_entry.size
        if job_entry.job.key:
            self.by_idempotency_key[job_entry.job.key] = job_entry

    async def store(
        self, job_entry: JobEntry, request: Pieces, delivery: Delivery | None
    ) -> HttpError | None:
        try:
            await asyncio.to_thread(self.folder.add, job_entry.job, request, delivery)
        except OSError as error:
            self._forget(job_entry)
            return _cannot_store(error)
        return None

    async def update_delivery(self, job_entry: JobEntry, requested: Delivery) -> HttpError | None:
        """Store a resubmission's delivery URLs. A job that has ended is delivered there at once."""
        job, folder = job_entry.job, self.folder
        async with self._expiring:
            if job.id not in self.by_id:
                return HttpError(Cause.CANNOT_STORE, "the job has just expired; submit it again")
            self._let_expire(job.id)
            try:
                earlier = await asyncio.to_thread(folder.delivery_of, job.id)
                if delivery := requested.after_resubmission(earlier):
                    await asyncio.to_thread(folder.save_delivery, job.id, delivery)
                    job.has_webhook = delivery.webhook is not None
                if job_entry.finishing:
                    await asyncio.wait([job_entry.finishing])
                if job.end:
                    await asyncio.to_thread(folder.hand_over, job.id)
            except OSError as error:
                return _cannot_store(error)
        return None

    def grow(self, job_entry: JobEntry, size: int) -> bool:
        """Count `size` more bytes of a job's result. Return False if they do not fit."""
        fits = size <= 0 or self._can_hold(size, self._max_bytes)
        if fits:
            self._resize(job_entry, job_entry.size + size)
            self._evict_down_to(self._max_bytes, self._max_jobs)
        return fits

    async def end(self, job_entry: JobEntry, end: JobResult) -> None:
        """Persist the job's final state, and only then let clients see it."""
        try:
            end = await asyncio.to_thread(self.folder.end, job_entry.job, end)
        except OSError as error:
            self._log_limiter.warn("end", f"cannot store the end of a job: {error}")
        job_entry.job.end, job_entry.finishing = end, None
        self._resize(job_entry, end.reply.size if end.reply else 0)
        heapq.heappush(self._expiries, (end.at + self.keep_s, job_entry.job.id))

    async def expire(self) -> None:
        while self._expiries and self._expiries[0][0] <= time.time():
            async with self._expiring:
                job_entry = self.by_id[heapq.heappop(self._expiries)[1]]
                try:
                    await self._expire_one(job_entry)
                except OSError as error:
                    self._log_limiter.warn("remove", f"cannot remove an expired job: {error}")
                    self._forget(job_entry)
        try:
            await self._limit_disk_use()
            while self._evicted:
                await asyncio.to_thread(self.folder.remove, self._evicted.pop())
        except OSError as error:
            self._log_limiter.warn("remove", f"cannot remove an undelivered job: {error}")

    async def _expire_one(self, job_entry: JobEntry) -> None:
        job, folder = job_entry.job, self.folder
        if await asyncio.to_thread(folder.is_pending, job.id):
            heapq.heappush(self._expiries, (time.time() + min(self.keep_s, _RECHECK_S), job.id))
            return
        if job.state == "succeeded" and not job_entry.was_fetched:
            delivery = await asyncio.to_thread(folder.delivery_of, job.id)
            if delivery and delivery.has_failed:
                self._undelivered[job.id] = job_entry
                return
        await asyncio.to_thread(folder.remove, job.id)
        self._forget(job_entry)

    async def _limit_disk_use(self) -> None:
        """Keep undelivered results to half of the space that would be free without them.

        The disk may be smaller than JOB_STORAGE_MB.
        """
        if self._undelivered:
            free = (await asyncio.to_thread(shutil.disk_usage, self.folder.path)).free
            excess = (self._undelivered_bytes() - free) / 2
            self._evict_down_to(self.stored_bytes - excess, self._max_jobs)

    def _can_hold(self, size: int, max_bytes: float) -> bool:
        """Return whether that much fits, if need be after deleting undelivered results."""
        excess = self.stored_bytes + size - max_bytes
        return excess <= 0 or excess <= self._undelivered_bytes()

    def _undelivered_bytes(self) -> int:
        return sum(job_entry.size for job_entry in self._undelivered.values())

    def _evict_down_to(self, max_bytes: float, max_jobs: int) -> None:
        """Evict undelivered results, oldest first, until the store is within these limits."""
        while self._undelivered and (self.stored_bytes > max_bytes or len(self.by_id) > max_jobs):
            job_id = next(iter(self._undelivered))
            self._forget(self._undelivered.pop(job_id))
            self._evicted.append(job_id)
            self._log_limiter.warn("evict", f"deleting the undelivered job {job_id} to make room")

    def _forget(self, job_entry: JobEntry) -> None:
        del self.by_id[job_entry.job.id]
        if self.by_idempotency_key.get(job_entry.job.key) is job_entry:
            del self.by_idempotency_key[job_entry.job.key]
        self._resize(job_entry, 0)

    def _resize(self, job_entry: JobEntry, size: int) -> None:
        self.stored_bytes += size - job_entry.size
        job_entry.size = size


def _cannot_store(error: OSError) -> HttpError:
    return HttpError(Cause.CANNOT_STORE, f"the job cannot be stored: {error.strerror}")
