"""Usage is what one team has used of one model on one day."""

import time

from msgspec import Struct

OWN, VAST = "own", "vast"  # whose workers have served the requests


class UsageRow(Struct, gc=False):
    """This is a row of GET /v1/usage. Workers store it too, so its field names must stay."""

    day: str  # such as 2026-01-31, in UTC
    key: str  # the team
    model: str
    requests: int = 0
    input_tokens: int = 0  # this includes the cached tokens
    cached_tokens: int = 0
    output_tokens: int = 0
    engine_seconds: float = 0.0  # of an engine that is full
    served_by: str = OWN


def day_of(epoch_s: float) -> str:
    return time.strftime("%Y-%m-%d", time.gmtime(epoch_s))
