"""Whether failed probes may come from the bencher's own lost network. Pure: `now` is passed in."""

import math

_LONGEST_GAP_S = 2  # between signals, which come each second
_RETURNS_WITHIN_S = 3  # a container's networks come back one at a time


class Contact:
    def __init__(self, now: float) -> None:
        self.heard_at = now
        self.regained_at = -math.inf

    def hear(self, now: float) -> None:
        """Any signal, the bencher's own too."""
        if self._is_lost(now):
            self.regained_at = now
        self.heard_at = now

    def vouches_for(self, probe_began_at: float, now: float) -> bool:
        return not self._is_lost(now) and probe_began_at > self.regained_at + _RETURNS_WITHIN_S

    def _is_lost(self, now: float) -> bool:
        return now - self.heard_at > _LONGEST_GAP_S
