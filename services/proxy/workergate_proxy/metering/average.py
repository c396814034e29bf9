"""An average of the latest samples, in which no single one counts for much."""

import heapq
import math
import operator

from msgspec import Struct

_SAMPLES = 24
_OUTLIER = 2  # times the next largest sample
# So many samples in a row, so many times larger or smaller than all before them, are a change.
_CHANGE_SAMPLES, _CHANGE_FACTOR = 4, 4


class Average(Struct):
    """It has its first value until there is a sample."""

    _value: float
    _samples: list[float] = []
    _weights: list[float] = []
    _is_stale: bool = False

    def __post_init__(self) -> None:
        """Check one that was read from a file."""
        numbers = self._value, *self._samples, *self._weights
        is_whole = len(self._samples) == len(self._weights) >= self._is_stale
        if not (is_whole and all(self._weights) and all(0 <= n < math.inf for n in numbers)):
            raise ValueError("an average is damaged")

    @property
    def value(self) -> float:
        if self._is_stale:  # requests are settled in batches, so this is rarer than `add`
            self._forget_before_a_change()
            samples, weights = _without_outlier(self._samples), _without_outlier(self._weights)
            self._value = sum(map(operator.mul, samples, weights)) / sum(weights)
            self._is_stale = False
        return self._value

    def add(self, sample: float, weight: float = 1.0) -> None:
        """The weight is above 0."""
        self._samples.append(sample)
        self._weights.append(weight)
        if len(self._samples) > _SAMPLES:
            del self._samples[0], self._weights[0]
        self._is_stale = True

    def _forget_before_a_change(self) -> None:
        latest = self._samples[-_CHANGE_SAMPLES:]
        low, high = min(latest) / _CHANGE_FACTOR, max(latest) * _CHANGE_FACTOR
        is_far = [not low <= sample <= high for sample in self._samples]
        if all(is_far[: (far := sum(is_far))]):  # in mixed traffic, the two kinds take turns
            del self._samples[:far], self._weights[:far]


def _without_outlier(numbers: list[float]) -> list[float]:
    most = _OUTLIER * heapq.nlargest(2, numbers)[-1]
    return [number if number < most else most for number in numbers]
