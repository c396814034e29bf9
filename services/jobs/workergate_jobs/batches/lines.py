"""A batch's open lines are jobs in Redis. Only the batch's keeper can add or drop them."""

import asyncio
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from workergate_jobs.batches import ids
from workergate_jobs.batches.input import requests_in
from workergate_jobs.batches.progress import Part, part_name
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

    def jobs_in(self, job: Job, part: Part, content: bytearray) -> Iterator[tuple[int, Job]]:
        """Yield the number and the job of each line in a part of the batch."""
        assert job.batch
        target, name = job.batch.targets[part.target], part_name(job.id, part)
        for number, (custom_id, offset, size) in enumerate(requests_in(content), part.first):
            line = Job(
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
                line=Line(job.id, number, custom_id, part.target, name, offset, size),
            )
            yield number, line

    async def add(self, lines: list[Job]) -> None:
        owner = self._batch_id, self._keeper
        await asyncio.gather(
            *(self._call("add_line", *owner, each.id, *encode_job(each)) for each in lines)
        )
        for line in lines:
            self._store.announce(line.lane)

    async def hurry(self, numbers: Iterable[int]) -> None:
        """Let lines pass those of the team's other batches, which may be in no hurry to start."""
        job_ids = (ids.line_id(self._batch_id, each) for each in numbers)
        for lane in await self._call("hurry_lines", *job_ids):
            self._store.announce(lane.decode())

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
