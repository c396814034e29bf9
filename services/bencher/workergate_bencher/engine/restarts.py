"""This pure rule decides when a failure has lasted long enough for a restart."""

from workergate.bus.signals import Phase
from workergate.profiles.schema import Profile
from workergate_bencher.engine.lifecycle import Fault, Lifecycle


class RestartWatch:
    def __init__(self, profile: Profile, restart_s: float, now: float) -> None:
        self._profile = profile
        self._restart_s = restart_s
        self._failing_since = self._restarted_at = now
        self._backoff_factor = 1  # This doubles with each restart that does not help.

    def is_due(
        self, lifecycle: Lifecycle, now: float, *, open_requests: int, file_hangs: bool
    ) -> bool:
        # A restart does not fix a failed benchmark, whose cause is a key, a route or a payload.
        failing = file_hangs or bool(lifecycle.faults.keys() - {Fault.BENCHMARK})
        if not (failing and self._restart_s):
            self._failing_since = now
            if lifecycle.phase is Phase.READY:
                self._backoff_factor = 1
            return False
        since, wait_s = max(self._failing_since, self._restarted_at), self._restart_s
        if not (file_hangs or lifecycle.has_served):
            # The engine may still be loading despite the fault, and a restart would begin its
            # download again.
            since = max(lifecycle.loading_since, self._restarted_at)
            wait_s = max(wait_s, 2 * self._profile.loading_seconds)
        elif open_requests and not (file_hangs or Fault.STALL in lifecycle.faults):
            # Some engines answer no probe while they work on a long job.
            wait_s += self._profile.stall_seconds or self._profile.loading_seconds
        return now - since > self._backoff_factor * wait_s

    def record_restart(self, now: float) -> None:
        self._restarted_at, self._backoff_factor = now, 2 * self._backoff_factor
