"""Making the deliveries that wait on disk, each until it is taken or given up."""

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
from workergate.runtime.tasks import Tasks
from workergate.settings import Settings
from workergate_reporter.deliveries.rules import (
    SMALL_RESULT_BYTES,
    Answer,
    note_try,
    pause_s,
    webhook_body,
)
from workergate_reporter.deliveries.sending import SendError, post_webhook, put_result

log = logging.getLogger(__name__)

_LOOK_S = 0.25
_REPEATS_AT_A_STOP_S = 5
_AT_ONCE = 64
_AT_ONCE_A_HOST = 8  # so that one silent receiver does not hold up the others


class _Due(NamedTuple):
    at: float
    host: str


class Courier:
    def __init__(self, settings: Settings) -> None:
        self._allowed_hosts = settings.job_allowed_hosts
        self._engine_key = settings.engine_api_key
        self._folder = JobFolder(settings.state_dir)
        self._tasks = Tasks()
        self._known: set[str] = set()
        self._waiting: dict[str, _Due] = {}
        self._unwritten: dict[str, Delivery] = {}  # further on than a full disk says
        self._calling: collections.Counter[str] = collections.Counter()
        self._looked_at = 0.0
        self._repeats_until = math.inf
        self._wake = asyncio.Event()
        self._log_limiter = LogLimiter(log)

    @property
    def owed(self) -> int:
        return len(self._waiting) + self._calling.total()

    async def run(self) -> None:
        with contextlib.suppress(OSError):
            await asyncio.to_thread(self._folder.clear_owed_drafts)
        await run_until_first_ends(self._tasks.watch(), self._look_for_new(), self._start_due())

    async def release_notices(self) -> None:
        """Owe the `on_close_route` calls of all sessions, which end when their worker stops."""
        try:
            await asyncio.to_thread(self._folder.release_notices)
        except OSError as error:
            log.warning("the next start calls the sessions' on_close_route: %s", error)

    async def finish(self, seconds: float) -> None:
        """While `run` still runs. Each gets a try at once, and repeats only for a short while."""
        began = time.monotonic()
        self._repeats_until = began + min(seconds / 2, _REPEATS_AT_A_STOP_S)
        self._waiting = {name: due._replace(at=0) for name, due in self._waiting.items()}

        def is_done() -> bool:
            is_due = any(due.at <= self._repeats_until for due in self._waiting.values())
            return self._looked_at > began and not is_due and not self._calling.total()

        await poll_until(is_done, seconds)
        if self.owed:
            log.warning("stopping with %d deliveries owed; the next start makes them", self.owed)

    async def _look_for_new(self) -> None:
        while True:
            began, known = time.monotonic(), set(self._known)
            for name, host in await asyncio.to_thread(self._new_ones, known):
                if name in self._waiting or name not in self._known:  # else a try is under way
                    self._known.add(name)
                    self._waiting[name] = _Due(0, host)
            self._looked_at = began
            if self._waiting:
                self._wake.set()
            await asyncio.sleep(_LOOK_S)

    def _new_ones(self, known: set[str]) -> list[tuple[str, str]]:
        found = []
        for name in (self._folder.owed_names() - known) | self._folder.handed_over():
            try:
                found.append((name, _host_of(self._folder.owed(name).next_target)))
            except (OSError, ValueError):  # its try will say why
                found.append((name, ""))
        return found

    async def _start_due(self) -> None:
        while True:
            await wait_for_event(self._wake, 60)
            due_by, calling = min(time.monotonic(), self._repeats_until), self._calling
            for name, due in [each for each in self._waiting.items() if each[1].at <= due_by]:
                if calling[due.host] < _AT_ONCE_A_HOST and calling.total() < _AT_ONCE:
                    del self._waiting[name]
                    calling[due.host] += 1
                    self._tasks.start(self._move_on(name, due.host))

    async def _move_on(self, name: str, host: str) -> None:
        folder, target, answer = self._folder, None, Answer()
        try:
            if await asyncio.to_thread(folder.take_over, name):
                self._unwritten.pop(name, None)
            delivery = self._unwritten.get(name) or await asyncio.to_thread(folder.owed, name)
            if target := delivery.next_target:
                answer = await self._try(name, delivery, target)
                await self._save(name, delivery)
            target = delivery.next_target
        except (OSError, ValueError) as error:
            self._log_limiter.warn("unreadable", f"giving up the delivery {name}: {error}")
            target = None
        if target:
            pause = pause_s(target.tries, answer.retry_after, time.time(), random.random())
            due_at = time.monotonic() + pause if target.tries else 0
            self._waiting[name] = _Due(due_at, _host_of(target))
        else:
            await self._close(name)
        self._calling -= collections.Counter([host])
        self._wake.set()

    async def _try(self, name: str, delivery: Delivery, target: Target) -> Answer:
        try:
            is_upload = target is delivery.upload
            answer = await (
                self._upload(name, target) if is_upload else self._post(name, delivery, target)
            )
        except SendError as error:
            answer = Answer(reason=str(error), unsent=error.unsent)
        except OSError as error:
            answer = Answer(reason=f"the job's files cannot be read: {error.strerror}")
        if answer is None:
            target.state = "skipped"
            return Answer()
        note_try(delivery, target, answer)
        if target.error:
            what = "giving up" if target.state == "failed" else "will repeat"
            message = f"{what} the delivery {name} to {_host_of(target)}: {target.error}"
            self._log_limiter.warn(what, message)
        return answer

    async def _post(self, name: str, delivery: Delivery, target: Target) -> Answer:
        body = await asyncio.to_thread(self._webhook_body, name, delivery)
        if not delivery.to_engine:
            message_id = f"{name}-{delivery.renewals}" if delivery.renewals else name
            return await post_webhook(target, message_id, body, self._allowed_hosts)
        key = {"authorization": f"Bearer {self._engine_key}"} if self._engine_key else {}
        return await post_webhook(replace(target, headers=key), name, body, [_host_of(target)])

    async def _upload(self, job_id: str, target: Target) -> Answer | None:
        """None if the job has not succeeded: an error must not be taken for its picture."""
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
            await asyncio.to_thread(self._folder.owe, name, delivery)
            self._unwritten.pop(name, None)
        except OSError:
            self._unwritten[name] = delivery

    async def _close(self, name: str) -> None:
        self._unwritten.pop(name, None)
        try:
            await asyncio.to_thread(self._folder.close_owed, name)
        except OSError as error:  # it stays known, and so is not made again
            self._log_limiter.warn("close", f"cannot mark the delivery {name} as made: {error}")
        else:
            self._known.discard(name)


def _host_of(target: Target | None) -> str:
    return (read_url(target.url).raw_host or "") if target else ""
