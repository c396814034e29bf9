"""A run takes one claimed job to the front, stores the reply, and ends or requeues the job.

The job stays queued until the front has a slot and calls `start`, so waiting uses no attempt.
"""

import asyncio
import collections
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable

import aiohttp

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.jobs.messages import OWN_ERROR_HEADER, NotStarted, Report, Run, Start, decode_error
from workergate.payloads.error_text import error_text
from workergate.payloads.reply_errors import event_delimiter, holds_error, may_hold_errors
from workergate.runtime.logs import LogLimiter
from workergate.runtime.reply_headers import end_to_end
from workergate.vast.extensions import JOB_RUN_PREFIX, STARTED_HEADER
from workergate_jobs.blobs.interface import PIECE_BYTES
from workergate_jobs.files import JobFiles, joined
from workergate_jobs.front import Front
from workergate_jobs.records import End, Job, StoredReply, failure
from workergate_jobs.script import persistently
from workergate_jobs.store import Store
from workergate_jobs.verdicts import (
    DEFAULT_ATTEMPTS,
    ENGINE_FAILED,
    MAX_REFUSALS,
    NOT_STARTED,
    Interrupted,
    Refused,
    Verdict,
    has_attempts,
    of_front_error,
)

_log_limiter = LogLimiter(logging.getLogger(__name__))

_GROWTH_BYTES = 2**20  # a result reserves its room in such steps
_NOT_KEPT = (
    *("content-length", "request-id", "x-request-id", "x-accel-buffering"),
    *("x-ratelimit-", "anthropic-ratelimit-", "x-workergate-"),
)
_HAS_RUN = "the job had started before Redis lost its last changes, so it was not started again"


class _DoesNotFitError(Exception):
    pass


def run_id(job: Job) -> str:
    return f"{JOB_RUN_PREFIX}{job.id}:{job.claim}"


