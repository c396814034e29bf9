"""This module serves /jobs/. A submission is authenticated, prepared and admitted like a request.

The other routes need the job's token, and no ticket.
"""

import asyncio
import contextlib
import functools
import time
import weakref

from aiohttp import web
from msgspec import Raw, Struct
from msgspec.structs import replace

from workergate.bus.events import Kind, Outcome
from workergate.http.bodies import BodyBudget, Reservation
from workergate.http.context import RequestContext
from workergate.http.dispatch import Handler
from workergate.http.errors import Cause, HttpError, malformed
from workergate.http.fields import parse_object
from workergate.http.forwarding import refuse_query
from workergate.jobs.link import Answer, JobLink, MayBeStoredError
from workergate.jobs.messages import Admission, Credentials, Order, no_such_job
from workergate.jobs.request import read_job_request
from workergate.profiles.routes import LoadedRoute
from workergate.runtime.http_server import json_response
from workergate.runtime.tasks import BackgroundTasks
from workergate.settings import Settings
from workergate.vast.extensions import PROGRESS_PATH
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.admitter import Admitter
from workergate_proxy.authenticator import Authenticator, Caller
from workergate_proxy.backends.engine import EngineBackend
from workergate_proxy.jobs.accounts import JobAccounts, OpenJob
from workergate_proxy.jobs.runs import JobRuns
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.tickets.envelope import AnyTicket
from workergate_proxy.tickets.permissions import Permissions
from workergate_proxy.tickets.verifier import Verifier


class _OptionalEnvelope(Struct):
    """Vast's client wraps the credentials in `payload`. Other clients may send them bare."""

    payload: Raw = Raw()


class _ProgressQuery(Struct):
    run: str


