"""Who a request is from: its envelope, its ticket's signature, and the session that it names."""

from workergate.settings import Settings
from workergate.wire import OLD_PROTOCOL
from workergate_proxy.client import Client
from workergate_proxy.envelope import (
    AnyTicket,
    Body,
    Envelope,
    EnvelopeParser,
    Ticket,
    whole_ticket,
)
from workergate_proxy.key_source import PublicKeySource
from workergate_proxy.readiness import Readiness
from workergate_proxy.refusals import Cause, Refusal
from workergate_proxy.replay import UsedTickets
from workergate_proxy.sessions import Session, Sessions
from workergate_proxy.tickets import SignatureError, TicketChecker


class Verifier:
    def __init__(
        self, settings: Settings, readiness: Readiness, used: UsedTickets, sessions: Sessions
    ) -> None:
        self._envelopes = EnvelopeParser(
            unsecured=settings.unsecured, max_ticket_bytes=settings.max_ticket_bytes
        )
        self._tickets = TicketChecker(
            settings.worker_url, used, accept_url_form=settings.protocol_version != OLD_PROTOCOL
        )
        self._public_key = PublicKeySource(settings.report_addr, self._tickets.set_key)
        self._readiness = readiness
        self._sessions = sessions
        self.fetch_public_key = self._public_key.fetch_until_it_works
        self.spend = self._tickets.spend

    def parse(self, body: Body, client: Client) -> tuple[Envelope, AnyTicket]:
        envelope, ticket = self._envelopes.parse(body)
        client.request_idx = ticket.request_idx
        return envelope, ticket

    async def verify(self, envelope: Envelope, ticket: AnyTicket) -> int | None:
        """Returns what to `spend`, once the request is known to be well formed."""
        if not isinstance(ticket, Ticket):
            return None
        if self._tickets.key is None:
            raise self._readiness.refusal()
        try:
            return self._tickets.verify(ticket, envelope.auth_data)
        except SignatureError:
            if not await self._public_key.refetch():
                raise
        return self._tickets.verify(ticket, envelope.auth_data)

    async def session_of(self, envelope: Envelope, ticket: AnyTicket) -> Session:
        """A request in a session shows the ticket that opened it, which was verified then."""
        if session := self._sessions.get(envelope.session_id or ""):
            if isinstance(ticket, Ticket) and (whole_ticket(envelope.auth_data) != session.ticket):
                raise Refusal(Cause.BAD_TICKET, "the ticket is not the one that opened the session")
            return session
        await self.verify(envelope, ticket)
        if not self._readiness.restored:  # the session may yet be found in Redis
            raise self._readiness.refusal()
        raise session_gone()


def session_gone() -> Refusal:
    return Refusal(Cause.SESSION_GONE, "the session has ended, or never existed")