class JobRun:
    def __init__(
        self, job: Job, store: Store, files: JobFiles, front: Front, on_change: Callable[[], None]
    ) -> None:
        self.job = job
        self.id = run_id(job)
        self.is_started = job.state == "running"
        self.has_slot = self.is_started  # this is set while the start is being stored, too
        self._store = store
        self._files = files
        self._front = front
        self._on_change = on_change
        self._lock = asyncio.Lock()  # the front's calls must not overlap with the run's end
        self._is_marked = False
        self._may_have_result = False
        self._verdict: Verdict | None = None
        self._sending: asyncio.Task[Verdict] | None = None
        self._beginning = b""
        self._last_pieces: collections.deque[bytes] = collections.deque()
        self._size = 0

    async def run(self) -> Verdict:
        self._sending = sending = asyncio.create_task(self._send())
        await asyncio.wait([sending])
        self._verdict = self._verdict if sending.cancelled() else sending.result()
        assert self._verdict is not None
        return await self._conclude(self._verdict)

    async def recover(self, cause: str) -> Verdict:
        """Conclude a run of a service that has been lost."""
        self._may_have_result, self._verdict = True, Interrupted(failure(cause))
        return await self._conclude(self._verdict)

    def interrupt(self, verdict: Verdict) -> None:
        """End the exchange, unless it has ended. Closing its connection stops the engine."""
        if self._verdict is None:
            self._verdict = verdict
            if self._sending:
                self._sending.cancel()

    def abandon(self) -> None:
        """End the exchange of a run whose claim no longer holds, and which can so store nothing."""
        self.interrupt(failure("the job was taken from its run"))

    async def start(self, start: Start) -> bool:
        """Store that the job starts, and return whether it may."""
        job = self.job
        async with self._lock:
            job.attempts = job.attempts or (DEFAULT_ATTEMPTS if start.is_repeatable else 1)
            if self._verdict is not None or not has_attempts(job):
                return False
            self.has_slot, may_start = True, False
            self._on_change()
            job.starts += 1
            try:
                may_start = await self._store.start(job, start.worker) and await self._mark()
            except REDIS_ERRORS as error:
                _log_limiter.warn("start", f"cannot store the start of a job: {error}")
            job.starts -= not may_start
            self.is_started = self.has_slot = self.is_started or may_start
            return may_start

    async def take_back(self, not_started: NotStarted) -> None:
        async with self._lock:
            if self.is_started and self._verdict is None:
                self.job.refusals += not_started.engine_refused
                with contextlib.suppress(*REDIS_ERRORS):  # the run's next step stores it too
                    await self._undo_start()
                    await self._store.requeue(self.job, keeps_claim=True)

    async def _mark(self) -> bool:
        if self.job.attempts > 1 or self._is_marked:
            return True
        self._is_marked = True  # after an error too, because the mark may be there
        if await self._files.mark_started(self.job):
            return True
        self._is_marked = False
        self.interrupt(failure(_HAS_RUN))
        return False

    async def _undo_start(self) -> None:
        self.job.starts -= self.is_started
        self.is_started = self.has_slot = False
        if self._is_marked:
            await self._files.unmark_started(self.job)
            self._is_marked = False

    async def _conclude(self, verdict: Verdict) -> Verdict:
        """Store what follows from the verdict, for however long Redis is away."""
        job, end = self.job, verdict if isinstance(verdict, End) else None
        async with self._lock:
            if isinstance(verdict, Refused) or (end is None and not self.is_started):
                await persistently(self._undo_start)
            elif isinstance(verdict, Interrupted) and not has_attempts(job):
                end = verdict.end
            if end:
                ending = end
                is_ours = await persistently(lambda: self._store.finish(job.id, job.claim, ending))
                end = end if is_ours else None
            if self._may_have_result and not (end and end.reply):
                with contextlib.suppress(*REDIS_ERRORS):
                    await self._files.delete_result(job)
            if end is None:
                await persistently(lambda: self._store.requeue(job))
        return verdict

    async def _send(self) -> Verdict:
        job = self.job
        try:
            record, start, rest = await self._files.read_request(job)
        except (FileNotFoundError, ValueError):
            return failure("the job's stored request is missing or damaged")
        except REDIS_ERRORS as error:
            _log_limiter.warn("read", f"cannot read a job: {error}")
            return Refused()
        if self._verdict is not None:
            return self._verdict
        if record.job.end:
            return failure(_HAS_RUN)
        job.size = record.job.size  # a lost run may have left its result's room in it
        run = Run(
            id=self.id,
            team=job.team,
            model=job.model,
            group=job.group,
            entry_id=job.entry.id if job.entry else None,
            created_at=job.created_at,
            attempts_left=(job.attempts or DEFAULT_ATTEMPTS) - job.starts,
            size=job.size,
            ticket_bytes=len(record.ticket),
            batch=job.line.batch if job.line else "",
        )
        head = record.ticket + start
        body = head if len(start) >= job.size else joined(head, rest)
        try:
            async with self._front.send(run, job.route, body) as reply:
                return await self._judge(reply)
        except aiohttp.ClientError:
            # If it is the front that has died, this service ends here, and the next says so.
            await persistently(lambda: self._front.report(Report()))
            return Interrupted(failure("the engine broke off its reply"))
        except _DoesNotFitError:
            end = failure("the result does not fit in JOB_STORAGE_MB")
            return Interrupted(end) if job.line else end  # a line can wait for room
        except REDIS_ERRORS as error:
            _log_limiter.warn("result", f"cannot store the result of a job: {error}")
            why = getattr(error, "strerror", None) or "its storage is away"
            return Interrupted(failure(f"the result cannot be stored: {why}"))

    async def _judge(self, reply: aiohttp.ClientResponse) -> Verdict:
        job, status = self.job, reply.status
        is_refusal = status in NOT_STARTED and STARTED_HEADER not in reply.headers
        has_started = self.is_started and not is_refusal
        if OWN_ERROR_HEADER in reply.headers:
            return of_front_error(decode_error(status, await reply.read()), has_started=has_started)
        if status in NOT_STARTED and not has_started:
            job.refusals += self.is_started
            if job.refusals < MAX_REFUSALS:
                return Refused()

        content_type = reply.headers.get("Content-Type", "").lower()
        self._may_have_result = True
        await self._files.save_result(job, self._counted(reply, event_delimiter(content_type)))
        headers = end_to_end(reply.headers.items(), "")
        kept = [
            (str(name), text) for name, text in headers if not name.lower().startswith(_NOT_KEPT)
        ]
        stored = StoredReply(status, kept, self._size)
        if status < 300 and not (may_hold_errors(content_type) and holds_error(self._last_pieces)):
            return End("succeeded", time.time(), None, stored)
        if status < 300 and job.events:
            return Interrupted(
                failure("the engine's stream holds an error; see the result", stored)
            )
        end = failure(f"the engine answered {status}: {error_text(self._beginning)[0]}", stored)
        return Interrupted(end) if status in ENGINE_FAILED else end

    async def _counted(
        self, reply: aiohttp.ClientResponse, delimiter: bytes
    ) -> AsyncIterator[bytes]:
        """Yield the reply's body, and reserve its room."""
        job, reserved, kept, last_pieces = self.job, 0, 0, self._last_pieces
        async for piece in reply.content.iter_any():
            if self._size < PIECE_BYTES:
                self._beginning += piece
            self._size, kept = self._size + len(piece), kept + len(piece)
            job.events += piece.count(delimiter) if delimiter else 0
            last_pieces.append(piece)
            while kept - len(last_pieces[0]) > PIECE_BYTES:
                kept -= len(last_pieces.popleft())
            if self._size > reserved + _GROWTH_BYTES:
                reserved = self._size
                # The front would cut a reply that is left unread while Redis is away.
                with contextlib.suppress(*REDIS_ERRORS):
                    await self._reserve()
            yield piece
        await persistently(self._reserve)

    async def _reserve(self) -> None:
        if not await self._store.grow(self.job, self._size):
            raise _DoesNotFitError