class JobRoutes:
    def __init__(
        self,
        *,
        settings: Settings,
        link: JobLink,
        accounts: JobAccounts,
        runs: JobRuns,
        body_budget: BodyBudget,
        verifier: Verifier,
        authenticator: Authenticator,
        permissions: Permissions,
        backend: EngineBackend,
        admitter: Admitter,
        sessions: Sessions,
        readiness: Readiness,
        journal: Journal,
        tasks: BackgroundTasks,
    ) -> None:
        self._settings = settings
        self._link = link
        self._accounts = accounts
        self._runs = runs
        self._body_budget = body_budget
        self._verifier = verifier
        self._authenticator = authenticator
        self._permissions = permissions
        self._backend = backend
        self._admitter = admitter
        self._sessions = sessions
        self._readiness = readiness
        self._journal = journal
        self._tasks = tasks
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()

    def routes(self) -> dict[str, Handler]:
        steps = "get", "result", "cancel", "delete"
        routes: dict[str, Handler] = {f"/jobs/{s}": functools.partial(self._ask, s) for s in steps}
        # Until a hosted file has declared its routes, a submission gets a request's 503.
        if self._settings.max_jobs and self._backend.routes:
            routes["/jobs/submit"] = self._submit
        return routes | {PROGRESS_PATH: self._progress}

    async def _submit(self, context: RequestContext) -> web.Response:
        with self._body_budget.reserve() as reservation:
            envelope, caller = await self._authenticator.authenticate(
                await reservation.read(context.request), context
            )
            if caller.session:  # the session's end settles its ticket
                caller.ticket = replace(caller.ticket, request_idx=None)
            refuse_query(context.request)
            job_request = read_job_request(envelope.payload, "payload.")
            if (route := self._backend.find_route(job_request.route)) is None:
                raise malformed({"payload.route": "this worker does not serve it"})
            context.trace.begin("worker", route.path, context.request)
            order = job_request.order(caller.ticket.team)
            if self._verifier.public_key.is_vast_key:  # its signature does not cover a team
                order.team = ""
            order.shares_room = bool(order.team and self._verifier.public_key.bulletin.shares)
            # Only a hosted file can read a job's ticket, so no other worker stores it.
            auth_data = bytes(envelope.auth_data) if self._settings.hosts_a_file else b""
            # Of two submissions with one key, only the first may be admitted.
            lock = self._locks.setdefault(order.key, asyncio.Lock()) if order.key else None
            async with lock or contextlib.nullcontext():
                answer = await self._admit(
                    job_request.payload, auth_data, order, route, caller, reservation, context
                )
        return json_response(await self._shown(answer) | {"url": self._settings.worker_url}, 202)

    async def _admit(
        self,
        payload: Raw,
        auth_data: bytes,
        order: Order,
        route: LoadedRoute,
        caller: Caller,
        reservation: Reservation,
        context: RequestContext,
    ) -> Answer:
        ticket = caller.ticket
        try:
            checked = await self._link.check(order)
        except HttpError as error:
            if error.cause is Cause.KEY_IN_USE:
                self._authenticator.redeem(caller)
                self._settle_without_load(ticket, None, Outcome.CALLER_ERROR)
            raise
        if isinstance(checked, dict):  # its key names an earlier job
            self._authenticator.redeem(caller)
            self._settle_without_load(ticket, checked, Outcome.SERVED)
            return checked

        self._permissions.check(route.path, payload, ticket, in_session=bool(caller.session))
        request = await self._runs.prepare(route, order.route, payload, auth_data, reservation)
        self._authenticator.redeem(caller)
        _, entry, _ = self._admitter.admit(
            route, checked or request, Kind.JOB, ticket, reservation, context
        )
        if caller.session:
            self._sessions.extend(caller.session)
        # This task goes on if the client disconnects.
        refused = Outcome.CANCELLED if context.gateway_will_retry else Outcome.REJECTED
        admission = Admission(group=self._runs.group_of(route), entry=entry, ticket=auth_data)
        storing = self._store(self._accounts.add(entry), order, admission, payload, refused)
        if isinstance(answer := await asyncio.shield(self._tasks.start(storing)), HttpError):
            raise answer
        return answer

    async def _store(
        self, job: OpenJob, order: Order, admission: Admission, payload: Raw, refused: Outcome
    ) -> Answer | HttpError:
        try:
            answer = await self._link.submit(order, admission, payload)
            if answer["internal"]["entry_id"] != job.entry.id:  # its key was taken after all
                self._accounts.refuse(job, Outcome.CANCELLED)
        except HttpError as error:
            if not isinstance(error, MayBeStoredError):  # the next service will say if it is
                self._accounts.refuse(job, refused)
            return error
        finally:
            self._accounts.release(job)
        return answer

    async def _ask(self, step: str, context: RequestContext) -> web.StreamResponse:
        with self._body_budget.reserve() as reservation:
            body = await reservation.read(context.request)
            payload = parse_object(body, _OptionalEnvelope).payload
            credentials = parse_object(payload or body, Credentials, "payload." if payload else "")
            ticket = await self._verified_ticket(body, context) if payload else None
            del body, payload
        answer = None
        try:
            if not self._link.is_wanted:  # a stranger must not make the service start
                raise no_such_job()
            if step != "result" or ticket:
                answer = await self._link.call("get" if step == "result" else step, credentials)
        finally:
            if ticket and not self._readiness.outbox_full:
                outcome = Outcome.SERVED if answer else Outcome.CALLER_ERROR
                self._settle_without_load(ticket, answer, outcome)
        if answer and step != "result":
            return json_response(await self._shown(answer))
        await self._link.relay_result(credentials, context)
        return context.response

    async def _progress(self, context: RequestContext) -> web.Response:
        with self._body_budget.reserve() as reservation:
            query = parse_object(await reservation.read(context.request), _ProgressQuery)
        return json_response({"progress": await self._backend.jobs.progress(query.run)})

    async def _shown(self, answer: Answer) -> Answer:
        """Return the service's answer for the client, with what only the proxy knows."""
        if run_id := answer.pop("internal")["run"]:
            answer["progress"] = await self._backend.jobs.progress(run_id) or answer["progress"]
        if answer.get("position") and (route := self._backend.find_route(answer["route"])):
            answer["position"] += self._runs.requests_before(route, answer["created_at"])
        return answer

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

    def _settle_without_load(self, ticket: AnyTicket, job: Answer | None, outcome: Outcome) -> None:
        """Account a call that did no work, so that the control plane learns that it has ended.

        The job's own ticket stays open. Vast's client sends that one again when it retries a
        submission.
        """
        index, journal, now = ticket.request_idx, self._journal, time.time()
        if index is not None and not (job and job["internal"]["request_idx"] == index):
            journal.close(journal.open(Kind.REQUEST, index, 0.0, now), outcome, 0.0, 0.0, now)
