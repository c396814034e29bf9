"""Percentiles by nearest rank, so that each is a value that was really seen."""

import math
from collections.abc import Iterable


def percentiles(values: Iterable[float], *shares: float) -> list[float]:
    """One for each share, such as 0.95. Empty if there are no values."""
    ranked = sorted(values)
    return [ranked[math.ceil(share * len(ranked)) - 1] for share in shares] if ranked else []
