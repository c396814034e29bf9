"""What is stored of a job, as JSON: add fields only with a default. Times are epoch seconds."""

from typing import Any, Literal

from msgspec import Struct

from workergate.bus.events import Opened
from workergate.runtime.reply_headers import Headers

FinalState = Literal["succeeded", "failed", "cancelled"]


class StoredReply(Struct, frozen=True, gc=False):
    """The head of the engine's reply, whose body is in a file of its own."""

    status: int
    headers: Headers
    size: int

    def header(self, name: str) -> str:
        return next((value for key, value in self.headers if key.lower() == name), "")


class End(Struct, frozen=True, omit_defaults=True, gc=False):
    state: FinalState
    at: float
    error: str | None = None
    reply: StoredReply | None = None


class Job(Struct, kw_only=True, omit_defaults=True, gc=False):
    """All of it stays in memory, so nothing here is of a length that a client chooses."""

    id: str
    token: str
    route: str  # as the profile names it
    entry: Opened
    # Digests of the client's key, and of what was submitted under it
    key: str = ""
    contents: str = ""
    has_webhook: bool = False
    started_at: float | None = None
    end: End | None = None

    def facts(self) -> dict[str, Any]:
        """What both /jobs/get and the webhook say."""
        end = self.end
        return {
            "id": self.id,
            "state": self.state,
            "error": end and end.error,
            "created_at": self.entry.entered_at,
            "started_at": self.started_at,
            "ended_at": end and end.at,
        }

    @property
    def state(self) -> str:
        return self.end.state if self.end else "running" if self.started_at else "queued"


class Target(Struct):
    """An address of the client's, and how far the delivery to it has come."""

    url: str
    secret: str | None = None
    state: Literal["pending", "delivered", "failed", "skipped"] = "pending"
    tries: int = 0
    error: str | None = None


class Delivery(Struct, omit_defaults=True):
    upload: Target | None = None
    webhook: Target | None = None
    notice: str | None = None  # the webhook's whole body, where there is no job to speak of

    @property
    def next_target(self) -> Target | None:
        targets = filter(None, (self.upload, self.webhook))
        return next((target for target in targets if target.state == "pending"), None)
