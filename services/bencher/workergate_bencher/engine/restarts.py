"""When a failure has lasted long enough for a restart. Pure, and `now` is passed in."""

from workergate.bus.signals import Phase
from workergate.profiles.schema import Profile
from workergate_bencher.engine.lifecycle import Fault, Lifecycle


class RestartWatch:
    def __init__(self, profile: Profile, restart_s: float, now: float) -> None:
        self._profile = profile
        self._restart_s = restart_s
        self._failing_since = self._restarted_at = now
        self._patience = 1  # doubles with each restart that does not help

    def is_due(
        self, lifecycle: Lifecycle, now: float, *, open_requests: int, file_hangs: bool
    ) -> bool:
        # A restart mends no failed benchmark, whose cause is a key, a route or a payload.
        failing = file_hangs or bool(lifecycle.faults.keys() - {Fault.BENCHMARK})
        if not (failing and self._restart_s):
            self._failing_since = now
            if lifecycle.phase is Phase.READY:
                self._patience = 1
            return False
        since, wait_s = max(self._failing_since, self._restarted_at), self._restart_s
        if not (file_hangs or lifecycle.has_served):
            # An error stands while the engine loads, and a restart would begin its download again.
            since = max(lifecycle.loading_since, self._restarted_at)
            wait_s = max(wait_s, 2 * self._profile.loading_seconds)
        elif open_requests and not (file_hangs or Fault.STALL in lifecycle.faults):
            # Some engines answer no probe while they work on a long job.
            wait_s += self._profile.stall_seconds or self._profile.loading_seconds
        return now - since > self._patience * wait_s

    def note_restart(self, now: float) -> None:
        self._restarted_at, self._patience = now, 2 * self._patience
