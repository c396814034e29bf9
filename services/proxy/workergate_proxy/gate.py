"""A request's path through the proxy, from its first byte to its one closing event.

Until its ticket is verified a request is not accounted, or anyone could raise the reported load,
and no hook sees its payload, which could take any amount of memory to decode.
"""

import asyncio
import time

from aiohttp import web

from workergate.bus.events import Kind, Outcome
from workergate.http.bodies import Bodies
from workergate.http.client import Client
from workergate.http.forwarding import header_lines, with_query
from workergate.http.refusals import Refusal
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.vast.additions import WILL_RETRY_HEADER
from workergate_proxy.admission.queue import Queues
from workergate_proxy.engine.exchange import Ending, Onward
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.sessions.routes import SessionRoutes, session_gone
from workergate_proxy.steps import Steps
from workergate_proxy.tickets.permissions import Permissions
from workergate_proxy.tickets.verifier import Verifier
from workergate_proxy.weighing.meter import Meter


class Gate:
    def __init__(
        self,
        *,
        bodies: Bodies,
        verifier: Verifier,
        permissions: Permissions,
        sessions: Sessions,
        session_routes: SessionRoutes,
        meter: Meter,
        queues: Queues,
        steps: Steps,
        engine_url: str,
    ) -> None:
        self._bodies = bodies
        self._verifier = verifier
        self._permissions = permissions
        self._sessions = sessions
        self._session_routes = session_routes
        self._meter = meter
        self._queues = queues.of
        self._steps = steps
        self._engine_url = engine_url

    async def serve(self, route: LoadedRoute, client: Client) -> web.StreamResponse:
        steps = self._steps
        with self._bodies.room() as room:
            # Read
            body = await room.read(client.request)
            envelope, ticket = self._verifier.parse(body, client)

            # Verify
            session, mark = None, None
            if envelope.session_id is None:
                mark = await self._verifier.verify(envelope, ticket, client)
            else:
                session = await self._session_routes.session_of(envelope, ticket, client)

            trail = client.trail
            trail.begin("worker", route.path, client.request)
            self._permissions.check(route.path, envelope.payload, ticket, in_session=bool(session))

            # Weigh
            request = await steps.prepare(route, envelope.payload, body, room, client.request)
            del envelope, body  # frees them, unless the request still needs them
            # None: its formula stands.
            tab = self._meter.weigh(route, request) if isinstance(request, EngineRequest) else None

            # Admit
            if session and not self._sessions.get(session.id):
                raise session_gone()
            self._verifier.spend(mark)
            kind = Kind.IN_SESSION if session else Kind.REQUEST
            request, entry = steps.admit(route, request, tab, kind, ticket, room, client)
            entered_at, started_at, ending = time.monotonic(), 0.0, Ending(Outcome.ERROR)
            if tab:
                self._meter.open(tab, entry, entered_at)
            if session:
                self._sessions.enter(session, client)

            try:
                # Wait
                trail.step("queue")
                queue = self._queues[route.spec.parallel]
                if not queue.take_if_free():
                    await queue.wait()

                # Exchange
                trail.step("engine", self._engine_url, route.engine_path)
                onward = Onward(
                    with_query(route.engine_path, client.request),
                    trail.header_lines(),
                    header_lines(client.request, route.spec.headers),
                    self._permissions.reply_watcher(route.path, ticket.team),
                )
                started_at = time.monotonic()
                ending = await steps.exchange(route, request, tab, queue, client, onward)
            except Refusal as refusal:  # the engine failed while the request waited
                ending = Ending(Outcome.REJECTED, refusal=refusal)
            except asyncio.CancelledError:
                ending = Ending(client.outcome_of_leaving(), left=True)
            finally:
                # Settle
                self._sessions.leave(client)
                if ending.outcome is not Outcome.SERVED:
                    _note_unserved(ending, client)
                steps.settle(route.path, entry, tab, ending, entered_at, started_at)
        if ending.left:
            raise asyncio.CancelledError
        if ending.refusal:
            raise ending.refusal
        return client.response


def _note_unserved(ending: Ending, client: Client) -> None:
    refused = ending.outcome is Outcome.REJECTED or ending.engine_status == 503
    if refused and WILL_RETRY_HEADER in client.request.headers:
        ending.outcome = Outcome.CANCELLED  # it was admitted, so it has to be closed
    elif ending.outcome is Outcome.ERROR:
        client.trail.note_failure()
