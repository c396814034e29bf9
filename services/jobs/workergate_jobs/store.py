"""The store keeps the state of jobs in Redis. Every method may raise one of REDIS_ERRORS."""

import asyncio
import contextlib
import heapq
import math
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from workergate.bus.events import Opened
from workergate.http.errors import Cause, HttpError, retry_after
from workergate.jobs.addresses import read_url
from workergate.jobs.delivery import Delivery
from workergate.jobs.messages import Order, ServiceConfig
from workergate_jobs.records import End, Job, failure
from workergate_jobs.script import Script

ANY, QUEUED = "any", "queued"  # in place of a claim, these end a job that is in such a state

_SHARE_FOR_NEW_JOBS = 0.75  # the rest is for the results of accepted jobs
_JSON_FIELDS = ("entry", "end", "file", "batch", "line")
_UNLIMITED = 2**53


class Found(NamedTuple):
    job: Job
    position: int | None  # in its lane, where 1 is next
    stored_delivery: bytes  # or b""

    @property
    def delivery(self) -> Delivery | None:
        return decode_delivery(self.stored_delivery)


class Store:
    def __init__(self, script: Script, config: ServiceConfig) -> None:
        self.script = script
        self.keep_s = config.keep_s
        # These wake the parts that have work when a job has been added, or has ended.
        self.added_to: set[str] = set()  # lanes
        self.runner_is_due, self.chores_are_due, self.deliveries_are_due = (
            asyncio.Event() for _ in range(3)
        )
        self._call = script.call
        self._max_jobs, self._max_bytes = config.max_jobs, config.max_bytes
        # A worker's jobs never wait for room, because they are load and keep it from stopping.
        self.room_for_starts = config.max_bytes if config.is_fleet else _UNLIMITED
        self._holder = "this fleet" if config.is_fleet else "this worker"

    async def check(self, order: Order) -> Found | None:
        """Return the job that has the order's key, if any. Raise HttpError if there is no room."""
        reply = await self._call("check", order.key, order.team, order.size, *self._room(order))
        return self._found_or_refusal(reply, order.size) if reply else None

    async def add(self, job: Job, delivery: Delivery | None, order: Order | None = None) -> Found:
        """Add a job and return it, or return the earlier one that has its key.

        A job without an order was accepted before, so no limit applies to it.
        """
        room = self._room(order) if order else (_UNLIMITED, _UNLIMITED, 0)
        identity, pairs = (job.id, job.key, job.team, job.size), encode_job(job)
        reply = await self._call("add", *identity, *room, *_stored(delivery, job.team), *pairs)
        found = self._found_or_refusal(reply, job.size)
        if job.state == "queued":
            self.announce(job.lane)
        return found

    def announce(self, lane: str) -> None:
        """Tell the runner that a lane has a new job."""
        self.added_to.add(lane)
        self.runner_is_due.set()

    async def amend(self, job_id: str, keeper: str = "", **fields: object) -> bool:
        """Set fields of a file or a batch. Return False if it is gone, or has another keeper."""
        return bool(await self._call("amend", job_id, keeper, *_pairs(fields)))

    async def find(self, job_id: str) -> Found | None:
        reply = await self._call("describe", job_id)
        return decode_found(reply) if reply else None

    async def page(
        self, scopes: list[str], states: Iterable[str], start: float, most: int, *, rising: bool
    ) -> list[Found]:
        """Return the jobs that were created after `start` or, if not `rising`, before it."""
        names = (f"{state}:{scope}" for scope in scopes for state in states)
        by_state = await self._call("list", start, "inf" if rising else "-inf", most, *names)
        jobs = (
            (float(at), job_id.decode())
            for listed in by_state
            for job_id, at in zip(listed[::2], listed[1::2], strict=True)
        )
        first = (heapq.nsmallest if rising else heapq.nlargest)(most, jobs)
        found = await asyncio.gather(*(self.find(each) for _, each in first))
        return [each for each in found if each]

    async def open_batches(self) -> list[Job]:
        return list(map(decode_job, await self._call("open_batches")))

    async def claim(self, runner: str, claim: str, lane: str, most: int) -> list[Job]:
        claimed = await self._call("claim", runner, claim, lane, most, self.room_for_starts)
        return list(map(decode_job, claimed))

    async def beat(self, runner: str, lease_s: float) -> tuple[dict[str, str], set[str]]:
        """Return the claim of each job that the runner owns, and the lanes that have jobs."""
        owned, lanes = await self._call("beat", runner, lease_s)
        claims = {job_id.decode(): claim.decode() for job_id, claim in owned}
        return claims, {lane.decode() for lane in lanes}

    async def start(self, job: Job, worker: int | None) -> bool:
        where = "" if worker is None else worker
        return bool(await self._call("start", job.id, job.claim, job.starts, job.attempts, where))

    async def requeue(self, job: Job, *, keeps_claim: bool = False) -> None:
        counts = job.starts, job.refusals, job.size
        await self._call("requeue", job.id, job.claim, *counts, int(keeps_claim))

    async def grow(self, job: Job, result_bytes: int) -> bool:
        """Reserve room for so much of a job's result, and return whether it fits."""
        limits = self._max_jobs, self._max_bytes
        return bool(await self._call("grow", job.id, job.claim, job.size + result_bytes, *limits))

    async def count_events(self, job: Job) -> None:
        await self._call("count_events", job.id, job.claim, job.events)

    async def finish(self, job_id: str, claim: str, end: End) -> bool:
        """End a job. Return False if it had ended already, or if the claim no longer holds."""
        size, encoded = end.reply.size if end.reply else 0, msgspec.json.encode(end)
        ending = end.state, encoded, size, end.at + self.keep_s
        has_ended = await self._call("finish", job_id, claim, *ending)
        self._on_end()
        return bool(has_ended)

    async def fail_overdue(self, most: int) -> int:
        end = failure("the job expired: its deadline passed before it could start")
        encoded = msgspec.json.encode(end)
        count: int = await self._call("fail_overdue", most, encoded, end.at + self.keep_s)
        if count:
            self._on_end()
            self.runner_is_due.set()
        return count

    async def delete(self, job_id: str) -> None:
        """Delete a job that has ended."""
        await self._call("delete", job_id)
        self.chores_are_due.set()

    async def record_fetch(self, job_id: str) -> None:
        await self._call("record_fetch", job_id, self.keep_s)

    async def take_chores(self, most: int, lease_s: float) -> tuple[int, list[Found]]:
        """Return how many chores were due, and the jobs that are to be closed or removed."""
        count, taken = await self._call("take_chores", most, lease_s, self.keep_s)
        return count, [decode_found((fields, None, delivery)) for fields, delivery in taken]

    async def close(self, job_id: str) -> None:
        await self._call("close", job_id)

    async def remove(self, job_id: str) -> None:
        await self._call("remove", job_id)

    async def limit_spare(self, free_bytes: float) -> None:
        """Keep undelivered results to half of the space that would be free without them."""
        totals = decode_totals(await self._call("totals"))
        if (spare := totals.get("bytes-spare", 0)) > free_bytes:
            await self._call("evict", _UNLIMITED, totals.get("bytes", 0) + (spare + free_bytes) / 2)

    async def unsettled(self) -> list[tuple[Opened, str]]:
        """Return the entry and the state of each job that the accounts may still have open."""
        return [
            (msgspec.json.decode(entry, type=Opened), state.decode())
            for entry, state in await self._call("unsettled")
        ]

    async def unknown(self, job_ids: list[str]) -> list[str]:
        return [job_id.decode() for job_id in await self._call("unknown", *job_ids)]

    async def queued_with_webhook(self) -> list[str]:
        """Return their ids, the oldest first."""
        jobs = sorted(await self._call("queued_with_delivery"), key=lambda job: float(job[1]))
        return [job[0].decode() for job in jobs if (decode_delivery(job[2]) or Delivery()).webhook]

    async def save_delivery(
        self, name: str, job: Job | None, expected: bytes, delivery: Delivery, due_at: float = 0
    ) -> bool:
        """Store a delivery unless another has replaced `expected`. Return whether it is stored."""
        stored = _stored(delivery, job.team if job else "")
        arguments = name, int(job is not None), expected, *stored, due_at, self.keep_s
        is_saved = await self._call("save_delivery", *arguments)
        self.deliveries_are_due.set()
        return bool(is_saved)

    def _on_end(self) -> None:
        self.chores_are_due.set()
        self.deliveries_are_due.set()

    def _room(self, order: Order) -> tuple[int, float, int]:
        return self._max_jobs, _SHARE_FOR_NEW_JOBS * self._max_bytes, int(order.shares_room)

    def _found_or_refusal(self, reply: list[Any], size: int) -> Found:
        kind, detail = reply
        if kind == b"job":
            return decode_found(detail)
        if size > _SHARE_FOR_NEW_JOBS * self._max_bytes:
            raise HttpError(Cause.TOO_LARGE, "it is too large for JOB_STORAGE_MB")
        message = {
            b"jobs": f"{self._holder} holds its limit of {self._max_jobs} jobs (MAX_JOBS)",
            b"bytes": f"{self._holder}'s room for jobs is full (JOB_STORAGE_MB); delete the jobs "
            "and files that you have fetched",
            b"team": "your team's jobs take half of the room (MAX_JOBS, JOB_STORAGE_MB) that other "
            "teams have left; delete the jobs and files that you have fetched",
        }[kind]
        next_expiry_s = float(detail or math.inf) - time.time()
        raise HttpError(Cause.TOO_MANY_JOBS, message, retry_after(min(next_expiry_s, self.keep_s)))


