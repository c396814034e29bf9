"""A request's path through the proxy, from its first byte to its one closing event.

Until its ticket is verified a request is not accounted, or anyone could raise the reported load,
and no hook sees its payload, which could take any amount of memory to decode.
"""

import asyncio
import time

from aiohttp import web

from workergate.bus.events import Kind, Outcome
from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.errors import HttpError
from workergate.http.forwarding import header_lines, with_query
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.vast.extensions import WILL_RETRY_HEADER
from workergate_proxy.admission.queue import Queues
from workergate_proxy.engine.exchange import ExchangeResult, Onward
from workergate_proxy.metering.meter import Meter
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.sessions.routes import SessionRoutes, session_gone
from workergate_proxy.steps import Steps
from workergate_proxy.tickets.permissions import Permissions
from workergate_proxy.tickets.verifier import Verifier


class Gate:
    def __init__(
        self,
        *,
        body_budget: BodyBudget,
        verifier: Verifier,
        permissions: Permissions,
        sessions: Sessions,
        session_routes: SessionRoutes,
        meter: Meter,
        queues: Queues,
        steps: Steps,
        engine_url: str,
    ) -> None:
        self._body_budget = body_budget
        self._verifier = verifier
        self._permissions = permissions
        self._sessions = sessions
        self._session_routes = session_routes
        self._meter = meter
        self._queues = queues.of
        self._steps = steps
        self._engine_url = engine_url

    async def serve(self, route: LoadedRoute, context: RequestContext) -> web.StreamResponse:
        steps = self._steps
        with self._body_budget.reserve() as reservation:
            # Read
            body = await reservation.read(context.request)
            envelope, ticket = self._verifier.parse(body, context)

            # Verify
            session, mark = None, None
            if envelope.session_id is None:
                mark = await self._verifier.verify(envelope, ticket, context)
            else:
                session = await self._session_routes.session_of(envelope, ticket, context)

            trace = context.trace
            trace.begin("worker", route.path, context.request)
            self._permissions.check(route.path, envelope.payload, ticket, in_session=bool(session))

            # Weigh
            request = await steps.prepare(
                route, envelope.payload, body, reservation, context.request
            )
            del envelope, body  # frees them, unless the request still needs them
            # None: its formula stands.
            tab = self._meter.weigh(route, request) if isinstance(request, EngineRequest) else None

            # Admit
            if session and not self._sessions.get(session.id):
                raise session_gone()
            self._verifier.spend(mark)
            kind = Kind.IN_SESSION if session else Kind.REQUEST
            request, entry = steps.admit(route, request, tab, kind, ticket, reservation, context)
            entered_at, started_at, ending = time.monotonic(), 0.0, ExchangeResult(Outcome.ERROR)
            if tab:
                self._meter.open(tab, entry, entered_at)
            if session:
                self._sessions.enter(session, context)

            try:
                # Wait
                trace.step("queue")
                queue = self._queues[route.spec.parallel]
                if not queue.take_if_free():
                    await queue.wait()

                # Exchange
                trace.step("engine", self._engine_url, route.engine_path)
                onward = Onward(
                    with_query(route.engine_path, context.request),
                    trace.header_lines(),
                    header_lines(context.request, route.spec.headers),
                    self._permissions.reply_watcher(route.path, ticket.team),
                )
                started_at = time.monotonic()
                ending = await steps.exchange(route, request, tab, queue, context, onward)
            except HttpError as refusal:  # the engine failed while the request waited
                ending = ExchangeResult(Outcome.REJECTED, refusal=refusal)
            except asyncio.CancelledError:
                ending = ExchangeResult(context.disconnect_outcome(), left=True)
            finally:
                # Settle
                self._sessions.leave(context)
                if ending.outcome is not Outcome.SERVED:
                    _note_unserved(ending, context)
                steps.settle(route.path, entry, tab, ending, entered_at, started_at)
        if ending.left:
            raise asyncio.CancelledError
        if ending.refusal:
            raise ending.refusal
        return context.response


def _note_unserved(ending: ExchangeResult, context: RequestContext) -> None:
    refused = ending.outcome is Outcome.REJECTED or ending.engine_status == 503
    if refused and WILL_RETRY_HEADER in context.request.headers:
        ending.outcome = Outcome.CANCELLED  # it was admitted, so it has to be closed
    elif ending.outcome is Outcome.ERROR:
        context.trace.record_failure()
