"""This module computes percentiles by nearest rank, so that each is an observed value."""

import math
from collections.abc import Iterable


def percentiles(values: Iterable[float], *shares: float) -> list[float]:
    """Return a percentile for each share, such as 0.95, or an empty list if there are no values."""
    ranked = sorted(values)
    return [ranked[math.ceil(share * len(ranked)) - 1] for share in shares] if ranked else []
