"""This is a request's path through the proxy: authenticate, prepare, admit, wait and send.

A request is not accounted until it is authenticated, or anyone could raise the reported load. Nor
does a hook see its payload before that, because decoding it could take any amount of memory.
"""

import asyncio

from aiohttp import web

from workergate.bus.events import Kind, Outcome
from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError
from workergate.http.forwarding import header_lines, with_query
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.vast.extensions import JOB_RUN_PREFIX, SPARE_HEADER, SpareTerms
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.spare import SpareRequest
from workergate_proxy.admitter import Admitter
from workergate_proxy.authenticator import Authenticator
from workergate_proxy.backends.engine import EngineBackend
from workergate_proxy.backends.exchange import ExchangeResult, Forwarding
from workergate_proxy.metering.billing import Billing
from workergate_proxy.metering.request_cost import RequestCost
from workergate_proxy.metering.tracking import TrackedRequest, Tracker
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.tickets.envelope import AnyTicket
from workergate_proxy.tickets.permissions import Permissions


class RequestHandler:
    def __init__(
        self,
        *,
        body_budget: BodyBudget,
        authenticator: Authenticator,
        permissions: Permissions,
        backend: EngineBackend,
        admitter: Admitter,
        tracker: Tracker,
        billing: Billing,
        sessions: Sessions,
        queues: Queues,
    ) -> None:
        self._body_budget = body_budget
        self._authenticator = authenticator
        self._permissions = permissions
        self._backend = backend
        self._admitter = admitter
        self._tracker = tracker
        self._billing = billing
        self._sessions = sessions
        self._queues = queues

    async def serve(self, route: LoadedRoute, context: RequestContext) -> web.StreamResponse:
        # The reservation counts the body's memory until the request ends.
        with self._body_budget.reserve() as reservation:
            # 1. Authenticate, by the ticket in the body.
            body = await reservation.read(context.request)
            envelope, caller = await self._authenticator.authenticate(body, context)
            ticket, session = caller.ticket, caller.session
            context.trace.begin("worker", route.path, context.request)
            self._permissions.check(route.path, envelope.payload, ticket, in_session=bool(session))

            # 2. Prepare the request that the engine will get.
            prepared = await self._backend.prepare(
                route, envelope.payload, body, reservation, context.request
            )
            del envelope, body  # this frees the body, unless `prepared` still needs it

            # 3. Admit the request, or refuse it. Either way a single-use ticket is used up.
            self._authenticator.redeem(caller)
            kind, spare = Kind.IN_SESSION if session else Kind.REQUEST, None
            if (terms := context.request.headers.get(SPARE_HEADER)) and not session:
                spare = SpareRequest(SpareTerms.from_header(terms), context.has_begun_reply)
                kind = Kind.REQUEST if spare.terms.load else Kind.SPARE
            request, entry, cost = self._admitter.admit(
                route, prepared, kind, ticket, reservation, context, is_live=not spare
            )

            # Leaving this block settles the request in the accounts, however it ends.
            # A spare request is metered only once it runs, because no other waits behind it.
            with self._tracker.track(route.path, entry, None if spare else cost) as tracked:
                if ticket.team and not ticket.gateway:
                    tracked.bill = self._billing.open(ticket.team, route, request, cost)
                if session:
                    self._sessions.enter(session, context)
                try:
                    result = await self._forward(
                        route, request, ticket, tracked, context, spare, cost
                    )
                finally:
                    self._sessions.leave(context)
                tracked.result = result

        if result.disconnected:
            # The cancellation was caught to settle the request. aiohttp still has to see it.
            raise asyncio.CancelledError
        if result.error:
            raise result.error
        return context.response

    async def _forward(
        self,
        route: LoadedRoute,
        request: EngineRequest,
        ticket: AnyTicket,
        tracked: TrackedRequest,
        context: RequestContext,
        spare: SpareRequest | None,
        cost: RequestCost | None,
    ) -> ExchangeResult:
        try:
            # 4. Wait for a slot at the engine.
            context.trace.step("queue")
            queue = self._queues.for_route(route.spec)
            if spare:
                release_slot = await queue.acquire_spare(spare)
                tracked.meter(cost)
            else:
                release_slot = await queue.acquire(ticket.team, from_gateway=ticket.gateway)

            # 5. Send the request, and relay the reply as it arrives.
            context.trace.step("engine", self._backend.url, route.engine_path)
            forwarding = Forwarding(
                with_query(route.engine_path, context.request),
                context.trace.header_lines(),
                header_lines(context.request, route.spec.headers),
                self._permissions.reply_observer(route.path, ticket.team),
                needs_usage=tracked.bill is not None,
            )
            tracked.start(release_slot)
            sending = self._backend.send(
                route, request, context, forwarding, tracked.stop, tracked.reply_stats
            )
            if (request_id := context.trace.request_id).startswith(JOB_RUN_PREFIX):
                with self._backend.jobs.following(request_id, route, request, forwarding, context):
                    result = await sending
            else:
                result = await sending
        except HttpError as error:  # the engine failed while the request waited
            result = ExchangeResult(Outcome.REJECTED, error=error)
        except asyncio.CancelledError:  # aiohttp cancels a handler whose client has left
            result = ExchangeResult(context.disconnect_outcome(), disconnected=True)

        if spare and spare.gave_way and result.disconnected:
            refusal = HttpError(Cause.GAVE_WAY, "the request was stopped for a live one")
            return ExchangeResult(Outcome.CANCELLED, error=refusal)
        was_refused = result.outcome is Outcome.REJECTED or result.engine_status == 503
        if was_refused and context.gateway_will_retry:
            # The gateway will try again, so this attempt must not count as rejected load.
            result.outcome = Outcome.CANCELLED
        elif result.outcome is Outcome.ERROR:
            context.trace.record_failure()
        return result
