"""What is stored of a job, as JSON: add fields only with a default. Times are epoch seconds."""

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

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
    headers: dict[str, str] = {}  # the client's own, with their names in lower case

    def replaces(self, earlier: "Target | None") -> bool:
        """Say whether this address is new, or is one that has been given up."""
        if earlier is None or earlier.state == "failed":
            return True
        return replace(earlier, state=self.state, tries=self.tries, error=self.error) != self


class Delivery(Struct, omit_defaults=True):
    upload: Target | None = None
    webhook: Target | None = None
    notice: str | None = None  # the webhook's whole body, where there is no job to speak of
    to_engine: bool = False  # the notice goes to the worker's own engine, with its key
    renewals: int = 0  # of the upload's address, each of which the webhook hears of anew

    @property
    def has_failed(self) -> bool:
        """Say whether the result's way to the client, upload or else webhook, was given up."""
        target = self.upload or self.webhook
        return target is not None and target.state == "failed"

    def renewing(self, earlier: "Delivery | None") -> "Delivery | None":
        """Return what is owed after a repeat with these addresses, or None if nothing changes."""
        earlier = earlier or Delivery()
        if self.upload and self.upload.replaces(earlier.upload):
            hook = self.webhook or earlier.webhook
            hook = hook and Target(hook.url, hook.secret)
            return Delivery(self.upload, hook, renewals=earlier.renewals + bool(earlier.webhook))
        if self.webhook and self.webhook.replaces(earlier.webhook):
            return Delivery(earlier.upload, self.webhook, renewals=earlier.renewals)
        return None

    @property
    def next_target(self) -> Target | None:
        targets = filter(None, (self.upload, self.webhook))
        return next((target for target in targets if target.state == "pending"), None)
