"""Recovery adds the jobs that have a record in the storage, but that Redis does not know."""

import asyncio
import logging
from typing import NoReturn

from workergate_jobs.files import JobFiles
from workergate_jobs.script import persistently
from workergate_jobs.store import Store

log = logging.getLogger(__name__)

_CHECK_S = 2


async def restore(store: Store, files: JobFiles) -> None:
    count = 0
    async for page in files.record_ids():
        for job_id in await store.unknown(page):
            try:
                record, _, _ = await files.read_record(job_id)
            except FileNotFoundError:  # it has just been removed
                continue
            except ValueError:
                log.warning("leaving out the stored job %s, which cannot be read", job_id)
                continue
            if (await store.add(record.job, record.delivery)).job.id == job_id:
                count += 1
            else:  # a later submission has taken its key
                await files.delete(record.job)
    await store.script.call("mark_restored")
    if count:
        log.warning("%d jobs were missing in Redis, and are restored from their records", count)


async def restore_after_losses(store: Store, files: JobFiles, *, at_once: bool) -> NoReturn:
    while True:
        if at_once or not await persistently(lambda: store.script.call("is_restored")):
            await persistently(lambda: restore(store, files))
        at_once = False
        await asyncio.sleep(_CHECK_S)
