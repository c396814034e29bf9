"""A submission is checked, written to the storage, and only then added to Redis."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections.abc import Collection, Iterator
from functools import partial
from typing import NoReturn

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.http.errors import Cause, HttpError, malformed
from workergate.jobs.addresses import check_url, read_url
from workergate.jobs.delivery import Delivery, Target
from workergate.jobs.messages import Order, Report, Submission
from workergate.runtime.logs import LogLimiter
from workergate_jobs.blobs.interface import Content
from workergate_jobs.deliveries.headers import read_headers
from workergate_jobs.deliveries.signing import signing_key
from workergate_jobs.files import JobFiles, Record
from workergate_jobs.front import Front
from workergate_jobs.records import Job, failure
from workergate_jobs.script import persistently
from workergate_jobs.store import ANY, Found, Store

_log_limiter = LogLimiter(logging.getLogger(__name__))

_LONGEST_SECRET = 1024


class Submissions:
    def __init__(
        self,
        store: Store,
        files: JobFiles,
        front: Front,
        allowed_hosts: Collection[str],
        field_prefix: str,
    ) -> None:
        self._store = store
        self._files = files
        self._front = front
        self._refused: asyncio.Queue[Job] = asyncio.Queue()
        self._allowed_hosts = allowed_hosts
        self._field_prefix = field_prefix

    async def check(self, order: Order) -> Found | None:
        """Return the job that has the order's key, or None. Raise HttpError to refuse the order."""
        delivery = self._delivery(order)
        if found := await self._store.check(order):
            return await self._resubmit(order, found)
        if delivery:
            await self._check_addresses(delivery)
        return None

    async def submit(self, submission: Submission, payload: Content) -> Found:
        """Store a job whose order has been checked. After an HttpError, it will never run."""
        order, admission, now = submission.order, submission.admission, time.time()
        job = Job(
            id=secrets.token_hex(12),
            token=secrets.token_urlsafe(24),
            route=order.route,
            created_at=admission.entry.entered_at if admission.entry else now,
            deadline_at=now + order.deadline_s,
            size=order.size,
            team=order.team,
            model=admission.model,
            group=admission.group,
            key=order.key,
            contents=order.contents,
            entry=admission.entry,
            attempts=order.attempts or 0,
        )
        record = Record(job, self._delivery(order), admission.ticket)
        found = await self.store_new(record, order, payload)
        return found if found.job.id == job.id else await self._resubmit(order, found)

    async def store_new(self, record: Record, order: Order, payload: Content = b"") -> Found:
        """Store a job and return it, or return the earlier one that has its key."""
        job, found = record.job, None
        try:
            await self._files.save_record(record, payload)
            found = await self._store.add(job, record.delivery, order)
        except REDIS_ERRORS as error:
            raise cannot_store(error) from None
        finally:
            if found is None or found.job.id != job.id:
                self._refused.put_nowait(job)
                with contextlib.suppress(*REDIS_ERRORS):
                    await self._files.delete(job)
        return found

    async def withdraw_refused(self) -> NoReturn:
        """Take back the jobs that were refused, in case Redis or the storage has them after all."""
        while True:
            await persistently(partial(self._withdraw, await self._refused.get()))

    async def _withdraw(self, job: Job) -> None:
        await self._store.finish(job.id, ANY, failure("the job could not be stored"))
        await self._store.delete(job.id)
        await self._files.delete(job)
        if job.entry:  # the proxy may have given up waiting, and still count it as load
            await self._front.report(Report(ended={job.entry.id: "failed"}))

    async def _resubmit(self, order: Order, found: Found) -> Found:
        """Answer with the job that the key names, and store any new delivery addresses."""
        job, requested = found.job, self._delivery(order)
        if order.contents != job.contents:
            raise HttpError(Cause.KEY_IN_USE, "the key belongs to a job with another payload")
        while requested and (delivery := requested.after_resubmission(found.delivery)):
            await self._check_addresses(requested)
            if await self._store.save_delivery(job.id, job, found.stored_delivery, delivery):
                break
            if (current := await self._store.find(job.id)) is None:
                raise HttpError(Cause.CANNOT_STORE, "the job has just expired; submit it again")
            found = current
        return found

    def _delivery(self, order: Order) -> Delivery | None:
        """Return where the result is to go. `_check_addresses` says whether it may."""
        delivery = Delivery()
        with self._field("upload_headers"):
            headers = read_headers(order.upload_headers or {})
            if order.upload_url is not None:
                delivery.upload = Target(order.upload_url.strip(), headers=headers)
            elif headers:
                raise ValueError("they need an upload_url")
        if webhook := order.webhook:
            delivery.webhook = Target(webhook.url.strip(), webhook.secret)
            if webhook.secret is not None:
                with self._field("webhook.secret"):
                    if len(webhook.secret) > _LONGEST_SECRET:
                        raise ValueError(f"longer than {_LONGEST_SECRET} characters")
                    signing_key(webhook.secret)
        for name, target in _targets(delivery):
            with self._field(name):
                read_url(target.url)
        return delivery if delivery.next_target else None

    async def _check_addresses(self, delivery: Delivery) -> None:
        for name, target in _targets(delivery):
            with self._field(name):
                await check_url(target.url, self._allowed_hosts)

    @contextlib.contextmanager
    def _field(self, name: str) -> Iterator[None]:
        """Turn a ValueError into a 422 that names this field."""
        try:
            yield
        except ValueError as error:
            raise malformed({self._field_prefix + name: str(error)}) from None


def cannot_store(error: Exception) -> HttpError:
    """Return the 503. Only the log gets the whole error, which may name a private server."""
    _log_limiter.warn("store", f"Redis or the jobs' storage has failed: {error!s:.300}")
    why = getattr(error, "strerror", None) or "Redis or the storage is away"
    return HttpError(Cause.CANNOT_STORE, f"jobs cannot be stored or read: {why}")


def _targets(delivery: Delivery) -> list[tuple[str, Target]]:
    named = ("upload_url", delivery.upload), ("webhook.url", delivery.webhook)
    return [(name, target) for name, target in named if target]
