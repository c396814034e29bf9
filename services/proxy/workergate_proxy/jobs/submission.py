"""/jobs/submit authenticates, prepares and admits a job like a request, and then stores it."""

import asyncio
import secrets
import time

from aiohttp import web
from msgspec.structs import replace

from workergate.bus.events import Kind, Outcome
from workergate.hooks import encode_json
from workergate.http.context import RequestContext
from workergate.http.dispatch import Handler
from workergate.http.errors import Cause, HttpError, malformed
from workergate.http.forwarding import refuse_query
from workergate.jobs.records import Delivery, Job
from workergate.profiles.routes import LoadedRoute
from workergate.runtime.files import Pieces
from workergate.runtime.http_server import json_response
from workergate.settings import Settings
from workergate.vast.extensions import new_job_id
from workergate_proxy.admitter import Admitter
from workergate_proxy.authenticator import Authenticator
from workergate_proxy.backends.exchange import ExchangeResult
from workergate_proxy.jobs.attempt import Dependencies
from workergate_proxy.jobs.request import check_addresses, read_job_request
from workergate_proxy.jobs.routes import settle_without_load
from workergate_proxy.jobs.runner import JobRunner
from workergate_proxy.jobs.store import JobEntry
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.tickets.envelope import AnyTicket


class Submissions:
    def __init__(
        self,
        deps: Dependencies,
        runner: JobRunner,
        authenticator: Authenticator,
        admitter: Admitter,
        sessions: Sessions,
        settings: Settings,
    ) -> None:
        self._deps = deps
        self._runner = runner
        self._authenticator = authenticator
        self._admitter = admitter
        self._sessions = sessions
        self._settings = settings

    def routes(self) -> dict[str, Handler]:
        return {"/jobs/submit": self._submit} if self._settings.max_jobs else {}

    async def _submit(self, context: RequestContext) -> web.Response:
        deps = self._deps
        with deps.body_budget.reserve() as reservation:
            # 1. Authenticate, and look for an earlier job with the same idempotency key.
            envelope, caller = await self._authenticator.authenticate(
                await reservation.read(context.request), context
            )
            ticket, session = caller.ticket, caller.session
            if session:
                ticket = replace(ticket, request_idx=None)  # the session's end settles it
            refuse_query(context.request)
            job_request = read_job_request(envelope.payload)
            route = self._route(job_request.route)
            context.trace.begin("worker", route.path, context.request)
            # The gateway has already put its caller's team into the key.
            idempotency_key, contents = job_request.digests("" if ticket.gateway else ticket.team)
            delivery = job_request.delivery()
            if job_entry := deps.store.by_idempotency_key.get(idempotency_key):
                self._authenticator.redeem(caller)
                return await self._resubmit(job_entry, contents, delivery, ticket)
            deps.permissions.check(
                route.path, job_request.payload, ticket, in_session=bool(session)
            )
            if delivery:
                await check_addresses(delivery, self._settings.job_allowed_hosts)

            # 2. Prepare. The job is stored as an ordinary request's envelope, plus its route.
            head = encode_json({"route": job_request.route, "auth_data": envelope.auth_data})
            stored = head[:-1], b',"payload":', memoryview(job_request.payload), b"}"
            size, body = sum(map(len, stored)), b""
            if self._settings.hosts_a_file:
                body = b"".join(stored)
            request = await deps.backend.prepare(
                route, job_request.payload, body, reservation, job_request.route
            )

            # 3. Admit. Nothing is awaited until the job is in the store, so that two submissions
            # with one idempotency key cannot both be admitted.
            self._authenticator.redeem(caller)
            if job_entry := deps.store.by_idempotency_key.get(idempotency_key):
                return await self._resubmit(job_entry, contents, delivery, ticket)
            request = deps.store.refusal(size) or request
            _, entry, _ = self._admitter.admit(
                route, request, Kind.JOB, ticket, reservation, context
            )
            if session:
                self._sessions.extend(session)

            # 4. Store the job in a task of its own, which goes on if the client disconnects.
            job = Job(
                id=new_job_id(self._settings.container_id),
                token=secrets.token_urlsafe(24),
                route=route.path,
                entry=entry,
                key=idempotency_key,
                contents=contents,
                has_webhook=job_request.webhook is not None,
            )
            deps.store.accept(job_entry := JobEntry(job, size, time.monotonic()))
            will_retry = context.gateway_will_retry
            job_entry.storing = deps.tasks.start(
                self._store(job_entry, stored, delivery, will_retry)
            )
            return await self._accept(job_entry)

    def _route(self, path: str) -> LoadedRoute:
        if route := self._deps.backend.find_route(path):
            return route
        raise malformed({"payload.route": "this worker does not serve it"})

    async def _resubmit(
        self, job_entry: JobEntry, contents: str, delivery: Delivery | None, ticket: AnyTicket
    ) -> web.Response:
        """Answer a resubmission with the job that its idempotency key already names."""
        outcome = Outcome.CALLER_ERROR
        try:
            if contents != job_entry.job.contents:
                raise HttpError(Cause.KEY_IN_USE, "the key belongs to a job with another payload")
            if delivery:
                await self._update_delivery(job_entry, delivery)
            outcome = Outcome.SERVED
        finally:
            settle_without_load(self._deps.journal, ticket, job_entry, outcome)
        return await self._accept(job_entry)

    async def _update_delivery(self, job_entry: JobEntry, requested: Delivery) -> None:
        """Check and store a resubmission's delivery URLs, if they bring anything new."""
        store = self._deps.store
        await _until_stored(job_entry)
        if requested.after_resubmission(
            await asyncio.to_thread(store.folder.delivery_of, job_entry.job.id)
        ):
            await check_addresses(requested, self._settings.job_allowed_hosts)
            storing = self._deps.tasks.start(store.update_delivery(job_entry, requested))
            if refusal := await asyncio.shield(storing):
                raise refusal

    async def _store(
        self, job_entry: JobEntry, request: Pieces, delivery: Delivery | None, will_retry: bool
    ) -> HttpError | None:
        refusal = await self._deps.store.store(job_entry, request, delivery)
        job_entry.storing = None
        if refusal is None:
            self._runner.add(job_entry)
        else:
            outcome = Outcome.CANCELLED if will_retry else Outcome.REJECTED
            tracked = self._deps.tracker.track(
                job_entry.job.route, job_entry.job.entry, None, job_entry.arrived_at
            )
            tracked.settle(ExchangeResult(outcome))
        return refusal

    async def _accept(self, job_entry: JobEntry) -> web.Response:
        """Answer 202 once the job is on disk."""
        await _until_stored(job_entry)
        access = {"token": job_entry.job.token, "url": self._settings.worker_url}
        position = {"position": self._runner.position(job_entry)}
        return json_response(job_entry.job.summary() | access | position, 202)


async def _until_stored(job_entry: JobEntry) -> None:
    if job_entry.storing and (refusal := await asyncio.shield(job_entry.storing)):
        raise refusal
