"""A frozen engine: requests are open, and neither reply bytes nor its metrics move."""

from workergate.bus.signals import ProxyState
from workergate.profiles.schema import Profile
from workergate_bencher.engine.metrics import Reading

_HEARTBEAT_TRUSTED_S = 5
_UNPROBED_STALL_S = 4 * 3600  # as long as the longest job of a built-in engine


def stall_limit_s(profile: Profile) -> float | None:
    """Without a health route, nothing else would ever notice a frozen engine."""
    return profile.stall_seconds or (None if profile.health.route else _UNPROBED_STALL_S)


class StallWatch:
    """Takes one monotonic clock. The proxy's own times are only compared with each other."""

    def __init__(self, limit_s: float | None, now: float) -> None:
        self.moved_at = now  # the last sign of work, or of there being none to do
        self.open_requests = 0
        self._limit_s = limit_s
        self._heard_at = now
        self._last_byte_at: float | None = None
        self._numbers: tuple[float | None, float | None] | None = None

    def heard_proxy(self, proxy: ProxyState, now: float) -> None:
        # While we heard nothing, because Redis was away, bytes may have moved unseen.
        was_deaf = now - self._heard_at > _HEARTBEAT_TRUSTED_S
        if was_deaf or not self.open_requests or proxy.last_byte_at != self._last_byte_at:
            self.moved_at = now
        self._heard_at, self._last_byte_at = now, proxy.last_byte_at
        self.open_requests = proxy.at_engine

    def read_metrics(self, reading: Reading, now: float) -> bool:
        """Whether they moved. Queue gauges do not count: arrivals move them on a frozen engine."""
        before, self._numbers = self._numbers, (reading.progress, reading.kv_usage)
        if before is None or before == self._numbers:
            return False
        self.moved_at = now
        return before[0] != reading.progress

    def verdict(self) -> str:
        """The error, or nothing. Judged at the last heartbeat, so silence convicts nobody."""
        if not (self._limit_s and self.open_requests):
            return ""
        if self._heard_at - self.moved_at <= self._limit_s:
            return ""
        return (
            f"the engine has stalled: {self.open_requests} open, and no reply bytes and no "
            f"movement in its metrics for {self._limit_s:g} s (STALL_SECONDS)"
        )
