"""This module serves /jobs/get, /jobs/result and /jobs/cancel.

They need the job's token, and no ticket.
"""

import asyncio
import hmac
import time
from typing import Any

from aiohttp import web
from msgspec import Raw, Struct

from workergate.bus.events import Kind, Outcome
from workergate.http.context import RequestContext
from workergate.http.dispatch import Handler
from workergate.http.errors import Cause, HttpError
from workergate.jobs.records import JobResult, Target
from workergate.runtime.http_server import json_response
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.jobs.attempt import Dependencies
from workergate_proxy.jobs.runner import JobRunner
from workergate_proxy.jobs.store import JobEntry
from workergate_proxy.tickets.envelope import AnyTicket, parse_object
from workergate_proxy.tickets.verifier import Verifier

_PIECE_BYTES = 2**18
_TIME_TO_FETCH_S = 3  # a drain waits this long after a job's end, for its client to fetch it


class _JobCredentials(Struct):
    id: str
    token: str


class _OptionalEnvelope(Struct):
    """Vast's client wraps the credentials in `payload`. Other clients may send them bare."""

    payload: Raw = Raw()


class JobRoutes:
    def __init__(
        self, deps: Dependencies, runner: JobRunner, verifier: Verifier, readiness: Readiness
    ) -> None:
        self._deps = deps
        self._store = deps.store
        self._runner = runner
        self._verifier = verifier
        self._readiness = readiness
        self._downloads = 0

    @property
    def has_pending_fetches(self) -> bool:
        """Return whether a result is being fetched, or may be in a moment."""
        is_fresh = time.monotonic() - self._runner.last_ended_at < _TIME_TO_FETCH_S
        return is_fresh or self._downloads > 0

    def routes(self) -> dict[str, Handler]:
        return {"/jobs/get": self._get, "/jobs/result": self._result, "/jobs/cancel": self._cancel}

    async def _get(self, context: RequestContext) -> web.Response:
        return await self._describe(await self._authenticate(context))

    async def _cancel(self, context: RequestContext) -> web.Response:
        job_entry = await self._authenticate(context)
        self._runner.end(job_entry, JobResult("cancelled", time.time()))
        if job_entry.finishing:
            await asyncio.shield(job_entry.finishing)
        return await self._describe(job_entry)

    async def _result(self, context: RequestContext) -> web.StreamResponse:
        job_entry = await self._authenticate(context)
        job = job_entry.job
        if not (job.end and job.end.reply):
            when = "has no result" if job.end else "has no result yet"
            error = HttpError(Cause.NO_RESULT, f"the job {when}: its state is {job.state}")
            error.details = {"state": job.state}
            raise error
        reply = job.end.reply
        try:
            file = await asyncio.to_thread(self._store.folder.result_path(job.id).open, "rb")
        except OSError:
            raise _no_such_job() from None
        self._downloads += 1
        try:
            headers = [*reply.headers, ("Content-Length", str(reply.size))]
            await context.begin_stream(reply.status, headers)
            while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
                await context.response.write(piece)
            if file.tell() != reply.size:
                raise OSError
            await context.end_stream()
            self._deps.store.record_fetch(job_entry)
        except OSError:
            context.break_stream()
        finally:
            self._downloads -= 1
            file.close()
        return context.response

    async def _describe(self, job_entry: JobEntry) -> web.Response:
        job, progress = job_entry.job, await self._runner.progress(job_entry)
        end, delivery = job.end, None
        if end:
            delivery = await asyncio.to_thread(self._store.folder.delivery_of, job.id)
        reply = end.reply if end else None
        return json_response(
            {
                **job.summary(),
                "position": self._runner.position(job_entry),
                "progress": None if end else progress,
                "expires_at": self._store.expires_at(job),
                "result_status": reply and reply.status,
                "result_bytes": reply and reply.size,
                "upload": _delivery_status(delivery.upload if delivery else None),
                "webhook": _delivery_status(delivery.webhook if delivery else None),
            }
        )

    async def _authenticate(self, context: RequestContext) -> JobEntry:
        """Return the job that the body's id and token name, or raise HttpError."""
        with self._deps.body_budget.reserve() as reservation:
            body = await reservation.read(context.request)
            payload = parse_object(body, _OptionalEnvelope).payload
            credentials = parse_object(
                payload or body, _JobCredentials, "payload." if payload else ""
            )
            ticket = await self._verified_ticket(body, context) if payload else None
        job_entry = self._store.by_id.get(credentials.id.strip())
        is_authorised = job_entry and hmac.compare_digest(
            credentials.token.strip().encode(), job_entry.job.token.encode()
        )
        if ticket and not self._readiness.outbox_full:
            outcome = Outcome.SERVED if is_authorised else Outcome.CALLER_ERROR
            settle_without_load(self._deps.journal, ticket, job_entry, outcome)
        if not (job_entry and is_authorised):
            raise _no_such_job()
        return job_entry

    async def _verified_ticket(
        self, body: bytes | bytearray, context: RequestContext
    ) -> AnyTicket | None:
        """Return the call's ticket if it is valid. An invalid one is ignored and not accounted.

        These routes need no ticket, but Vast's client gets one for every call, and it has to be
        settled.
        """
        try:
            envelope, ticket = self._verifier.parse(body, context)
            if envelope.session_id is not None:
                return None
            self._verifier.redeem(await self._verifier.verify(envelope, ticket, context))
        except HttpError as error:
            if error.delay:
                await error.delay()
            return None
        return ticket


def settle_without_load(
    journal: Journal, ticket: AnyTicket, job_entry: JobEntry | None, outcome: Outcome
) -> None:
    """Account a call that did no work, so that the control plane learns that it has ended.

    The job's own ticket stays open. Vast's client sends that one again when it retries a
    submission.
    """
    index = ticket.request_idx
    if index is not None and not (job_entry and job_entry.job.entry.request_idx == index):
        now = time.time()
        journal.close(journal.open(Kind.REQUEST, index, 0.0, now), outcome, 0.0, 0.0, now)


def _delivery_status(target: Target | None) -> dict[str, Any] | None:
    if target is None:
        return None
    return {"state": target.state, "tries": target.tries, "error": target.error}


def _no_such_job() -> HttpError:
    return HttpError(Cause.NO_SUCH_JOB, "no job has that id and token here; it may have expired")
