"""An id begins with its object's time, so a list can go on after one that has been deleted."""

import re
import secrets

FILE, BATCH = "file-", "batch_"


def new_id(prefix: str, now: float) -> str:
    return f"{prefix}{int(now * 1e6):014x}{secrets.token_hex(8)}"


def created_at(prefix: str, text: str) -> float | None:
    """Return the time in an id, or None if the text is no such id."""
    found = re.fullmatch(prefix + "([0-9a-f]{14})[0-9a-f]{16}", text)
    return int(found[1], 16) / 1e6 if found else None


def line_id(batch_id: str, number: int) -> str:
    return f"{batch_id}.{number:05}"  # a lane sorts lines with one deadline by this


def line_number(job_id: str) -> int:
    return int(job_id.rpartition(".")[2])


def scope(kind: str, owner: str) -> str:
    return f"{kind}\n{owner}"  # no team's name has a line end
