"""Recovery adds the jobs that have a record in the storage, but that Redis does not know.

It looks for them at the start and after each outage, in which Redis may have lost its last changes.
"""

import asyncio
import logging
import math
import time
from typing import NoReturn

from workergate.http.errors import Cause, HttpError
from workergate.runtime.service import wait_for_event
from workergate_jobs.files import JobFiles
from workergate_jobs.script import persistently
from workergate_jobs.store import Store

log = logging.getLogger(__name__)

_CHECK_S = 2
_PATIENCE_S, _POLL_S = 30, 0.02


class Recovery:
    def __init__(self, store: Store, files: JobFiles) -> None:
        self._store = store
        self._files = files
        self._is_due = asyncio.Event()
        self._complete_at = -math.inf  # when the last whole search began

    async def run(self) -> NoReturn:
        while True:
            await persistently(self.catch_up)
            await wait_for_event(self._is_due, _CHECK_S)

    async def catch_up(self) -> None:
        if await self._is_complete():
            return
        began_at, count = time.monotonic(), 0
        async for page in self._files.record_ids():
            count += sum(await asyncio.gather(*map(self._restore, await self._store.unknown(page))))
        await self._store.script.call("mark_restored")
        self._complete_at = began_at
        if count:
            log.warning("%d jobs were missing in Redis, and are restored from their records", count)

    async def until_complete(self) -> None:
        """Wait until an id or a key that Redis does not know is truly unknown, or raise a 503."""
        script, began_at = self._store.script, time.monotonic()
        while not await self._is_complete():
            # The first call may be the one that notices a restart. A later failure is an outage.
            if script.failed_at > began_at + 1 or time.monotonic() > began_at + _PATIENCE_S:
                raise HttpError(Cause.CANNOT_STORE, "jobs are being restored from their storage")
            self._is_due.set()
            await asyncio.sleep(_POLL_S)

    async def _is_complete(self) -> bool:
        script = self._store.script
        return bool(await script.call("is_restored")) and self._complete_at > script.failed_at

    async def _restore(self, job_id: str) -> bool:
        try:
            record, _, _ = await self._files.read_record(job_id)
        except FileNotFoundError:  # it has just been removed
            return False
        except ConnectionError:
            raise
        except (ValueError, OSError):
            record = None
        if record is None or record.job.id != job_id:
            log.warning("leaving out the stored job %s, which cannot be read", job_id)
            return False
        if (await self._store.add(record.job, record.delivery)).job.id == job_id:
            return True
        await self._files.delete(record.job)  # a later submission has taken its key
        return False
