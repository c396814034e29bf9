"""A file is a job that has ended, with its content as the result.

While it is written, it is a hidden job that has failed. That holds its room, and has housekeeping
remove what a killed service leaves.
"""

import contextlib
import time
from collections.abc import AsyncIterable, AsyncIterator

from msgspec.structs import replace

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.http.errors import HttpError
from workergate.jobs.messages import Order
from workergate_jobs.batches import ids
from workergate_jobs.files import JobFiles, Record
from workergate_jobs.records import End, File, Job, StoredReply, failure
from workergate_jobs.recovery import Recovery
from workergate_jobs.store import Store

INPUT_PURPOSE, OUTPUT_PURPOSE = "batch", "batch_output"

_DRAFT_LASTS_S = 6 * 3600
_HEADERS = [("Content-Type", "application/octet-stream"), ("X-Content-Type-Options", "nosniff")]


class FileStore:
    def __init__(self, store: Store, files: JobFiles, recovery: Recovery) -> None:
        self.files = files
        self.recovery = recovery
        self._store = store

    async def find(self, job_id: str) -> Job | None:
        """Return a file or a batch, even if Redis has only just lost it."""
        if (found := await self._store.find(job_id)) is None:
            await self.recovery.until_complete()
            found = await self._store.find(job_id)
        return found.job if found else None

    async def own(self, team: str, prefix: str, text: str) -> Job:
        """Return the team's file or batch, or raise a 404, also if it is another team's."""
        job = await self.find(text) if ids.created_at(prefix, text) is not None else None
        if not (job and job.team == team and (job.file or job.batch)):
            what = "file" if prefix == ids.FILE else "batch"
            raise HttpError(404, f"your team has no {what} {text!r:.100}; it may have expired")
        return job

    async def begin(self, file_id: str, team: str, size: int, order: Order | None = None) -> Job:
        """Return a new file's draft. With an order, raise HttpError if there is no room."""
        draft = Job(
            id=file_id,
            token="",
            route="",
            created_at=ids.created_at(ids.FILE, file_id) or 0,
            deadline_at=0,
            size=size,
            team=team,
            state="failed",
            claim="0",
            end=failure("the file is being written"),
            expires_at=time.time() + _DRAFT_LASTS_S,
            is_closed=True,
            scope=ids.scope("drafts", team),
        )
        return (await self._store.add(draft, None, order)).job

    async def write(self, draft: Job, content: AsyncIterable[bytes]) -> int:
        """Store a draft's content, and return its size."""
        size = 0

        async def counted() -> AsyncIterator[bytes]:
            nonlocal size
            async for piece in content:
                size += len(piece)
                yield piece

        await self.files.save_result(draft, counted())
        return size

    async def publish(self, draft: Job, file: File, size: int, lasts_s: float) -> Job:
        fields = {
            "file": file,
            "size": size,
            "state": "succeeded",
            "end": End("succeeded", time.time(), None, StoredReply(200, _HEADERS, size)),
            "expires_at": draft.created_at + lasts_s,
            "scope": ids.scope(file.purpose, draft.team),
        }
        job = replace(draft, **fields)
        await self.files.save_record(Record(job))
        if not await self._store.amend(job.id, "", **fields):  # Redis has lost the draft
            await self._store.add(job, None)
        return job

    async def discard(self, draft: Job) -> None:
        with contextlib.suppress(*REDIS_ERRORS):
            await self.files.delete(draft)
            await self._store.delete(draft.id)
