"""The checks that a ticketed request passes, in the order in which they refuse.

Until its ticket is verified a request is not accounted, or anyone could raise the reported load,
and no hook sees its payload, which could take any amount of memory to decode.
"""

import time
from typing import NoReturn, cast

from aiohttp import web

from workergate.errors import PayloadError
from workergate.events import Kind
from workergate.routes import EngineRequest, LoadedRoute
from workergate.settings import Settings
from workergate.wire import OLD_PROTOCOL
from workergate_proxy.admission import Admission
from workergate_proxy.bodies import Bodies, out_of_buffer
from workergate_proxy.envelope import AnyTicket, Envelope, EnvelopeParser, Ticket, whole_ticket
from workergate_proxy.forwarding import Forwarder
from workergate_proxy.key_source import PublicKeySource
from workergate_proxy.listener import ClientConnection
from workergate_proxy.outbox import Outbox
from workergate_proxy.readiness import Readiness
from workergate_proxy.refusals import Cause, Refusal, malformed
from workergate_proxy.sessions import Session
from workergate_proxy.tickets import SignatureError, TicketChecker


class Gate:
    def __init__(
        self,
        settings: Settings,
        readiness: Readiness,
        admission: Admission,
        outbox: Outbox,
        forwarder: Forwarder,
    ) -> None:
        self.bodies = Bodies(settings)
        self.envelopes = EnvelopeParser(
            unsecured=settings.unsecured, max_ticket_bytes=settings.max_ticket_bytes
        )
        self.tickets = TicketChecker(
            settings.worker_url,
            outbox.used_tickets,
            accept_url_form=settings.protocol_version != OLD_PROTOCOL,
        )
        self.public_key = PublicKeySource(settings.report_addr, self.tickets.set_key)
        self.in_sessions: dict[ClientConnection, str] = {}  # who is being served, in which session
        self._readiness = readiness
        self._admission = admission
        self._journal = outbox.journal
        self._sessions = outbox.sessions
        self._forwarder = forwarder

    async def serve(self, route: LoadedRoute, request: web.BaseRequest) -> web.StreamResponse:
        client = cast(ClientConnection, request.protocol)
        body = await self.bodies.read(request)
        try:
            envelope, ticket = self.envelopes.parse(body)
            client.request_idx = ticket.request_idx
            if (session_id := envelope.session_id) is None:
                kind, session, mark = Kind.REQUEST, None, await self.verify(envelope, ticket)
            else:
                kind, session, mark = (
                    Kind.IN_SESSION,
                    await self._session_of(session_id, envelope, ticket),
                    None,
                )
        finally:
            self.bodies.discard(len(body))
        job = _prepare(route, envelope)
        self.tickets.spend(mark)
        if refusal := self._refusal(job.workload, len(body)):
            self.reject(refusal, kind, ticket, job.workload)

        if session:
            self._sessions.extend(session)
            self.in_sessions[client] = session.id
        entry = self._journal.open(kind, ticket.request_idx, job.workload, time.time())
        try:
            return await self._forwarder.forward(request, route, job, entry)
        finally:
            self.bodies.release(len(body))
            self.in_sessions.pop(client, None)

    async def verify(self, envelope: Envelope, ticket: AnyTicket) -> int | None:
        """Returns what to spend."""
        if not isinstance(ticket, Ticket):
            return None
        if self.tickets.key is None:
            raise self._readiness.refusal()
        try:
            return self.tickets.verify(ticket, envelope.auth_data)
        except SignatureError:
            if not await self.public_key.refetch():
                raise
        return self.tickets.verify(ticket, envelope.auth_data)

    def reject(self, refusal: Refusal, kind: Kind, ticket: AnyTicket, workload: float) -> NoReturn:
        if refusal.cause is not Cause.BOOKS_FULL:  # there is no room to note that one
            self._journal.reject(kind, ticket.request_idx, workload, time.time())
        raise refusal

    def _refusal(self, workload: float, body_size: int) -> Refusal | None:
        """If there is none, the body has been given its room."""
        score, journal = self._readiness.score, self._journal
        if not score:
            return self._readiness.refusal()
        if not self.bodies.keep(body_size):
            return out_of_buffer()
        now = time.monotonic()
        refusal = self._admission.refusal(workload, journal.in_flight, journal.load, score, now)
        if refusal:
            self.bodies.release(body_size)
        return refusal

    async def _session_of(self, session_id: str, envelope: Envelope, ticket: AnyTicket) -> Session:
        if session := self._sessions.get(session_id):
            if isinstance(ticket, Ticket) and (whole_ticket(envelope.auth_data) != session.ticket):
                raise Refusal(Cause.BAD_TICKET, "the ticket is not the one that opened the session")
            return session
        await self.verify(envelope, ticket)
        if not self._readiness.restored:  # the session may yet be found in Redis
            raise self._readiness.refusal()
        raise Refusal(Cause.SESSION_GONE, "the session has ended, or never existed")


def _prepare(route: LoadedRoute, envelope: Envelope) -> EngineRequest:
    try:
        return route.prepare(envelope.payload)
    except PayloadError as error:
        raise malformed({"payload": str(error)}) from None
