"""The /session/ routes, with the replies that Vast's client expects, and the end of sessions."""

import asyncio
import time
from typing import Annotated, Any, NoReturn, cast

from aiohttp import web
from msgspec import Meta, Struct

from workergate.events import Kind
from workergate.hooks import EngineCall
from workergate.routes import MAX_WORKLOAD
from workergate_proxy.envelope import parse_object, whole_ticket
from workergate_proxy.forwarding import Forwarder
from workergate_proxy.gate import Gate
from workergate_proxy.listener import ClientConnection
from workergate_proxy.readiness import Readiness
from workergate_proxy.refusals import Cause, Refusal, busy, json_response, malformed
from workergate_proxy.sessions import Session, Sessions, Terms

_MAX_TERMS_BYTES = 65_536  # they stay in memory and in Redis for the session's whole life
_EXPIRY_CHECK_S = 0.5


class _Claim(Struct):
    session_id: Annotated[str, Meta(min_length=1)]
    session_auth: Any = None


class SessionRoutes:
    def __init__(
        self,
        sessions: Sessions,
        max_sessions: int,
        gate: Gate,
        readiness: Readiness,
        forwarder: Forwarder,
    ) -> None:
        self._sessions = sessions
        self._max_sessions = max_sessions
        self._gate = gate
        self._readiness = readiness
        self._forwarder = forwarder

    async def create(self, request: web.BaseRequest) -> web.Response:
        body = await self._gate.bodies.read(request)
        try:
            envelope, ticket = self._gate.envelopes.parse(body)
            cast(ClientConnection, request.protocol).request_idx = ticket.request_idx
            if len(envelope.payload) > _MAX_TERMS_BYTES:
                raise malformed({"payload": f"longer than {_MAX_TERMS_BYTES} bytes"})
            terms = parse_object(envelope.payload, Terms, "payload.")
            given_ticket = whole_ticket(envelope.auth_data)
            self._gate.tickets.spend(await self._gate.verify(envelope, ticket))
        finally:
            self._gate.bodies.discard(len(body))
        now, cost = time.time(), min(max(float(ticket.cost), 0.0), MAX_WORKLOAD)
        if refusal := self._refusal(now):
            self._gate.reject(refusal, Kind.SESSION, ticket, cost)
        session = self._sessions.create(given_ticket, ticket.request_idx, cost, terms, now)
        return json_response({"session_id": session.id, "expiration": session.expires_at}, 201)

    async def get(self, request: web.BaseRequest) -> web.Response:
        session = _existing(await self._claimed(request))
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

    async def health(self, request: web.BaseRequest) -> web.Response:
        return json_response({"ok": await self._claimed(request) is not None})

    async def end(self, request: web.BaseRequest) -> web.Response:
        session = _existing(await self._claimed(request))
        if on_close := self._end(session):
            await asyncio.wait([on_close])
        return json_response({"ended": True, "removed_session": session.id})

    async def release(self, _: web.BaseRequest) -> web.Response:
        """For a program on this machine that has finished the work it was reserved for."""
        sessions = self._sessions.all()
        for session in sessions:
            self._end(session)
        if not sessions:
            return json_response({"released": False, "reason": "no active session"})
        return json_response({"released": True, "session_ids": [each.id for each in sessions]})

    async def expire_idle_sessions(self) -> NoReturn:
        while True:
            await asyncio.sleep(_EXPIRY_CHECK_S)
            in_use = set(self._gate.in_sessions.values())
            for session in self._sessions.all():
                if session.expires_at <= time.time() and session.id not in in_use:
                    self._end(session)

    def _refusal(self, now: float) -> Refusal | None:
        if not self._readiness.score:
            return self._readiness.refusal()
        sessions = self._sessions.all()
        if len(sessions) < self._max_sessions:
            return None
        first_expiry_s = min(session.expires_at for session in sessions) - now
        message = f"this worker holds its limit of {self._max_sessions} sessions"
        return busy(Cause.TOO_MANY_SESSIONS, message, first_expiry_s)

    async def _claimed(self, request: web.BaseRequest) -> Session | None:
        body = await self._gate.bodies.read(request)
        self._gate.bodies.discard(len(body))
        if len(body) > _MAX_TERMS_BYTES:
            raise malformed({"body": f"longer than {_MAX_TERMS_BYTES} bytes"})
        claim = parse_object(body, _Claim)
        if not self._readiness.restored:
            raise self._readiness.refusal()
        session = self._sessions.get(claim.session_id)
        if session and claim.session_auth != session.ticket:
            raise Refusal(Cause.BAD_TICKET, "session_auth is not the ticket that opened it")
        return session

    def _end(self, session: Session) -> "asyncio.Task[None] | None":
        self._sessions.end(session, time.time())
        for connection, session_id in list(self._gate.in_sessions.items()):
            if session_id == session.id:
                connection.socket_transport.abort()
        if session.terms.on_close_route is None:
            return None
        call = EngineCall(session.terms.on_close_route, session.on_close_body())
        return self._forwarder.tell_engine(call, session.entry.request_idx)


def _existing(session: Session | None) -> Session:
    if session is None:
        raise Refusal(Cause.NO_SUCH_SESSION, "the session has ended, or never existed")
    return session