def encode_job(job: Job) -> list[object]:
    return _pairs({"state": job.state} | msgspec.to_builtins(job))


def _pairs(fields: dict[str, Any]) -> list[object]:
    return [part for name, value in fields.items() for part in (name, _encoded(value))]


def decode_job(pairs: list[bytes]) -> Job:
    fields = {
        name: msgspec.json.decode(value) if name in _JSON_FIELDS else value.decode()
        for name, value in zip(map(bytes.decode, pairs[::2]), pairs[1::2], strict=True)
    }
    return msgspec.convert(fields, Job, strict=False)


def decode_found(reply: Any) -> Found:
    pairs, rank, delivery = reply
    return Found(decode_job(pairs), None if rank is None else rank + 1, delivery or b"")


def decode_totals(pairs: list[bytes]) -> dict[str, int]:
    return {name.decode(): int(n) for name, n in zip(pairs[::2], pairs[1::2], strict=True)}


def decode_delivery(stored: bytes) -> Delivery | None:
    with contextlib.suppress(ValueError):
        return msgspec.json.decode(stored, type=Delivery)
    return None


def _encoded(value: object) -> object:
    if isinstance(value, list | tuple | dict | msgspec.Struct):
        return msgspec.json.encode(value)
    return int(value) if isinstance(value, bool) else value


def _stored(delivery: Delivery | None, team: str) -> tuple[bytes, str, int]:
    if delivery is None:
        return b"", "", 0
    return msgspec.json.encode(delivery), _receiver(delivery, team), int(delivery.has_failed)


def _receiver(delivery: Delivery, team: str) -> str:
    """Return who gets the next attempt, as an origin, a space and the rest. It is "" at the end.

    One server may have several webhooks, but all of its uploads go to one store.
    """
    if (target := delivery.next_target) is None:
        return ""
    url = read_url(target.url)
    path = "" if target is delivery.upload else url.raw_path[:200]
    return f"{team.replace(' ', '_')}@{url.raw_host}:{url.port} {path}"
