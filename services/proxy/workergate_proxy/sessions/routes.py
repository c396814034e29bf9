"""This module serves the /session/ routes as Vast's client expects them, and expires sessions."""

import asyncio
import math
from typing import Annotated, Any, NoReturn

from aiohttp import web
from msgspec import Meta, Struct

from workergate.bus.events import Kind
from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError, malformed, retry_after
from workergate.http.fields import MAX_FIELD_BYTES, parse_object
from workergate.payloads.bounded_json import is_deeper_than
from workergate.profiles.schema import Profile
from workergate.runtime.http_server import json_response
from workergate.runtime.service import poll_until
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.sessions.registry import MAX_DEPTH, Session, SessionOptions, Sessions
from workergate_proxy.sessions.webhooks import SessionWebhooks
from workergate_proxy.tickets.envelope import (
    AnyTicket,
    Envelope,
    Ticket,
    declared_cost,
    decode_full_ticket,
)
from workergate_proxy.tickets.verifier import Verifier

_EXPIRY_CHECK_S = 0.5


class _SessionCredentials(Struct):
    """A client proves that a session is its own with the ticket that opened it."""

    session_id: Annotated[str, Meta(min_length=1)]
    session_auth: Any = None


class SessionRoutes:
    def __init__(
        self,
        profile: Profile,
        sessions: Sessions,
        body_budget: BodyBudget,
        verifier: Verifier,
        readiness: Readiness,
        journal: Journal,
        webhooks: SessionWebhooks,
    ) -> None:
        self.boot_began_at = 0.0  # the reporter publishes this
        self._profile = profile
        self._sessions = sessions
        self._body_budget = body_budget
        self._verifier = verifier
        self._readiness = readiness
        self._journal = journal
        self._webhooks = webhooks

    async def create(self, context: RequestContext) -> web.Response:
        with self._body_budget.reserve() as reservation:
            envelope, ticket = self._verifier.parse(
                await reservation.read(context.request), context
            )
            # The options stay in memory and in Redis for the session's whole life.
            if len(envelope.payload) > MAX_FIELD_BYTES:
                raise malformed({"payload": f"longer than {MAX_FIELD_BYTES} bytes"})
            options = parse_object(envelope.payload, SessionOptions, "payload.")
            full_ticket = decode_full_ticket(envelope.auth_data)
            nonce = await self._verifier.verify(envelope, ticket, context)
        if ticket.limited:  # the router sees none of a session's requests, so it cannot limit them
            message = "a team with a rate limit cannot open sessions; get a ticket for each request"
            raise HttpError(403, message, code="rate_limited_team")
        await self._check_options(options)
        self._verifier.redeem(nonce)
        if refusal := self._refusal():
            self._journal.record_refusal(
                refusal, Kind.SESSION, ticket.request_idx, declared_cost(ticket)
            )
            raise refusal
        session = self._sessions.create(
            full_ticket, ticket.request_idx, declared_cost(ticket), options
        )
        self._webhooks.register(session)
        return json_response({"session_id": session.id, "expiration": session.expires_at}, 201)

    async def get(self, context: RequestContext) -> web.Response:
        session = _existing(await self._authenticate(context))
        return json_response(
            {
                "session_id": session.id,
                "auth_data": session.ticket,
                "lifetime": session.terms.lifetime,
                "expiration": session.expires_at,
                "created_at": session.entry.entered_at,
                "on_close_route": session.terms.on_close_route,
                "on_close_payload": session.terms.on_close_payload,
            }
        )

    async def health(self, context: RequestContext) -> web.Response:
        return json_response({"ok": await self._authenticate(context) is not None})

    async def end(self, context: RequestContext) -> web.Response:
        session = _existing(await self._authenticate(context))
        await asyncio.wait([self._end(session)])
        return json_response({"ended": True, "removed_session": session.id})

    async def release(self, _: RequestContext) -> web.Response:
        """End all sessions. A program on this machine calls this when its work is done."""
        sessions = self._sessions.all()
        for session in sessions:
            self._end(session)
        if not sessions:
            return json_response({"released": False, "reason": "no active session"})
        return json_response({"released": True, "session_ids": [each.id for each in sessions]})

    async def session_of(
        self, envelope: Envelope, ticket: AnyTicket, context: RequestContext
    ) -> Session:
        """Return the session that a request names, or raise HttpError.

        The request must carry the ticket that opened the session, which was verified then.
        """
        if session := self._sessions.get(envelope.session_id or ""):
            if isinstance(ticket, Ticket) and (
                decode_full_ticket(envelope.auth_data) != session.ticket
            ):
                raise HttpError(
                    Cause.BAD_TICKET, "the ticket is not the one that opened the session"
                )
            return session
        await self._verifier.verify(envelope, ticket, context)
        if not self._readiness.restored:  # the session may yet be found in Redis
            raise self._readiness.refusal()
        raise session_gone()

    async def expire_sessions(self) -> NoReturn:
        await poll_until(lambda: self._readiness.restored, math.inf)
        await self._webhooks.send_left_over({session.id for session in self._sessions.all()})
        while True:
            await asyncio.sleep(_EXPIRY_CHECK_S)
            # Vast usually stops an instance by killing it, which leaves its sessions in Redis.
            for session in self._sessions.older_than(self.boot_began_at):
                self._end(session)
            in_use = set(self._sessions.in_use.values())
            for session in self._sessions.all():
                has_expired = self._sessions.seconds_left(session) <= 0 and session.id not in in_use
                if has_expired or self._verifier.is_revoked(session.ticket):
                    self._end(session)

    async def _check_options(self, options: SessionOptions) -> None:
        if is_deeper_than(options.on_close_payload, MAX_DEPTH):
            raise malformed({"payload.on_close_payload": f"nested deeper than {MAX_DEPTH} levels"})
        try:
            if options.on_close_route:
                await self._webhooks.check(options.on_close_route)
        except ValueError as error:
            raise malformed({"payload.on_close_route": str(error)}) from None

    def _refusal(self) -> HttpError | None:
        if not self._readiness.score:
            return self._readiness.refusal()
        sessions, limit = self._sessions.all(), self._profile.max_sessions
        if not limit or len(sessions) < limit:
            return None
        message = f"this worker holds its limit of {limit} sessions"
        return HttpError(
            Cause.TOO_MANY_SESSIONS,
            message,
            retry_after(min(map(self._sessions.seconds_left, sessions))),
        )

    async def _authenticate(self, context: RequestContext) -> Session | None:
        """Return the session that the body's credentials name, or None if there is none."""
        with self._body_budget.reserve() as reservation:
            credentials = parse_object(await reservation.read(context.request), _SessionCredentials)
        if not self._readiness.restored:
            raise self._readiness.refusal()
        session = self._sessions.get(credentials.session_id)
        if session and credentials.session_auth != session.ticket:
            raise HttpError(Cause.BAD_TICKET, "session_auth is not the ticket that opened it")
        return session

    def _end(self, session: Session) -> "asyncio.Task[None]":
        self._sessions.end(session)
        return self._webhooks.send(session, engine_is_up=self._readiness.engine_is_ready)


def session_gone() -> HttpError:
    return HttpError(Cause.SESSION_GONE, "the session has ended, or never existed")


def _existing(session: Session | None) -> Session:
    if session is None:
        raise HttpError(Cause.NO_SUCH_SESSION, "the session has ended, or never existed")
    return session
