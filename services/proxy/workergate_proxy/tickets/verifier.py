"""Where a request's ticket is checked."""

import asyncio
import functools
import time
from typing import Any

from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError, retry_after
from workergate.settings import Settings
from workergate.vast.wire import OLD_PROTOCOL
from workergate_proxy.admission.readiness import Readiness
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

_PUBLIC_KEY = "the control plane's public key"


class Verifier:
    def __init__(self, settings: Settings, readiness: Readiness, used: ReplayCache) -> None:
        self._envelopes = EnvelopeParser(
            unsecured=settings.unsecured, max_ticket_bytes=settings.max_ticket_bytes
        )
        self._tickets = TicketChecker(
            settings.worker_url, used, accept_url_form=settings.protocol_version != OLD_PROTOCOL
        )
        self.public_key = PublicKeySource(settings, self._tickets.set_key)
        self._readiness = readiness
        self._auth_failures = AuthFailureLimiter()
        self._needs_key = not settings.unsecured
        self.redeem = self._tickets.redeem
        if self._needs_key:
            readiness.wait_for(_PUBLIC_KEY)

    async def fetch_public_key(self) -> None:
        """Fetch the key that verifies tickets. No request is admitted until it has come."""
        if self._needs_key:
            on_problem = functools.partial(self._readiness.record_problem, _PUBLIC_KEY)
            await self.public_key.fetch_until_it_works(on_problem)
            self._readiness.record_problem(_PUBLIC_KEY, "")
        await asyncio.Future()

    def parse(self, body: bytes | bytearray, context: RequestContext) -> tuple[Envelope, AnyTicket]:
        envelope, ticket = self._envelopes.parse(body)
        context.request_idx = ticket.request_idx
        return envelope, ticket

    async def verify(
        self, envelope: Envelope, ticket: AnyTicket, context: RequestContext
    ) -> int | None:
        """Returns what to `redeem`, once the request is known to be well formed."""
        if not isinstance(ticket, Ticket):
            return None
        if self._tickets.key is None:
            raise self._readiness.refusal()
        if self._tickets.recognises(ticket):
            return None
        if not context.is_authenticated and self._auth_failures.rests(context.address):
            raise HttpError(
                Cause.FORGERIES,
                "too many forged tickets have come from this address",
                retry_after(1),
            )
        if ticket.team and not self.public_key.is_routers:
            await self.public_key.refetch()  # the control plane may have been upgraded
        key = self._tickets.key
        try:
            return self._check(envelope, ticket, context)
        except SignatureError:
            await self.public_key.refetch()
            if self._tickets.key is key:
                raise
        return self._check(envelope, ticket, context)

    def has_lost_its_key(self, stored_ticket: Any) -> bool:
        match stored_ticket:
            case {"key_id": str(key_id), "reqnum": int(reqnum)}:
                return self.public_key.bulletin.has_removed(key_id, reqnum)
        return False

    def _check(self, envelope: Envelope, ticket: Ticket, context: RequestContext) -> int | None:
        began, context.is_authenticated = time.thread_time(), False
        try:
            nonce = self._tickets.verify(ticket, envelope.auth_data)
        except SignatureError as error:
            check_s = time.thread_time() - began
            error.delay = functools.partial(
                self._auth_failures.hold_answer, context.address, check_s
            )
            raise
        context.is_authenticated = True
        if self.public_key.bulletin.has_removed(ticket.key_id, ticket.reqnum):
            raise HttpError(Cause.BAD_TICKET, "the API key that got the ticket has been removed")
        return nonce
