"""An average of the latest samples, in which no single one counts for much."""

import heapq
import operator

from msgspec import Struct

_SAMPLES = 24
_OUTLIER = 2  # times the next largest sample


class Average(Struct):
    """It has its first value until there is a sample."""

    _value: float
    _samples: list[float] = []
    _weights: list[float] = []
    _is_stale: bool = False

    @property
    def value(self) -> float:
        if self._is_stale:  # requests are settled in batches, so this is rarer than `add`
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


def _without_outlier(numbers: list[float]) -> list[float]:
    most = _OUTLIER * heapq.nlargest(2, numbers)[-1]
    return [number if number < most else most for number in numbers]
