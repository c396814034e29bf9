"""A running average that no one sample moves far."""

_MEMORY = 32  # samples
_REACH = 4


class Trend:
    """A sample counts for at most four times the average, plus `slack`."""

    __slots__ = ("_seen", "_slack", "value")

    def __init__(self, value: float, slack: float = 0.0, seen: float = 1.0) -> None:
        """`seen` is the number of samples that the first value is worth."""
        self.value = value
        self._slack = slack
        self._seen = seen

    def add(self, sample: float, weight: float = 1.0) -> None:
        if (most := _REACH * self.value + self._slack) < sample:
            sample = most
        if self._seen < _MEMORY:
            self._seen += weight
        self.value += (sample - self.value) * weight / self._seen
