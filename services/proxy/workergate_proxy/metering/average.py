"""A moving average of the latest samples, which resists outliers and follows real changes."""

import heapq
import math
import operator

from msgspec import Struct

_SAMPLES = 24
_OUTLIER = 2  # times the next largest sample
# Four samples in a row that are four times larger or smaller than the older ones replace those.
_CHANGE_SAMPLES, _CHANGE_FACTOR = 4, 4


class MovingAverage(Struct):
    """The average keeps its initial value until it has a sample. Its fields are stored."""

    _value: float
    _samples: list[float] = []
    _weights: list[float] = []
    _is_stale: bool = False

    def __post_init__(self) -> None:
        """Refuse an average from a damaged file."""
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
        """Add a sample. Its weight must be above 0."""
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
