"""Taking the engine's reply to a job's file, without holding it in memory."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from workergate.bus.events import Outcome
from workergate.jobs.records import StoredReply
from workergate.payloads.reply_errors import event_mark
from workergate.runtime.reply_headers import Headers
from workergate.runtime.tasks import Tasks

_WORTH_A_WRITE_BYTES = 2**18
_MOST_UNWRITTEN_BYTES = 2**20
_BEGINNING_BYTES = 2**16


class ResultWriter:
    """The recipient of a job's exchange. `fail` ends the job, and so cancels that."""

    has_unsent_bytes = True  # until the job has ended, nobody has the reply

    def __init__(
        self,
        path: Path,
        request_idx: int | None,
        tasks: Tasks,
        has_room: Callable[[int], bool],
        fail: Callable[[str], object],
    ) -> None:
        self.request_idx = request_idx
        self.reply: StoredReply | None = None  # once it is whole, and on disk
        self.beginning = b""
        self.events = 0
        self._path = path
        self._tasks = tasks
        self._has_room = has_room
        self._fail = fail
        self._head = StoredReply(0, [], 0)
        self._mark = b""
        self._size = self._written = 0
        self._pieces: list[bytes] = []
        self._writing: asyncio.Task[None] | None = None
        self._source: asyncio.ReadTransport | None = None
        self._has_failed = False

    def disconnect_outcome(self) -> Outcome:
        return Outcome.CANCELLED

    async def send_whole(self, status: int, headers: Headers, body: bytes) -> None:
        self._begin(status, headers)
        self._take(body)
        await self.end_stream()

    async def begin_stream(self, status: int, headers: Headers) -> Callable[[bytes], None]:
        self._begin(status, headers)
        return self._take

    def attach_source(self, source: asyncio.ReadTransport) -> None:
        self._source = source

    def detach_source(self) -> None:
        self._resume()
        self._source = None

    async def end_stream(self) -> None:
        if self._writing:
            await self._writing
        await self._write(last=True)
        if not self._has_failed:
            self.reply = StoredReply(self._head.status, self._head.headers, self._size)

    def break_stream(self) -> None:
        """It never gets its `reply`."""

    def _begin(self, status: int, headers: Headers) -> None:
        kept = [pair for pair in headers if pair[0].lower() != "content-length"]
        self._head = StoredReply(status, kept, 0)
        self._mark = event_mark(self._head.header("content-type").lower())

    def _take(self, piece: bytes) -> None:
        if self._has_failed or not self._has_room(len(piece)):
            self._give_up("the result does not fit in the worker's JOB_STORAGE_MB")
            return
        if self._size < _BEGINNING_BYTES:
            self.beginning += piece[:_BEGINNING_BYTES]
        if self._mark:
            self.events += piece.count(self._mark)
        self._pieces.append(piece)
        self._size += len(piece)
        unwritten = self._size - self._written
        if unwritten >= _WORTH_A_WRITE_BYTES and not self._writing:
            self._writing = self._tasks.start(self._catch_up())
        if unwritten >= _MOST_UNWRITTEN_BYTES and self._source and not self._source.is_closing():
            self._source.pause_reading()

    async def _catch_up(self) -> None:
        while self._pieces:
            await self._write(last=False)
            self._resume()
        self._writing = None

    async def _write(self, *, last: bool) -> None:
        pieces, self._pieces, size = self._pieces, [], self._size
        try:
            if not self._has_failed:
                await asyncio.to_thread(_append, self._path, pieces, last)
        except OSError as error:
            self._give_up(f"the result cannot be stored: {error.strerror}")
        self._written = size

    def _resume(self) -> None:
        if self._source and not self._source.is_closing():
            self._source.resume_reading()

    def _give_up(self, why: str) -> None:
        self._has_failed = True
        self._fail(why)


def _append(path: Path, pieces: list[bytes], last: bool) -> None:
    try:
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(pieces)
            if last:
                file.flush()
                os.fsync(file.fileno())
    except OSError:
        path.unlink(missing_ok=True)  # which makes room for the job's end
        raise
