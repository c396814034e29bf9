"""When the gateway may call a worker that has refused it."""

import math

# A refusal comes back within this, but an admission shows only with the first token.
_STEP_S = 0.05
_STEPS = 12


class Pace:
    """No call until the rest is over, but one for each that ends. Then 1, 2, 4, … a step apart."""

    __slots__ = ("_used", "rests_until")

    def __init__(self) -> None:
        self.rests_until = -math.inf
        self._used = 0

    def rest(self, until: float) -> None:
        self.rests_until, self._used = until, 0

    def note_call(self) -> None:
        self._used += 1

    def note_room(self) -> None:
        self._used -= 1

    @property
    def next_call_at(self) -> float:
        if self._used < 0:
            return -math.inf
        return self.rests_until + min(self._used.bit_length(), _STEPS) * _STEP_S
