"""The delivery worker sends each delivery that waits on disk, until it succeeds or is given up."""

import asyncio
import collections
import contextlib
import logging
import math
import random
import time
from typing import NamedTuple

from msgspec.structs import replace

from workergate.jobs.addresses import read_url
from workergate.jobs.folder import JobFolder
from workergate.jobs.records import Delivery, Target
from workergate.runtime.logs import LogLimiter
from workergate.runtime.service import poll_until, run_until_first_ends, wait_for_event
from workergate.runtime.tasks import BackgroundTasks
from workergate.settings import Settings
from workergate_reporter.deliveries.rules import (
    SMALL_RESULT_BYTES,
    AttemptResult,
    record_attempt,
    retry_delay_s,
    webhook_body,
)
from workergate_reporter.deliveries.sending import SendError, post_webhook, put_result

log = logging.getLogger(__name__)

_SCAN_INTERVAL_S = 0.25
_RETRIES_AT_STOP_S = 5
_MAX_IN_FLIGHT = 64
_MAX_IN_FLIGHT_PER_HOST = 8  # This limit keeps one silent receiver from holding up the others.


class _Due(NamedTuple):
    at: float
    host: str


class DeliveryWorker:
    def __init__(self, settings: Settings) -> None:
        self._allowed_hosts = settings.job_allowed_hosts
        self._engine_key = settings.engine_api_key
        self._folder = JobFolder(settings.state_dir)
        self._tasks = BackgroundTasks()
        self._known: set[str] = set()
        self._waiting: dict[str, _Due] = {}
        # These deliveries are newer than their files, because the disk was full.
        self._unwritten: dict[str, Delivery] = {}
        self._in_flight: collections.Counter[str] = collections.Counter()
        self._scanned_at = 0.0
        self._retries_until = math.inf
        self._wake = asyncio.Event()
        self._log_limiter = LogLimiter(log)

    @property
    def pending_count(self) -> int:
        return len(self._waiting) + self._in_flight.total()

    async def run(self) -> None:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self._folder.remove_pending_drafts)
        await run_until_first_ends(self._tasks.watch(), self._scan_forever(), self._start_due())

    async def release_session_webhooks(self) -> None:
        """Queue every session's `on_close_route` call, because sessions end with their worker."""
        try:
            await asyncio.to_thread(self._folder.release_session_webhooks)
        except OSError as error:
            log.warning("the next start calls the sessions' on_close_route: %s", error)

    async def finish(self, seconds: float) -> None:
        """Try every pending delivery at once before a stop, and retry only for a short while.

        `run` must still be running.
        """
        began = time.monotonic()
        self._retries_until = began + min(seconds / 2, _RETRIES_AT_STOP_S)
        self._waiting = {name: due._replace(at=0) for name, due in self._waiting.items()}

        def is_done() -> bool:
            is_due = any(due.at <= self._retries_until for due in self._waiting.values())
            return self._scanned_at > began and not is_due and not self._in_flight.total()

        await poll_until(is_done, seconds)
        if self.pending_count:
            log.warning(
                "stopping with %d deliveries pending; the next start makes them", self.pending_count
            )

    async def _scan_forever(self) -> None:
        while True:
            began, known = time.monotonic(), set(self._known)
            for name, host in await asyncio.to_thread(self._find_new, known):
                # A known delivery that is not waiting has an attempt in flight.
                if name in self._waiting or name not in self._known:
                    self._known.add(name)
                    self._waiting[name] = _Due(0, host)
            self._scanned_at = began
            if self._waiting:
                self._wake.set()
            await asyncio.sleep(_SCAN_INTERVAL_S)

    def _find_new(self, known: set[str]) -> list[tuple[str, str]]:
        found = []
        for name in (self._folder.pending_names() - known) | self._folder.handed_over():
            try:
                found.append((name, _host_of(self._folder.read_pending(name).next_target)))
            except (OSError, ValueError):  # The attempt will log the error.
                found.append((name, ""))
        return found

    async def _start_due(self) -> None:
        while True:
            await wait_for_event(self._wake, 60)
            due_by, in_flight = min(time.monotonic(), self._retries_until), self._in_flight
            for name, due in [each for each in self._waiting.items() if each[1].at <= due_by]:
                if (
                    in_flight[due.host] < _MAX_IN_FLIGHT_PER_HOST
                    and in_flight.total() < _MAX_IN_FLIGHT
                ):
                    del self._waiting[name]
                    in_flight[due.host] += 1
                    self._tasks.start(self._advance(name, due.host))

    async def _advance(self, name: str, host: str) -> None:
        """Make one attempt at a delivery, then schedule the next attempt or close the delivery."""
        folder, target, result = self._folder, None, AttemptResult()
        try:
            if await asyncio.to_thread(folder.take_over, name):
                self._unwritten.pop(name, None)
            delivery = self._unwritten.get(name) or await asyncio.to_thread(
                folder.read_pending, name
            )
            if target := delivery.next_target:
                result = await self._attempt(name, delivery, target)
                await self._save(name, delivery)
            target = delivery.next_target
        except (OSError, ValueError) as error:
            self._log_limiter.warn("unreadable", f"giving up the delivery {name}: {error}")
            target = None
        if target:
            pause = retry_delay_s(target.tries, result.retry_after, time.time(), random.random())
            due_at = time.monotonic() + pause if target.tries else 0
            self._waiting[name] = _Due(due_at, _host_of(target))
        else:
            await self._close(name)
        self._in_flight -= collections.Counter([host])
        self._wake.set()

    async def _attempt(self, name: str, delivery: Delivery, target: Target) -> AttemptResult:
        try:
            is_upload = target is delivery.upload
            result = await (
                self._upload(name, target) if is_upload else self._post(name, delivery, target)
            )
        except SendError as error:
            result = AttemptResult(reason=str(error), unsent=error.unsent)
        except OSError as error:
            result = AttemptResult(reason=f"the job's files cannot be read: {error.strerror}")
        if result is None:
            target.state = "skipped"
            return AttemptResult()
        record_attempt(delivery, target, result)
        if target.error:
            what = "giving up" if target.state == "failed" else "will repeat"
            message = f"{what} the delivery {name} to {_host_of(target)}: {target.error}"
            self._log_limiter.warn(what, message)
        return result

    async def _post(self, name: str, delivery: Delivery, target: Target) -> AttemptResult:
        body = await asyncio.to_thread(self._webhook_body, name, delivery)
        if not delivery.to_engine:
            message_id = f"{name}-{delivery.renewals}" if delivery.renewals else name
            return await post_webhook(target, message_id, body, self._allowed_hosts)
        key = {"authorization": f"Bearer {self._engine_key}"} if self._engine_key else {}
        return await post_webhook(replace(target, headers=key), name, body, [_host_of(target)])

    async def _upload(self, job_id: str, target: Target) -> AttemptResult | None:
        """Upload a job's result. Return None, and upload nothing, unless the job has succeeded.

        Otherwise the client could mistake an error message for the result.
        """
        end = (await asyncio.to_thread(self._folder.ended, job_id)).end
        if not (end and end.reply and end.state == "succeeded"):
            return None
        with await asyncio.to_thread(self._folder.result_path(job_id).open, "rb") as file:
            return await put_result(target, end.reply, file, self._allowed_hosts)

    def _webhook_body(self, name: str, delivery: Delivery) -> bytes:
        if delivery.notice is not None:
            return delivery.notice.encode()
        job, result = self._folder.ended(name), None
        if job.end and job.end.reply and job.end.reply.size <= SMALL_RESULT_BYTES:
            with contextlib.suppress(OSError):
                result = self._folder.result_path(name).read_bytes()
        return webhook_body(job, delivery.upload, result)

    async def _save(self, name: str, delivery: Delivery) -> None:
        try:
            await asyncio.to_thread(self._folder.save_pending, name, delivery)
            self._unwritten.pop(name, None)
        except OSError:
            self._unwritten[name] = delivery

    async def _close(self, name: str) -> None:
        self._unwritten.pop(name, None)
        try:
            await asyncio.to_thread(self._folder.close_pending, name)
        # The name stays in `_known`, so the delivery is not sent again.
        except OSError as error:
            self._log_limiter.warn("close", f"cannot mark the delivery {name} as made: {error}")
        else:
            self._known.discard(name)


def _host_of(target: Target | None) -> str:
    return (read_url(target.url).raw_host or "") if target else ""
