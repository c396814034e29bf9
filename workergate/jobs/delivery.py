"""A delivery is stored as JSON, so a new field needs a default."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace


class Target(Struct):
    """A target is an address that the client gave, with the state of the delivery to it."""

    url: str
    secret: str | None = None
    state: Literal["pending", "delivered", "failed", "skipped"] = "pending"
    tries: int = 0
    error: str | None = None
    headers: dict[str, str] = {}  # the client's headers, with their names in lower case

    def replaces(self, earlier: "Target | None") -> bool:
        """Return whether this target differs from the earlier one, or that one has failed."""
        if earlier is None or earlier.state == "failed":
            return True
        return replace(earlier, state=self.state, tries=self.tries, error=self.error) != self


class Delivery(Struct, omit_defaults=True):
    upload: Target | None = None
    webhook: Target | None = None
    # This is the webhook's whole body, for a delivery that belongs to a session and not a job.
    notice: str | None = None
    # The notice goes to the worker's own engine, with the engine's key.
    to_engine: bool = False
    # This counts how often the upload's address was replaced. Each time, the webhook is sent again.
    renewals: int = 0

    @property
    def has_failed(self) -> bool:
        """Return whether the upload was given up or, if there is no upload, the webhook."""
        target = self.upload or self.webhook
        return target is not None and target.state == "failed"

    def after_resubmission(self, earlier: "Delivery | None") -> "Delivery | None":
        """Return the delivery after a resubmission with these targets, or None if unchanged."""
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
