"""A request proves that it may be served: with a ticket, or as part of an open session."""

from msgspec import Struct

from workergate.http.context import RequestContext
from workergate_proxy.sessions.registry import Session, Sessions
from workergate_proxy.sessions.routes import SessionRoutes, session_gone
from workergate_proxy.tickets.envelope import AnyTicket, Envelope
from workergate_proxy.tickets.verifier import Verifier


class Caller(Struct, gc=False):
    ticket: AnyTicket
    session: Session | None = None
    nonce: int | None = None  # identifies a ticket that may be used only once


class Authenticator:
    def __init__(
        self, verifier: Verifier, sessions: Sessions, session_routes: SessionRoutes
    ) -> None:
        self._verifier = verifier
        self._sessions = sessions
        self._session_routes = session_routes

    async def authenticate(
        self, body: bytes | bytearray, context: RequestContext
    ) -> tuple[Envelope, Caller]:
        """Split the body into ticket and payload, and check the ticket. Raise HttpError if bad."""
        envelope, ticket = self._verifier.parse(body, context)
        if envelope.session_id is None:
            nonce = await self._verifier.verify(envelope, ticket, context)
            return envelope, Caller(ticket, None, nonce)
        session = await self._session_routes.session_of(envelope, ticket, context)
        return envelope, Caller(ticket, session)

    def redeem(self, caller: Caller) -> None:
        """Use up a single-use ticket. Raise HttpError if it is a replay, or the session has ended.

        This is the only check for a replay. It comes after the payload's checks, so that a
        malformed request does not cost its ticket.
        """
        if caller.session and not self._sessions.get(caller.session.id):
            raise session_gone()
        self._verifier.redeem(caller.nonce)
