"""The delivery worker tries each pending delivery, until it succeeds or is given up."""

import asyncio
import collections
import contextlib
import logging
import math
import random
import time
from functools import partial
from pathlib import Path
from typing import NoReturn

from msgspec.structs import replace

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.jobs.addresses import read_url
from workergate.jobs.delivery import Delivery, Target
from workergate.jobs.messages import ServiceConfig
from workergate.jobs.session_calls import SessionCalls
from workergate.runtime.logs import LogLimiter
from workergate.runtime.service import run_until_first_ends, wait_for_event
from workergate.runtime.tasks import BackgroundTasks
from workergate_jobs.deliveries.rules import (
    SMALL_RESULT_BYTES,
    AttemptResult,
    record_attempt,
    retry_delay_s,
    webhook_body,
)
from workergate_jobs.deliveries.sending import SendError, post_webhook, put_result
from workergate_jobs.files import JobFiles, joined
from workergate_jobs.records import Job
from workergate_jobs.script import persistently
from workergate_jobs.store import Store, decode_delivery

log = logging.getLogger(__name__)

_INTERVAL_S = 0.25
_GATHER_S = 0.01
_LEASE_S = 10
_RETRIES_AT_STOP_S = 5
# These limits keep a silent receiver from holding up the others, on its own server too.
_PER_RECEIVER, _PER_ORIGIN, _MOST_UNDER_WAY = 8, 256, 1024
_RECEIVERS_AT_ONCE = 100  # as many as `take_deliveries` looks at


