"""The result writer streams the engine's reply to a job's file, without holding it in memory."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from workergate.bus.events import Outcome
from workergate.jobs.records import StoredReply
from workergate.payloads.reply_errors import event_delimiter
from workergate.runtime.reply_headers import Headers
from workergate.runtime.tasks import BackgroundTasks

_MIN_WRITE_BYTES = 2**18
_MAX_UNWRITTEN_BYTES = 2**20
_BEGINNING_BYTES = 2**16


class ResultWriter:
    """This is a job's ResponseWriter. It calls `fail` to end the job and cancel the exchange."""

    has_unsent_bytes = True  # no client has the reply until the job has ended

    def __init__(
        self,
        path: Path,
        request_idx: int | None,
        tasks: BackgroundTasks,
        reserve_storage: Callable[[int], bool],
        fail: Callable[[str], object],
    ) -> None:
        self.request_idx = request_idx
        self.reply: StoredReply | None = None  # set once the whole reply is on disk
        self.beginning = b""
        self.events = 0
        self._path = path
        self._tasks = tasks
        self._reserve_storage = reserve_storage
        self._fail = fail
        self._head = StoredReply(0, [], 0)
        self._event_delimiter = b""
        self._size = self._written = 0
        self._pieces: list[bytes] = []
        self._writing: asyncio.Task[None] | None = None
        self._source: asyncio.ReadTransport | None = None
        self._has_failed = False

    def disconnect_outcome(self) -> Outcome:
        return Outcome.CANCELLED

    async def send_whole(self, status: int, headers: Headers, body: bytes) -> None:
        self._begin(status, headers)
        self._on_piece(body)
        await self.end_stream()

    async def begin_stream(self, status: int, headers: Headers) -> Callable[[bytes], None]:
        self._begin(status, headers)
        return self._on_piece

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
        """Leave `reply` unset, which marks the result as incomplete."""

    def _begin(self, status: int, headers: Headers) -> None:
        kept = [pair for pair in headers if pair[0].lower() != "content-length"]
        self._head = StoredReply(status, kept, 0)
        self._event_delimiter = event_delimiter(self._head.header("content-type").lower())

    def _on_piece(self, piece: bytes) -> None:
        if self._has_failed or not self._reserve_storage(len(piece)):
            self._give_up("the result does not fit in the worker's JOB_STORAGE_MB")
            return
        if self._size < _BEGINNING_BYTES:
            self.beginning += piece[:_BEGINNING_BYTES]
        if self._event_delimiter:
            self.events += piece.count(self._event_delimiter)
        self._pieces.append(piece)
        self._size += len(piece)
        unwritten = self._size - self._written
        if unwritten >= _MIN_WRITE_BYTES and not self._writing:
            self._writing = self._tasks.start(self._write_pending())
        if unwritten >= _MAX_UNWRITTEN_BYTES and self._source and not self._source.is_closing():
            self._source.pause_reading()

    async def _write_pending(self) -> None:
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

    def _give_up(self, reason: str) -> None:
        self._has_failed = True
        self._fail(reason)


def _append(path: Path, pieces: list[bytes], last: bool) -> None:
    try:
        with open(path, "ab", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.writelines(pieces)
            if last:
                file.flush()
                os.fsync(file.fileno())
    except OSError:
        path.unlink(missing_ok=True)  # this frees the space to record the job's failure
        raise
