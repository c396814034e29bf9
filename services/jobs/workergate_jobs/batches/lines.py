"""A batch's open lines are jobs in Redis. Only the batch's keeper can add or drop them."""

import asyncio
import time
from collections.abc import Iterable
from typing import NamedTuple

from workergate_jobs.batches import ids
from workergate_jobs.batches.input import Head
from workergate_jobs.records import STATES, End, Job, Line
from workergate_jobs.store import ANY, Store, encode_job


class NotKeptError(Exception):
    """Another service keeps the batch now, or Redis has lost it."""


class Census(NamedTuple):
    cancelled_at: float | None
    by_state: dict[str, set[int]]

    @property
    def all(self) -> set[int]:
        return set().union(*self.by_state.values())


class LineJobs:
    def __init__(self, store: Store, batch_id: str, keeper: str) -> None:
        self._store = store
        self._call = store.script.call
        self._batch_id = batch_id
        self._keeper = keeper
        self._scope = ids.scope("lines", batch_id)

    async def census(self) -> Census:
        reply = await self._call("lines", self._batch_id, self._keeper, self._scope, *STATES)
        if not reply:
            raise NotKeptError
        numbers = ({ids.line_number(each.decode()) for each in listed} for listed in reply[1])
        return Census(float(reply[0] or 0) or None, dict(zip(STATES, numbers, strict=True)))

    def job_of(self, job: Job, number: int, head: Head, part: str, offset: int, size: int) -> Job:
        assert job.batch
        target = job.batch.targets[head.target]
        return Job(
            id=ids.line_id(job.id, number),
            token="",
            route=target.route,
            created_at=job.created_at,
            deadline_at=job.deadline_at,
            size=size,
            team=job.team,
            model=target.model,
            group=target.group,
            is_closed=True,
            scope=self._scope,
            line=Line(job.id, number, head.custom_id, head.target, part, offset, size),
        )

    async def add(self, lines: list[Job]) -> None:
        owner = self._batch_id, self._keeper
        await asyncio.gather(
            *(self._call("add_line", *owner, each.id, *encode_job(each)) for each in lines)
        )
        for line in lines:
            self._store.announce(line)

    async def fetch(self, numbers: Iterable[int]) -> list[Job]:
        job_ids = (ids.line_id(self._batch_id, each) for each in sorted(numbers))
        return [each.job for each in await asyncio.gather(*map(self._store.find, job_ids)) if each]

    async def stop(self, numbers: Iterable[int]) -> None:
        """Cancel lines, unless they have ended."""
        job_ids = (ids.line_id(self._batch_id, each) for each in numbers)
        end = End("cancelled", time.time())
        await asyncio.gather(*(self._store.finish(each, ANY, end) for each in job_ids))

    async def drop(self, numbers: Iterable[int]) -> None:
        """Remove lines with their results. The runner stops any that runs at its next beat."""
        job_ids = (ids.line_id(self._batch_id, each) for each in numbers)
        owner = self._batch_id, self._keeper
        await asyncio.gather(*(self._call("drop_line", *owner, each) for each in job_ids))
