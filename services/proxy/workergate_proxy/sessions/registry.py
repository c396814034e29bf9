"""The registry holds the open sessions. Each is one entry in the accounts until it ends."""

import logging
import secrets
import time
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from redis.asyncio.client import Pipeline

from workergate.bus.events import Kind, Opened, Outcome
from workergate.bus.redis_bus import RedisBus
from workergate.hooks import encode_json
from workergate.http.context import RequestContext
from workergate.payloads.bounded_json import decode_value, is_deeper_than
from workergate_proxy.accounting.journal import Journal

log = logging.getLogger(__name__)

MAX_DEPTH = 100


class SessionOptions(Struct):
    """This is the payload of /session/create."""

    lifetime: Annotated[float, Meta(ge=0, le=1e9)] = 60.0
    on_close_route: str | None = None
    on_close_payload: Any = None


class Session(Struct):
    """A session is stored as JSON, so a new field needs a default."""

    id: str
    ticket: Any
    terms: SessionOptions
    expires_at: float
    entry: Opened
    notice_is_stored: bool = False  # the webhook for `on_close_route` was put on disk

    def on_close_body(self) -> dict[str, Any]:
        payload = self.terms.on_close_payload
        if not isinstance(payload, dict):
            payload = {} if payload is None else {"payload": payload}
        return {"session_id": self.id} | payload


class Sessions:
    def __init__(self, journal: Journal) -> None:
        # This maps each open request to its session's id.
        self.in_use: dict[RequestContext, str] = {}
        self._unsaved = False
        self._journal = journal
        self._by_id: dict[str, Session] = {}
        self._deadlines: dict[str, float] = {}  # `expires_at`, on the monotonic clock
        self._restored: set[str] = set()
        self._unreadable: list[bytes] = []

    def get(self, session_id: str) -> Session | None:
        return self._by_id.get(session_id)

    def all(self) -> list[Session]:
        return list(self._by_id.values())

    def seconds_left(self, session: Session) -> float:
        return self._deadlines[session.id] - time.monotonic()

    def older_than(self, boot_began_at: float) -> list[Session]:
        """Return the restored sessions that were opened before this boot began."""
        restored = (session for session in self.all() if session.id in self._restored)
        return [session for session in restored if session.entry.entered_at < boot_began_at]

    def create(
        self, ticket: Any, request_idx: int | None, cost: float, options: SessionOptions
    ) -> Session:
        now = time.time()
        entry = self._journal.open(Kind.SESSION, request_idx, cost, now)
        session = Session(secrets.token_hex(12), ticket, options, now + options.lifetime, entry)
        self._add(session)
        return session

    def enter(self, session: Session, context: RequestContext) -> None:
        """Attach a request to its session, which is extended and cannot expire until `leave`."""
        self.in_use[context] = session.id
        self.extend(session)

    def extend(self, session: Session) -> None:
        session.expires_at += session.terms.lifetime
        self._deadlines[session.id] += session.terms.lifetime
        self._unsaved = True

    def leave(self, context: RequestContext) -> None:
        self.in_use.pop(context, None)

    def end(self, session: Session) -> None:
        """Close the session in the accounts, and disconnect its open requests."""
        entry, now = session.entry, session.expires_at - self.seconds_left(session)
        del self._by_id[session.id], self._deadlines[session.id]
        self._journal.close(entry, Outcome.SERVED, entry.entered_at, 0.0, now)
        self._unsaved = True
        for context, session_id in list(self.in_use.items()):
            if session_id == session.id:
                context.disconnect()

    async def restore(self, bus: RedisBus) -> None:
        stored: Any = await bus.redis.get(bus.keys.sessions)
        try:
            items = decode_value(stored or b"[]")
        except (ValueError, RecursionError):
            items = None
        if not isinstance(items, list) or sum(map(self._restore_one, items)) < len(items):
            log.warning("setting aside stored sessions that cannot be read")
            self._unreadable, self._unsaved = [stored], True

    def save(self, bus: RedisBus, write: Pipeline, *, everything: bool) -> None:
        if self._unreadable:
            bus.add_dead_letter(write, "sessions", self._unreadable.pop())
        if self._unsaved or everything:
            self._unsaved = False
            write.set(bus.keys.sessions, encode_json(self.all()))

    def _restore_one(self, item: Any) -> bool:
        try:
            session = msgspec.convert(item, Session)
        except msgspec.ValidationError:
            return False
        if is_deeper_than(session.terms.on_close_payload, MAX_DEPTH):
            return False
        if session.entry.id in self._journal.sessions_ended_earlier:
            self._unsaved = True
            return True
        self._add(session)
        self._restored.add(session.id)
        self._journal.adopt(session.entry)
        return True

    def _add(self, session: Session) -> None:
        self._by_id[session.id] = session
        self._deadlines[session.id] = time.monotonic() + session.expires_at - time.time()
        self._unsaved = True
