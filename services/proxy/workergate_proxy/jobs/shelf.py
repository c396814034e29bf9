"""The jobs that the worker holds, the room that they take on disk, and their expiry."""

import asyncio
import heapq
import logging
import time
from collections.abc import Iterator

from msgspec import Struct

from workergate.http.refusals import Cause, Refusal, busy
from workergate.jobs.folder import JobFolder
from workergate.jobs.records import Delivery, End, Job
from workergate.runtime.files import Pieces
from workergate.runtime.logs import Throttle
from workergate.settings import MB, Settings

log = logging.getLogger(__name__)

_SHARE_FOR_NEW_JOBS = 0.75  # the rest is for the results of those already taken
_LOOK_AGAIN_S = 10


class Held(Struct, eq=False):
    job: Job
    size: int  # on disk: its request until it ends, and its result
    arrived_at: float  # monotonic
    refusals: int = 0  # by the engine
    storing: "asyncio.Task[Refusal | None] | None" = None  # only until it is on disk
    ending: "asyncio.Task[None] | None" = None  # from its end until that is on disk

    @property
    def is_over(self) -> bool:
        return bool(self.ending or self.job.end)


class Shelf:
    def __init__(self, settings: Settings) -> None:
        self.folder = JobFolder(settings.state_dir)
        self.by_id: dict[str, Held] = {}
        self.by_key: dict[str, Held] = {}
        self.stored_bytes = 0
        self.keep_s = settings.job_keep_seconds
        self._most_jobs = settings.max_jobs
        self._most_bytes = settings.job_storage_mb * MB
        self._expiries: list[tuple[float, str]] = []
        self._throttle = Throttle(log)

    @property
    def ended(self) -> int:
        return len(self._expiries)

    def load(self) -> Iterator[Held]:
        """What earlier proxies have left, oldest first. It blocks."""
        now, steady_now = time.time(), time.monotonic()
        for job, size in sorted(self.folder.load(), key=lambda f: f.job.entry.id):
            held = Held(job, size, steady_now - max(now - job.entry.entered_at, 0))
            self.put(held)
            if job.end:
                heapq.heappush(self._expiries, (job.end.at + self.keep_s, job.id))
            yield held

    def refusal(self, size: int) -> Refusal | None:
        """For a new job of that many bytes."""
        allowed_bytes = _SHARE_FOR_NEW_JOBS * self._most_bytes
        if size > allowed_bytes:
            return Refusal(Cause.TOO_LARGE, "the job is too large for JOB_STORAGE_MB")
        if len(self.by_id) >= self._most_jobs:
            message = f"this worker holds its limit of {self._most_jobs} jobs (MAX_JOBS)"
        elif self.stored_bytes + size > allowed_bytes:
            message = "this worker's room for jobs is full (JOB_STORAGE_MB)"
        else:
            return None
        until_room_s = self._expiries[0][0] - time.time() if self._expiries else self.keep_s
        return busy(Cause.TOO_MANY_JOBS, message, until_room_s)

    def put(self, held: Held) -> None:
        self.by_id[held.job.id] = held
        self.stored_bytes += held.size
        if held.job.key:
            self.by_key[held.job.key] = held

    async def store(self, held: Held, request: Pieces, delivery: Delivery | None) -> Refusal | None:
        try:
            await asyncio.to_thread(self.folder.add, held.job, request, delivery)
        except OSError as error:
            self._forget(held)
            return Refusal(Cause.CANNOT_STORE, f"the job cannot be stored: {error.strerror}")
        return None

    def grow(self, held: Held, size: int) -> bool:
        """False if there is no room for that much more of its result."""
        fits = size <= max(self._most_bytes - self.stored_bytes, 0)
        if fits:
            self._resize(held, held.size + size)
        return fits

    async def end(self, held: Held, end: End) -> None:
        """Nobody is told of an end before a crash could no longer take it back."""
        try:
            end = await asyncio.to_thread(self.folder.end, held.job, end)
        except OSError as error:
            self._throttle.warn("end", f"cannot store the end of a job: {error}")
        held.job.end, held.ending = end, None
        self._resize(held, end.reply.size if end.reply else 0)
        heapq.heappush(self._expiries, (end.at + self.keep_s, held.job.id))

    async def expire(self) -> None:
        while self._expiries and self._expiries[0][0] <= time.time():
            held = self.by_id[heapq.heappop(self._expiries)[1]]
            if await asyncio.to_thread(self._remove_unless_owed, held.job.id):
                self._forget(held)
            else:
                again_at = time.time() + min(self.keep_s, _LOOK_AGAIN_S)
                heapq.heappush(self._expiries, (again_at, held.job.id))

    def _remove_unless_owed(self, job_id: str) -> bool:
        try:
            if self.folder.is_owed(job_id):
                return False
            self.folder.remove(job_id)
        except OSError as error:
            self._throttle.warn("remove", f"cannot remove an expired job: {error}")
        return True

    def _forget(self, held: Held) -> None:
        del self.by_id[held.job.id]
        if self.by_key.get(held.job.key) is held:
            del self.by_key[held.job.key]
        self._resize(held, 0)

    def _resize(self, held: Held, size: int) -> None:
        self.stored_bytes += size - held.size
        held.size = size
