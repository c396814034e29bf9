"""The checks that a ticketed request passes, in the order in which they refuse."""

import time
from typing import cast

from aiohttp import web

from workergate.errors import PayloadError
from workergate.events import Kind
from workergate.routes import LoadedRoute
from workergate.settings import Settings
from workergate.wire import OLD_PROTOCOL
from workergate_proxy.admission import Admission
from workergate_proxy.bodies import Bodies, out_of_buffer
from workergate_proxy.envelope import (
    Envelope,
    EnvelopeParser,
    Ticket,
    UncheckedTicket,
    decode_whole,
)
from workergate_proxy.forwarding import Forwarder
from workergate_proxy.listener import ClientConnection
from workergate_proxy.outbox import Outbox
from workergate_proxy.public_key import PublicKeySource
from workergate_proxy.readiness import Readiness
from workergate_proxy.refusals import Cause, Refusal, malformed
from workergate_proxy.sessions import Session
from workergate_proxy.tickets import TicketChecker, TicketFault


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
        self._tickets = TicketChecker(
            settings.worker_url,
            outbox.used_tickets,
            accept_url_form=settings.protocol_version != OLD_PROTOCOL,
        )
        self.public_key = PublicKeySource(settings.report_addr, self._tickets.set_key)
        self.in_sessions: dict[ClientConnection, str] = {}  # who is being served, in which session
        self._readiness = readiness
        self._admission = admission
        self._journal = outbox.journal
        self._sessions = outbox.sessions
        self._forwarder = forwarder

    async def serve(self, route: LoadedRoute, request: web.BaseRequest) -> web.StreamResponse:
        body = await self.bodies.read(request)
        try:
            envelope, ticket = self.envelopes.parse(body)
            try:
                job = route.prepare(envelope.payload)
            except PayloadError as error:
                raise malformed({"payload": str(error)}).about(ticket.request_idx) from None
            if envelope.session_id is None:
                session, kind = None, Kind.REQUEST
                await self.verify(envelope, ticket, spend=True)
            else:
                session, kind = await self._session_of(envelope, ticket), Kind.IN_SESSION
        finally:
            self.bodies.discard(len(body))

        now, journal = time.time(), self._journal
        if refusal := self._refusal(job.workload, len(body)):
            raise self.reject(refusal, kind, ticket, job.workload)
        entry = journal.open(kind, ticket.request_idx, job.workload, now)
        if session:
            self._sessions.extend(session)
            self.in_sessions[cast(ClientConnection, request.protocol)] = session.id
        try:
            return await self._forwarder.forward(request, route, job, entry)
        except Refusal as failure:
            raise failure.about(ticket.request_idx) from None
        finally:
            self.bodies.release(len(body))
            if session:
                del self.in_sessions[cast(ClientConnection, request.protocol)]

    async def verify(
        self, envelope: Envelope, ticket: Ticket | UncheckedTicket, *, spend: bool
    ) -> None:
        """Nothing refused here is accounted: anyone could otherwise raise the reported load."""
        if isinstance(ticket, UncheckedTicket):
            return
        if self._tickets.key is None:
            raise self._readiness.refusal().about(ticket.request_idx)
        fault = self._tickets.check(ticket, envelope.auth_data, spend=spend)
        if fault is TicketFault.SIGNATURE and await self.public_key.refetch():
            fault = self._tickets.check(ticket, envelope.auth_data, spend=spend)
        if fault:
            raise Refusal(Cause.BAD_TICKET, fault.value).about(ticket.request_idx)

    def reject(
        self, refusal: Refusal, kind: Kind, ticket: Ticket | UncheckedTicket, workload: float
    ) -> Refusal:
        if refusal.cause is not Cause.BOOKS_FULL:  # there is no room to note that one
            self._journal.reject(kind, ticket.request_idx, workload, time.time())
        return refusal.about(ticket.request_idx)

    def _refusal(self, workload: float, body_size: int) -> Refusal | None:
        """If there is none, the body has been given its room."""
        score, journal = self._readiness.score, self._journal
        if not score:
            return self._readiness.refusal()
        if not self.bodies.keep(body_size):
            return out_of_buffer()
        now = time.monotonic()
        if refusal := self._admission.refusal(
            workload, journal.in_flight, journal.load, score, now
        ):
            self.bodies.release(body_size)
        return refusal

    async def _session_of(self, envelope: Envelope, ticket: Ticket | UncheckedTicket) -> Session:
        if session := self._sessions.get(envelope.session_id):
            if isinstance(ticket, Ticket) and (
                decode_whole(envelope.auth_data, "auth_data") != session.ticket
            ):
                message = "the ticket is not the one that opened this session"
                raise Refusal(Cause.BAD_TICKET, message).about(ticket.request_idx)
            return session
        await self.verify(envelope, ticket, spend=False)
        if not self._readiness.restored:  # the session may yet be found in Redis
            raise self._readiness.refusal().about(ticket.request_idx)
        message = "the session has ended, or never existed"
        raise Refusal(Cause.SESSION_GONE, message).about(ticket.request_idx)
