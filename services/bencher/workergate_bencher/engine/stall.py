"""This module detects a stall: requests are open, but no reply bytes or metrics move."""

from workergate.bus.signals import ProxyState
from workergate.profiles.schema import Profile
from workergate_bencher.engine.metrics import Reading

_HEARTBEAT_TRUSTED_S = 5
_UNPROBED_STALL_S = 4 * 3600  # This is as long as the longest job of a built-in engine.


def stall_limit_s(profile: Profile) -> float | None:
    """Return how long a stall may last, or None for no limit.

    An engine without a health route always has a limit, because nothing else would notice a freeze.
    """
    return profile.stall_seconds or (None if profile.health.route else _UNPROBED_STALL_S)


class StallWatch:
    """This class tracks when the engine last made progress.

    Every `now` must come from one monotonic clock. The proxy's times are on another clock, and are
    only compared with each other.
    """

    def __init__(self, limit_s: float | None, now: float) -> None:
        self.moved_at = now  # when the engine last worked or had nothing to do
        self.open_requests = 0
        self._limit_s = limit_s
        self._heartbeat_at = now
        self._last_byte_at: float | None = None
        self._numbers: tuple[float | None, float | None] | None = None

    def on_heartbeat(self, proxy: ProxyState, now: float) -> None:
        # During a gap in the heartbeats, such as an outage of Redis, bytes may have moved unseen.
        missed_heartbeats = now - self._heartbeat_at > _HEARTBEAT_TRUSTED_S
        if missed_heartbeats or not self.open_requests or proxy.last_byte_at != self._last_byte_at:
            self.moved_at = now
        self._heartbeat_at, self._last_byte_at = now, proxy.last_byte_at
        self.open_requests = proxy.at_engine

    def on_metrics(self, reading: Reading, now: float) -> bool:
        """Record a reading, and return whether the engine's progress counters moved.

        Queue gauges are ignored, because new requests move them even on a frozen engine.
        """
        before, self._numbers = self._numbers, (reading.progress, reading.kv_usage)
        if before is None or before == self._numbers:
            return False
        self.moved_at = now
        return before[0] != reading.progress

    def error(self) -> str:
        """Return the error if the engine has stalled, or else an empty string.

        The time is that of the last heartbeat, so a silent proxy never causes this error.
        """
        if not (self._limit_s and self.open_requests):
            return ""
        if self._heartbeat_at - self.moved_at <= self._limit_s:
            return ""
        return (
            f"the engine has stalled: {self.open_requests} open, and no reply bytes and no "
            f"movement in its metrics for {self._limit_s:g} s (STALL_SECONDS)"
        )
