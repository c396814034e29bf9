"""The verifier parses and checks a request's ticket, with the control plane's current key."""

import asyncio
import functools
import time
from typing import Any

from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError
from workergate.settings import Settings
from workergate.vast.wire import OLD_PROTOCOL
from workergate_proxy.admission.readiness import PUBLIC_KEY, Readiness
from workergate_proxy.tickets.auth_failures import AuthFailureLimiter
from workergate_proxy.tickets.checker import SignatureError, TicketChecker
from workergate_proxy.tickets.envelope import (
    AnyTicket,
    Envelope,
    EnvelopeParser,
    Ticket,
)
from workergate_proxy.tickets.key_source import PublicKeySource
from workergate_proxy.tickets.replay import ReplayCache

# A rate limit counts a ticket when it is issued, so a team must not be able to save tickets up.
_LIMITED_TICKET_LASTS_S = 60


class Verifier:
    def __init__(self, settings: Settings, readiness: Readiness, replay_cache: ReplayCache) -> None:
        self._envelopes = EnvelopeParser(
            unsecured=settings.unsecured, max_ticket_bytes=settings.max_ticket_bytes
        )
        self._checker = TicketChecker(
            settings.worker_url,
            replay_cache,
            accept_url_signed=settings.protocol_version != OLD_PROTOCOL,
        )
        self.public_key = PublicKeySource(settings, self._checker.set_key)
        self._readiness = readiness
        self._auth_failures = AuthFailureLimiter()
        self.redeem = self._checker.redeem

    async def fetch_public_key(self) -> None:
        """Fetch the key that verifies tickets. No request is admitted until it has come."""
        if PUBLIC_KEY in self._readiness.missing:
            on_problem = functools.partial(self._readiness.record_problem, PUBLIC_KEY)
            await self.public_key.fetch_until_it_works(on_problem)
            self._readiness.record_problem(PUBLIC_KEY, "")
        await asyncio.Future()

    def parse(self, body: bytes | bytearray, context: RequestContext) -> tuple[Envelope, AnyTicket]:
        envelope, ticket = self._envelopes.parse(body)
        context.request_idx = ticket.request_idx
        return envelope, ticket

    async def verify(
        self, envelope: Envelope, ticket: AnyTicket, context: RequestContext
    ) -> int | None:
        """Check the ticket, or raise HttpError. Return its nonce if it is a single-use one.

        The caller passes the nonce to `redeem` once the request is known to be well formed.
        """
        if not isinstance(ticket, Ticket):  # under UNSECURED, tickets are not checked
            return None
        if self._checker.key is None:
            raise self._readiness.refusal()
        if self._checker.is_cached(ticket):
            return None
        if not context.connection.last_signature_was_valid and self._auth_failures.is_blocked(
            context.address
        ):
            raise HttpError(Cause.FORGERIES, "too many forged tickets have come from this address")
        if ticket.team and not self.public_key.is_router_key:
            # Only our router names teams, so the control plane may have been upgraded.
            await self.public_key.refetch()
        key = self._checker.key
        try:
            return self._check_signature(envelope, ticket, context)
        except SignatureError:  # the control plane may have a new key
            await self.public_key.refetch()
            if self._checker.key is key:
                raise
        return self._check_signature(envelope, ticket, context)

    def is_revoked(self, stored_ticket: Any) -> bool:
        """Return whether the API key that obtained this ticket has since been removed."""
        match stored_ticket:
            case {"key_id": str(key_id), "reqnum": int(reqnum)}:
                return self.public_key.bulletin.has_removed(key_id, reqnum)
        return False

    def _check_signature(
        self, envelope: Envelope, ticket: Ticket, context: RequestContext
    ) -> int | None:
        began, context.connection.last_signature_was_valid = time.thread_time(), False
        try:
            nonce = self._checker.verify(ticket, envelope.auth_data)
        except SignatureError as error:
            check_s = time.thread_time() - began
            error.delay = functools.partial(
                self._auth_failures.delay_reply, context.address, check_s
            )
            raise
        context.connection.last_signature_was_valid = True
        if self.public_key.bulletin.has_removed(ticket.key_id, ticket.reqnum):
            raise HttpError(Cause.BAD_TICKET, "the API key that got the ticket has been removed")
        is_counted = ticket.limited and not ticket.gateway
        if is_counted and self.public_key.bulletin.age_s(ticket.reqnum) > _LIMITED_TICKET_LASTS_S:
            raise HttpError(Cause.BAD_TICKET, "the ticket has expired; ask /route/ for a new one")
        return nonce
