"""/jobs/submit: a request's path as far as its admission, and then to the disk."""

import asyncio
import secrets
import time
from collections.abc import Callable

from aiohttp import web
from msgspec.structs import replace

from workergate.bus.events import Kind, Outcome
from workergate.hooks import encode_json
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError, malformed
from workergate.http.forwarding import refuse_query
from workergate.jobs.records import Delivery, Job
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.runtime.files import Pieces
from workergate.runtime.http_server import json_response
from workergate.settings import Settings
from workergate.vast.extensions import WILL_RETRY_HEADER, new_job_id
from workergate_proxy.engine.exchange import ExchangeResult
from workergate_proxy.jobs.attempt import Means
from workergate_proxy.jobs.order import check_addresses, read_order
from workergate_proxy.jobs.routes import settle_without_load
from workergate_proxy.jobs.runner import Runner
from workergate_proxy.jobs.shelf import Held
from workergate_proxy.server.dispatch import Handler
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.sessions.routes import SessionRoutes, session_gone
from workergate_proxy.tickets.envelope import AnyTicket
from workergate_proxy.tickets.verifier import Verifier


class Submissions:
    def __init__(
        self,
        means: Means,
        runner: Runner,
        verifier: Verifier,
        sessions: Sessions,
        session_routes: SessionRoutes,
        find_route: Callable[[str], LoadedRoute | None],
        settings: Settings,
    ) -> None:
        self._means = means
        self._runner = runner
        self._verifier = verifier
        self._sessions = sessions
        self._session_routes = session_routes
        self._find_route = find_route
        self._settings = settings

    def routes(self) -> dict[str, Handler]:
        return {"/jobs/submit": self._submit} if self._settings.max_jobs else {}

    async def _submit(self, context: RequestContext) -> web.Response:
        means = self._means
        with means.body_budget.reserve() as reservation:
            # Read and verify
            envelope, ticket = self._verifier.parse(
                await reservation.read(context.request), context
            )
            session, mark = None, None
            if envelope.session_id is None:
                mark = await self._verifier.verify(envelope, ticket, context)
            else:
                session = await self._session_routes.session_of(envelope, ticket, context)
                ticket = replace(ticket, request_idx=None)  # the session's end settles it
            refuse_query(context.request)
            order = read_order(envelope.payload)
            route = self._route(order.route)
            context.trace.begin("worker", route.path, context.request)
            # The gateway has already put its caller's team into the key.
            key, contents = order.digests("" if ticket.gateway else ticket.team)
            delivery = order.delivery()
            if held := means.shelf.by_key.get(key):
                self._verifier.spend(mark)
                return await self._repeat(held, contents, delivery, ticket)
            means.permissions.check(route.path, order.payload, ticket, in_session=bool(session))
            if delivery:
                await check_addresses(delivery, self._settings.job_allowed_hosts)

            # Weigh. The stored request is the envelope of an ordinary one, and says its path.
            head = encode_json({"route": order.route, "auth_data": envelope.auth_data})
            stored = head[:-1], b',"payload":', memoryview(order.payload), b"}"
            size, body = sum(map(len, stored)), b""
            if self._settings.hosts_a_file:
                body = b"".join(stored)
            request = await means.steps.prepare(
                route, order.payload, body, reservation, order.route
            )
            tab = means.meter.weigh(route, request) if isinstance(request, EngineRequest) else None

            # Admit, with nothing awaited from here until it is on the shelf
            if session and not self._sessions.get(session.id):
                raise session_gone()
            self._verifier.spend(mark)
            if held := means.shelf.by_key.get(key):
                return await self._repeat(held, contents, delivery, ticket)
            request = means.shelf.refusal(size) or request
            _, entry = means.steps.admit(
                route, request, tab, Kind.JOB, ticket, reservation, context
            )
            if session:
                self._sessions.extend(session)

            # Store, whether or not the client waits for that
            job = Job(
                id=new_job_id(self._settings.container_id),
                token=secrets.token_urlsafe(24),
                route=route.path,
                entry=entry,
                key=key,
                contents=contents,
                has_webhook=order.webhook is not None,
            )
            means.shelf.accept(held := Held(job, size, time.monotonic()))
            will_retry = WILL_RETRY_HEADER in context.request.headers
            held.storing = means.tasks.start(self._store(held, stored, delivery, will_retry))
            return await self._accept(held)

    def _route(self, path: str) -> LoadedRoute:
        if route := self._find_route(path):
            return route
        raise malformed({"payload.route": "this worker does not serve it"})

    async def _repeat(
        self, held: Held, contents: str, delivery: Delivery | None, ticket: AnyTicket
    ) -> web.Response:
        outcome = Outcome.CALLER_ERROR
        try:
            if contents != held.job.contents:
                raise HttpError(Cause.KEY_IN_USE, "the key belongs to a job with another payload")
            if delivery:
                await self._readdress(held, delivery)
            outcome = Outcome.SERVED
        finally:
            settle_without_load(self._means.journal, ticket, held, outcome)
        return await self._accept(held)

    async def _readdress(self, held: Held, given: Delivery) -> None:
        """Take a repeat's addresses. A repeat that brings nothing new is not checked again."""
        shelf = self._means.shelf
        await _until_stored(held)
        if given.renewing(await asyncio.to_thread(shelf.folder.delivery_of, held.job.id)):
            await check_addresses(given, self._settings.job_allowed_hosts)
            storing = self._means.tasks.start(shelf.readdress(held, given))
            if refusal := await asyncio.shield(storing):
                raise refusal

    async def _store(
        self, held: Held, request: Pieces, delivery: Delivery | None, will_retry: bool
    ) -> HttpError | None:
        refusal = await self._means.shelf.store(held, request, delivery)
        held.storing = None
        if refusal is None:
            self._runner.add(held)
        else:
            job, ending = (
                held.job,
                ExchangeResult(Outcome.CANCELLED if will_retry else Outcome.REJECTED),
            )
            self._means.steps.settle(job.route, job.entry, None, ending, held.arrived_at, 0.0)
        return refusal

    async def _accept(self, held: Held) -> web.Response:
        await _until_stored(held)
        access = {"token": held.job.token, "url": self._settings.worker_url}
        position = {"position": self._runner.position(held)}
        return json_response(held.job.facts() | access | position, 202)


async def _until_stored(held: Held) -> None:
    if held.storing and (refusal := await asyncio.shield(held.storing)):
        raise refusal
