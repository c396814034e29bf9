"""Housekeeping expires queued jobs, closes those that have ended, and removes those that are gone.

To **close** a job is to tell the front of its end, and to replace its payload with that end.
"""

import asyncio
import logging
import time
from typing import NoReturn

from msgspec.structs import replace

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.jobs.messages import Report
from workergate.runtime.logs import LogLimiter
from workergate.runtime.service import wait_for_event
from workergate_jobs.files import JobFiles, Record
from workergate_jobs.front import Front
from workergate_jobs.script import persistently
from workergate_jobs.store import Found, Store

_log_limiter = LogLimiter(logging.getLogger(__name__))

_AT_ONCE = 100
_LEASE_S = 10
_INTERVAL_S = 0.5
_GATHER_S = 0.02  # this pause lets one report cover several jobs


class Housekeeping:
    def __init__(self, store: Store, files: JobFiles, front: Front) -> None:
        self._store = store
        self._files = files
        self._front = front
        self._turn = asyncio.Lock()
        self._disk_checked_at = 0.0

    async def run(self) -> NoReturn:
        while True:
            await self.catch_up()
            await wait_for_event(self._store.chores_are_due, _INTERVAL_S)
            await asyncio.sleep(_GATHER_S)

    async def catch_up(self) -> None:
        async with self._turn:
            while await persistently(self._do_some):
                pass

    async def _do_some(self) -> bool:
        """Return whether more may be due."""
        store = self._store
        if time.monotonic() - self._disk_checked_at > 1:
            self._disk_checked_at = time.monotonic()
            await store.limit_spare(await self._files.blobs.free_bytes())
        overdue = await store.fail_overdue(_AT_ONCE)
        due, taken = await store.take_chores(_AT_ONCE, _LEASE_S)
        jobs = (found.job for found in taken if not found.job.is_closed)
        if ended := {job.entry.id: job.state for job in jobs if job.entry}:
            await self._front.report(Report(ended=ended))
        await asyncio.gather(*map(self._do, taken))
        return _AT_ONCE in (overdue, due)

    async def _do(self, found: Found) -> None:
        job = found.job
        try:
            if job.is_closed:
                await self._files.delete(job)
                await self._store.remove(job.id)
                return
            await self._files.save_record(Record(replace(job, is_closed=True), found.delivery))
        except REDIS_ERRORS as error:
            _log_limiter.warn("files", f"cannot tidy the files of a job that has ended: {error}")
        if not job.is_closed:
            await self._store.close(job.id)