class DeliveryWorker:
    def __init__(self, config: ServiceConfig, store: Store, files: JobFiles) -> None:
        self._config = config
        self._store = store
        self._call = store.script.call
        self._files = files
        self._session_calls = SessionCalls(Path(config.state_dir))
        self._known_sessions: set[str] = set()
        self._tasks = BackgroundTasks()
        self._under_way: dict[str, str] = {}  # the receiver of each delivery
        self._retries_until = math.inf
        self._turn = asyncio.Lock()
        self._log_limiter = LogLimiter(log)

    async def run(self) -> None:
        await run_until_first_ends(self._tasks.watch(), self._start_due(), self._renew_leases())

    async def finish(self, seconds: float) -> None:
        """Prepare for a stop within that time. `run` must still be running.

        A worker tries every delivery once more, and retries only for a short while. A router leaves
        them to the other routers, or to its next start.
        """
        deadline, is_fleet = time.monotonic() + seconds, self._config.is_fleet
        self._retries_until = -1 if is_fleet else time.time() + min(seconds / 2, _RETRIES_AT_STOP_S)
        with contextlib.suppress(*REDIS_ERRORS):
            if not is_fleet:
                async with self._turn:
                    await self._add_session_calls()
                    await self._call("hurry_deliveries", *self._under_way)
            while time.monotonic() < deadline and await self._has_work():
                self._store.deliveries_are_due.set()
                await asyncio.sleep(0.05)

    async def _has_work(self) -> bool:
        async with self._turn:
            if self._tasks.running:
                return True
            return float(await self._call("next_delivery_at") or math.inf) <= self._retries_until

    async def _start_due(self) -> NoReturn:
        scan_at = 0.0
        while True:
            with contextlib.suppress(*REDIS_ERRORS):
                async with self._turn:
                    if not self._config.is_fleet and time.monotonic() >= scan_at:
                        scan_at = time.monotonic() + _INTERVAL_S
                        await self._add_session_calls()
                    await self._take()
            await wait_for_event(self._store.deliveries_are_due, _INTERVAL_S)
            await asyncio.sleep(_GATHER_S)

    async def _add_session_calls(self) -> None:
        released = await asyncio.to_thread(self._session_calls.released)
        self._known_sessions &= released
        for name in released - self._known_sessions:
            try:
                delivery = await asyncio.to_thread(self._session_calls.read, name)
                await self._store.save_delivery(name, None, b"", delivery)
            except ValueError as error:  # its file is damaged, or its URL cannot be called
                log.warning("giving up the call of the session %s: %s", name, error)
                await asyncio.to_thread(self._session_calls.remove, name)
            else:
                self._known_sessions.add(name)

    async def _take(self) -> None:
        busy = collections.Counter(self._under_way.values())
        busy.update(receiver.partition(" ")[0] for receiver in self._under_way.values())
        limits = _MOST_UNDER_WAY - len(self._under_way), _PER_RECEIVER, _PER_ORIGIN
        pairs = (part for pair in busy.items() for part in pair)
        due_by = min(time.time(), self._retries_until)
        seen, taken = await self._call("take_deliveries", due_by, _LEASE_S, *limits, *pairs)
        for name, receiver, stored in taken:
            # One that is under way has got a new address. It is taken again after its lease.
            if name.decode() not in self._under_way:
                self._under_way[name.decode()] = receiver.decode()
                self._tasks.start(self._advance(name.decode(), stored))
        if seen == _RECEIVERS_AT_ONCE:
            self._store.deliveries_are_due.set()

    async def _renew_leases(self) -> NoReturn:
        while True:
            await asyncio.sleep(_LEASE_S / 5)
            renewals = (self._call("renew_delivery", *e, _LEASE_S) for e in self._under_way.items())
            await asyncio.gather(*renewals, return_exceptions=True)

    async def _advance(self, name: str, stored: bytes) -> None:
        """Make one attempt at a delivery, and store when the next one is due."""
        delivery, found = (
            decode_delivery(stored),
            await persistently(lambda: self._store.find(name)),
        )
        job = found.job if found else None
        if not (delivery and (target := delivery.next_target) and (job or delivery.notice)):
            self._log_limiter.warn("unreadable", f"giving up the unreadable delivery {name}")
            await persistently(lambda: self._call("drop_delivery", name))
            del self._under_way[name]
        else:
            result, due_at = await self._attempt(name, job, delivery, target), 0.0
            if (following := delivery.next_target) and following.tries:
                now, jitter = time.time(), random.random()
                due_at = now + retry_delay_s(following.tries, result.retry_after, now, jitter)
            if not (following or job):
                with contextlib.suppress(OSError):
                    await asyncio.to_thread(self._session_calls.remove, name)
            save = partial(self._store.save_delivery, name, job, stored, delivery, due_at)
            del self._under_way[name]  # or a renewal of its lease could follow the save
            await persistently(save)

    async def _attempt(
        self, name: str, job: Job | None, delivery: Delivery, target: Target
    ) -> AttemptResult:
        try:
            if target is not delivery.upload:
                result = await self._post(name, job, delivery, target)
            elif job and job.end and job.end.reply and job.state == "succeeded":
                pieces = self._files.read_result(job)
                body = joined(await anext(pieces, b""), pieces)
                result = await put_result(target, job.end.reply, body, self._config.allowed_hosts)
            else:  # the client could mistake an error message for the result
                target.state = "skipped"
                return AttemptResult()
        except SendError as error:
            result = AttemptResult(reason=str(error), unsent=error.unsent)
        except REDIS_ERRORS:
            result = AttemptResult(reason="the job's result cannot be read")
        record_attempt(delivery, target, result)
        if target.error:
            what = "giving up" if target.state == "failed" else "will repeat"
            message = f"{what} the delivery {name} to {_host_of(target)}: {target.error}"
            self._log_limiter.warn(what, message)
        return result

    async def _post(
        self, name: str, job: Job | None, delivery: Delivery, target: Target
    ) -> AttemptResult:
        body = await self._webhook_body(job, delivery) if job else (delivery.notice or "").encode()
        if not delivery.to_engine:
            message_id = f"{name}-{delivery.renewals}" if delivery.renewals else name
            return await post_webhook(target, message_id, body, self._config.allowed_hosts)
        engine_key = self._config.engine_key
        key = {"authorization": f"Bearer {engine_key}"} if engine_key else {}
        return await post_webhook(replace(target, headers=key), name, body, [_host_of(target)])

    async def _webhook_body(self, job: Job, delivery: Delivery) -> bytes:
        result = None
        if job.end and job.end.reply and job.end.reply.size <= SMALL_RESULT_BYTES:
            with contextlib.suppress(FileNotFoundError):
                result = b"".join([piece async for piece in self._files.read_result(job)])
        return webhook_body(job, delivery.upload, result)


def _host_of(target: Target) -> str:
    return read_url(target.url).raw_host or ""
