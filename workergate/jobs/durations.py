"""People give a job's deadline, and a batch's window, as a number with a unit."""

import re

_UNITS_S = {"m": 60, "h": 3600, "d": 86_400}


def parse_duration(text: str) -> float:
    """Return the seconds, or raise ValueError."""
    if not (found := re.fullmatch(r"([0-9]+(?:\.[0-9]+)?) ?([smhd]?)", text.strip().lower())):
        raise ValueError("use a time such as 90s, 15m, 2h or 1d")
    return float(found[1]) * _UNITS_S.get(found[2], 1)
