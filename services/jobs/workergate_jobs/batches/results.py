"""The results of a batch's lines are gathered into segments, and those into its two files."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterator

from workergate_jobs.batches import ids
from workergate_jobs.batches.input import requests_in
from workergate_jobs.batches.output import error_line, reply_line
from workergate_jobs.batches.progress import ERRORS, Progress, Segment, part_name
from workergate_jobs.files import JobFiles, batch_folder, read_whole
from workergate_jobs.records import Job, Tokens

_READ_AT_ONCE, _BYTES_AT_ONCE = 16, 2**22
_UNFINISHED = {
    "expired": ("batch_expired", "the batch's completion_window ended before this request did"),
    "cancelled": ("batch_cancelled", "the batch was cancelled before this request ended"),
}


class Results:
    def __init__(self, files: JobFiles) -> None:
        self._files = files

    async def write_segment(self, job: Job, kind: str, lines: list[Job], tokens: Tokens) -> Segment:
        """Store the results of lines that have ended, and add their usage to `tokens`."""
        segment = Segment(kind, f"{kind}.{secrets.token_hex(6)}", len(lines), 0)

        async def content() -> AsyncIterator[bytes]:
            for group in _in_groups(lines):
                bodies = await asyncio.gather(*map(self._body_of, group))
                for line, body in zip(group, bodies, strict=True):
                    for piece in _text_of(line, body, tokens):
                        segment.size += len(piece)
                        yield piece

        await self._files.blobs.put(f"{batch_folder(job.id)}/{segment.name}", content())
        return segment

    async def content(self, job: Job, progress: Progress, kind: str) -> AsyncIterator[bytes]:
        """Yield the output file or the error file."""
        read = self._files.blobs.read
        for segment in (each for each in progress.segments if each.kind == kind):
            async for piece in read(f"{batch_folder(job.id)}/{segment.name}"):
                yield piece
        for part in progress.parts if kind == ERRORS else ():
            requests = requests_in(await read_whole(read(part_name(job.id, part))))
            left = progress.left_in(part)
            for number, (custom_id, _, _) in enumerate(requests, part.first):
                if number in left:
                    request_id = _request_id(job.id, number)
                    yield error_line(request_id, custom_id, *_UNFINISHED[progress.outcome])

    async def _body_of(self, line: Job) -> bytearray | None:
        try:
            has_body = line.end and line.end.reply
            return await read_whole(self._files.read_result(line)) if has_body else None
        except FileNotFoundError:
            raise LostResultError(line) from None


class LostResultError(Exception):
    """Redis says that a line has a result, but the storage does not have it."""

    def __init__(self, line: Job) -> None:
        self.line = line


def _text_of(job: Job, body: bytearray | None, tokens: Tokens) -> Iterator[bytes]:
    line, end = job.line, job.end
    assert line
    assert end
    request_id = _request_id(line.batch, line.number)
    if end.reply and body is not None:
        yield from reply_line(request_id, line.custom_id, end.reply, body, tokens)
    else:
        yield error_line(request_id, line.custom_id, "request_failed", end.error or "")


def _request_id(batch_id: str, number: int) -> str:
    return f"batch_req_{batch_id.removeprefix(ids.BATCH)}{number:05}"


def _in_groups(lines: list[Job]) -> Iterator[list[Job]]:
    """Yield the lines whose results are read together, which saves time with a remote storage."""
    group: list[Job] = []
    for line in lines:
        size = line.size + sum(each.size for each in group)
        if group and (len(group) == _READ_AT_ONCE or size > _BYTES_AT_ONCE):
            yield group
            group = []
        group.append(line)
    yield group
