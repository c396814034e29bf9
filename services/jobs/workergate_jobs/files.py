"""Each job has up to three blobs:

    records/ID         a line with the job and its delivery and, until the job ends, its payload
    started/ID         a mark that a job with one attempt has started
    results/ID.CLAIM   the body of the engine's reply

A batch has a folder too, `batches/ID`, for its parts, its output so far, and its lines' last two.

Redis can lose its last half minute in a power cut. The records then bring the jobs back, and the
mark keeps a job from running twice.
"""

import asyncio
import contextlib
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.jobs.delivery import Delivery
from workergate.jobs.places import RECORDS
from workergate_jobs.blobs.interface import PIECE_BYTES, Blobs, Content, Pieces, in_large_pieces
from workergate_jobs.records import Job

_STORAGE_OUTAGE_S = 600  # a result waits this long for its storage


class Record(Struct):
    job: Job
    delivery: Delivery | None = None
    ticket: bytes = b""  # see `Admission`. It goes with the payload


class JobFiles:
    def __init__(self, blobs: Blobs, spool_dir: Path) -> None:
        self.blobs = blobs
        self._spool_dir = spool_dir

    async def save_record(self, record: Record, payload: Content = b"") -> None:
        line = msgspec.json.encode(record) + b"\n"
        content = line + payload if isinstance(payload, bytes) else joined(line, payload)
        durable = bool(record.job.scope) or not record.job.end
        await self.blobs.put(f"{RECORDS}/{record.job.id}", content, durable=durable)

    async def read_record(self, job_id: str) -> tuple[Record, bytes, Pieces]:
        """Return the record, its payload's beginning and the rest. Raise ValueError if damaged."""
        pieces, start = self.blobs.read(f"{RECORDS}/{job_id}"), b""
        async for piece in pieces:
            start += piece
            if b"\n" in piece:
                break
        line, _, payload = start.partition(b"\n")
        return msgspec.json.decode(line, type=Record), payload, pieces

    async def read_request(self, job: Job) -> tuple[Record, bytes, Pieces]:
        """Like `read_record`, but also for a batch's line."""
        if job.line is None:
            return await self.read_record(job.id)
        pieces = _cut(self.blobs.read(job.line.part), job.line.offset, job.line.size)
        start = await anext(pieces, b"")
        if len(start) == job.line.size:
            await pieces.aclose()
        return Record(replace(job, size=job.line.size)), start, pieces

    def record_ids(self) -> AsyncIterator[list[str]]:
        return self.blobs.names(RECORDS)

    async def mark_started(self, job: Job) -> bool:
        """Return False if the job has been started before."""
        return await self.blobs.mark(_mark(job))

    async def unmark_started(self, job: Job) -> None:
        await self.blobs.delete(_mark(job))

    async def save_result(self, job: Job, content: Content) -> None:
        """Store a result. One for a server is first taken in whole, to outlast an outage there."""
        if not self.blobs.is_remote:
            return await self.blobs.put(_result(job), content)
        with tempfile.SpooledTemporaryFile(PIECE_BYTES, dir=str(self._spool_dir)) as spool:
            async for piece in in_large_pieces(content):
                await asyncio.to_thread(spool.write, piece)
            is_small, deadline = spool.tell() <= PIECE_BYTES, time.monotonic() + _STORAGE_OUTAGE_S
            while True:
                spool.seek(0)
                try:
                    whole = spool.read() if is_small else _pieces_of(spool)
                    return await self.blobs.put(_result(job), whole)
                except REDIS_ERRORS:
                    if time.monotonic() > deadline:
                        raise
                    await asyncio.sleep(1)

    def read_result(self, job: Job) -> Pieces:
        return self.blobs.read(_result(job))

    async def delete_result(self, job: Job) -> None:
        await self.blobs.delete(_result(job))

    async def delete(self, job: Job) -> None:
        if job.line:  # its mark stays until the batch ends, in case Redis forgets that it has run
            await self.delete_result(job)
            return
        await self.blobs.delete(_result(job), f"{RECORDS}/{job.id}", _mark(job))
        if job.batch:
            await self.blobs.delete_folder(batch_folder(job.id))


def batch_folder(batch_id: str) -> str:
    return f"batches/{batch_id}"


async def read_whole(pieces: Pieces) -> bytearray:
    whole = bytearray()
    async for piece in pieces:
        whole += piece
    return whole


async def joined(start: bytes, rest: Content) -> Pieces:
    yield start
    if isinstance(rest, bytes):
        yield rest
        return
    async for piece in rest:
        yield piece


async def _cut(pieces: Pieces, offset: int, size: int) -> Pieces:
    async with contextlib.aclosing(pieces):
        async for piece in pieces:
            if wanted := piece[max(offset, 0) : max(offset + size, 0)]:
                yield wanted
            if (offset := offset - len(piece)) + size <= 0:
                return


async def _pieces_of(file: IO[bytes]) -> Pieces:
    while piece := await asyncio.to_thread(file.read, PIECE_BYTES):
        yield piece


def _mark(job: Job) -> str:
    return (
        f"{batch_folder(job.line.batch)}/started.{job.line.number}"
        if job.line
        else f"started/{job.id}"
    )


def _result(job: Job) -> str:
    name = (
        f"{batch_folder(job.line.batch)}/result.{job.line.number}"
        if job.line
        else f"results/{job.id}"
    )
    return f"{name}.{job.claim.rstrip('+')}"  # a + marks a claim that was taken over
