"""The open sessions. Each is one entry in the books, from its creation to its end."""

import secrets
from typing import Annotated, Any

from msgspec import Meta, Struct

from workergate.events import Kind, Opened, Outcome
from workergate_proxy.journal import Journal

# A path, never another host. It goes into a request line, so it has no spaces or line ends.
EnginePath = Annotated[str, Meta(pattern=r"^/(?!/)[!-~]*\Z")]


class Terms(Struct):
    """The payload of /session/create."""

    lifetime: Annotated[float, Meta(gt=0, le=1e9)] = 60.0
    on_close_route: EnginePath | None = None
    on_close_payload: Any = None


class Session(Struct):
    """Stored as JSON: add fields only with a default."""

    id: str
    ticket: Any
    terms: Terms
    expires_at: float
    entry: Opened

    def on_close_body(self) -> dict[str, Any]:
        given = self.terms.on_close_payload
        if not isinstance(given, dict):
            given = {} if given is None else {"payload": given}
        return {"session_id": self.id} | given


class Sessions:
    def __init__(self, journal: Journal) -> None:
        self.unsaved = False
        self._journal = journal
        self._by_id: dict[str, Session] = {}

    def get(self, session_id: str) -> Session | None:
        return self._by_id.get(session_id)

    def all(self) -> list[Session]:
        return list(self._by_id.values())

    def restore(self, sessions: list[Session]) -> None:
        for session in sessions:
            self._by_id[session.id] = session
            self._journal.adopt(session.entry)

    def create(
        self, ticket: Any, request_idx: int | None, cost: float, terms: Terms, now: float
    ) -> Session:
        entry = self._journal.open(Kind.SESSION, request_idx, cost, now)
        session = Session(secrets.token_hex(12), ticket, terms, now + terms.lifetime, entry)
        self._by_id[session.id] = session
        self.unsaved = True
        return session

    def extend(self, session: Session) -> None:
        session.expires_at += session.terms.lifetime
        self.unsaved = True

    def end(self, session: Session, now: float) -> None:
        del self._by_id[session.id]
        self._journal.close(session.entry, Outcome.SERVED, session.entry.entered_at, 0.0, now)
        self.unsaved = True
