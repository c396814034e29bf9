"""A request's path through the proxy, from its first byte to its one closing event.

Until its ticket is verified a request is not accounted, or anyone could raise the reported load,
and no hook sees its payload, which could take any amount of memory to decode.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable
from functools import partial
from typing import NoReturn

from aiohttp import web

from workergate.bus.events import Kind, Opened, Outcome
from workergate.errors import PayloadError
from workergate.http.bodies import Bodies, Room, out_of_buffer
from workergate.http.client import Client
from workergate.http.refusals import Cause, Refusal, malformed
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.vast.additions import WILL_RETRY_HEADER
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.queue import Queues, RequestQueue
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.admission.rules import Admission
from workergate_proxy.engine.exchange import Ending, Exchanges
from workergate_proxy.engine.hook_threads import HookThreads
from workergate_proxy.engine.hosted_file import HostedFile
from workergate_proxy.sessions.registry import Sessions
from workergate_proxy.sessions.routes import SessionRoutes, session_gone
from workergate_proxy.tickets.envelope import AnyTicket, Envelope, cost_of
from workergate_proxy.tickets.verifier import Verifier
from workergate_proxy.weighing.meter import Meter
from workergate_proxy.weighing.tab import Tab

log = logging.getLogger(__name__)

_WORTH_A_THREAD_BYTES = 200_000
_COPIES_WHILE_DECODING = 2


class Gate:
    def __init__(
        self,
        *,
        bodies: Bodies,
        verifier: Verifier,
        sessions: Sessions,
        session_routes: SessionRoutes,
        hooks: HookThreads,
        file: HostedFile | None,
        meter: Meter,
        readiness: Readiness,
        admission: Admission,
        queues: Queues,
        exchanges: Exchanges,
        journal: Journal,
    ) -> None:
        self._bodies = bodies
        self._verifier = verifier
        self._sessions = sessions
        self._session_routes = session_routes
        self._hooks = hooks
        self._file = file
        self._meter = meter
        self._readiness = readiness
        self._admission = admission
        self._queues = queues.of
        self._exchanges = exchanges
        self._journal = journal
        self._log_each = log.isEnabledFor(logging.DEBUG)

    async def serve(self, route: LoadedRoute, client: Client) -> web.StreamResponse:
        with self._bodies.room() as room:
            # Read
            body = await room.read(client.request)
            envelope, ticket = self._verifier.parse(body, client)

            # Verify
            if envelope.session_id is None:
                session, mark = None, await self._verifier.verify(envelope, ticket, client)
            else:
                session, mark = (
                    await self._session_routes.session_of(envelope, ticket, client),
                    None,
                )

            trail = client.trail
            trail.begin("worker", route.path)

            # Weigh
            job = await self._prepare(route, envelope, body, room, client)
            del envelope, body  # frees them, unless the job still needs them
            # None: its formula stands.
            tab = self._meter.weigh(route, job) if isinstance(job, EngineRequest) else None

            # Admit
            if session and not self._sessions.get(session.id):
                raise session_gone()
            self._verifier.spend(mark)
            kind = Kind.IN_SESSION if session else Kind.REQUEST
            job, entry = self._admit(route, job, tab, kind, ticket, room, client)
            if session:
                self._sessions.enter(session, client)

            entered_at, started_at, ending = time.monotonic(), 0.0, Ending(Outcome.ERROR)
            try:
                # Wait
                trail.step("queue")
                queue = self._queues[route.spec.parallel]
                if not queue.take_if_free():
                    await queue.wait()

                # Exchange
                trail.step("engine")
                started_at = time.monotonic()
                ending = await self._exchange(route, job, tab, queue, client, started_at)
            except Refusal as refusal:  # the engine failed while the request waited
                ending = Ending(Outcome.REJECTED, refusal=refusal)
            except asyncio.CancelledError:
                ending = Ending(client.outcome_of_leaving(), left=True)
            finally:
                # Settle
                self._sessions.leave(client)
                self._settle(route, entry, tab, ending, client, entered_at, started_at)
        if ending.left:
            raise asyncio.CancelledError
        if ending.refusal:
            raise ending.refusal
        return client.response

    async def _prepare(
        self,
        route: LoadedRoute,
        envelope: Envelope,
        body: bytes | bytearray,
        room: Room,
        client: Client,
    ) -> EngineRequest | Refusal:
        """Raises the refusal of a bad payload. Returns one that is to be accounted as demand."""
        payload = envelope.payload
        try:
            if self._file and route.path in self._file.steps:
                if not self._readiness.score:
                    return self._readiness.refusal()
                return await self._file.prepare(route.path, payload, body, client)
            if not route.prepares_at_once:
                return await route.prepared(payload)
            if not route.spec.parse_in_thread or len(payload) < _WORTH_A_THREAD_BYTES:
                return route.prepare(payload)
            async with self._hooks.one_at_a_time():
                if not room.grow(_COPIES_WHILE_DECODING * len(payload)):
                    return out_of_buffer()
                return await self._hooks.run(lambda: route.prepare(payload))
        except PayloadError as error:
            raise malformed({"payload": str(error)}) from None
        except Refusal as refusal:
            if refusal.cause is not Cause.NOT_READY:
                raise
            return refusal

    def _admit(
        self,
        route: LoadedRoute,
        job: EngineRequest | Refusal,
        tab: Tab | None,
        kind: Kind,
        ticket: AnyTicket,
        room: Room,
        client: Client,
    ) -> tuple[EngineRequest, Opened]:
        score, journal, index = self._readiness.score, self._journal, ticket.request_idx
        if isinstance(job, Refusal):
            self._refuse(job, client, kind, index, cost_of(ticket))
        workload = tab.workload if tab else job.workload
        if not score:
            self._refuse(self._readiness.refusal(), client, kind, index, workload)
        if not room.keep(job.keeps_original * room.body_bytes + job.copied_bytes):
            self._refuse(out_of_buffer(), client, kind, index, workload)
        now = time.monotonic()
        late_by_s = self._meter.late_by_s(tab, now) if tab else 0
        if refusal := self._admission.refusal(
            workload, journal.in_flight, journal.load, score, now, late_by_s, route.max_queue_time
        ):
            self._refuse(refusal, client, kind, index, workload)
        entry = journal.open(kind, index, workload, time.time())
        if tab:
            self._meter.open(tab, entry, now)
        return job, entry

    def _refuse(
        self, refusal: Refusal, client: Client, kind: Kind, index: int | None, workload: float
    ) -> NoReturn:
        if WILL_RETRY_HEADER in client.request.headers:
            raise refusal
        self._journal.refuse(refusal, kind, index, workload)

    def _exchange(
        self,
        route: LoadedRoute,
        job: EngineRequest,
        tab: Tab | None,
        queue: RequestQueue,
        client: Client,
        now: float,
    ) -> Awaitable[Ending]:
        headers = client.trail.header_lines()
        if tab is None:
            return self._exchanges.run(route, job, client, queue.release, headers)

        def on_engine_free() -> None:
            self._meter.stop(tab, time.monotonic())
            queue.release()

        self._meter.start(tab, now)
        return self._exchanges.run(route, job, client, on_engine_free, headers, tab.tally)

    def _settle(
        self,
        route: LoadedRoute,
        entry: Opened,
        tab: Tab | None,
        ending: Ending,
        client: Client,
        entered_at: float,
        started_at: float,
    ) -> None:
        if ending.outcome is not Outcome.SERVED:
            refused = ending.outcome is Outcome.REJECTED or ending.engine_status == 503
            if refused and WILL_RETRY_HEADER in client.request.headers:
                ending.outcome = Outcome.CANCELLED  # it was admitted, so it has to be closed
            elif ending.outcome is Outcome.ERROR:
                client.trail.note_failure()
        # The accounts hold epoch times, but durations must not change when the clock is set.
        epoch, now = entry.entered_at - entered_at, time.monotonic()
        self._journal.close(
            entry,
            ending.outcome,
            started_at and max(epoch + started_at, entry.entered_at),
            ending.first_byte_at and epoch + ending.first_byte_at,
            epoch + now,
            partial(self._meter.settle, tab, ending, now) if tab else None,
        )
        if self._log_each:
            about = {"request_idx": entry.request_idx}
            log.debug("%s ended: %s", route.path, ending.outcome.name.lower(), extra=about)
