"""Slow start limits the gateway's requests to a worker that has refused one."""

import math

# After a cooldown, the number of requests allowed doubles at each step. A worker does not confirm
# that it has admitted a request, so one that is not refused within a step counts as admitted.
_STEP_S = 0.05
_STEPS = 12


class SlowStart:
    """During the cooldown, a worker gets one new request for each that it finishes.

    After the cooldown it gets 1, 2, 4, … requests, a step apart.
    """

    __slots__ = ("_used", "cooldown_ends_at")

    def __init__(self) -> None:
        self.cooldown_ends_at = -math.inf
        self._used = 0  # requests sent less requests finished, since the cooldown began

    def cool_down(self, until: float) -> None:
        self.cooldown_ends_at, self._used = until, 0

    def record_request(self) -> None:
        self._used += 1

    def record_finish(self) -> None:
        self._used -= 1

    @property
    def next_request_at(self) -> float:
        if self._used < 0:
            return -math.inf
        # `bit_length` is the number of doublings that these requests have used up.
        return self.cooldown_ends_at + min(self._used.bit_length(), _STEPS) * _STEP_S
