"""What a worker and the bundled router tell each other beyond Vast's protocol."""

import re
import secrets

from msgspec import Struct

# Sent with a status when the bundled router must reach the worker at another address than `url`.
INNER_URL_HEADER = "X-Workergate-Inner-Url"
# On the router's answer to a status. Only an address that has sent it is told the worker's offer.
ROUTER_HEADER = "X-Workergate-Router"
# On a call of the gateway that it will make again if it is refused: that is no lost demand yet.
WILL_RETRY_HEADER = "X-Workergate-Will-Retry"


def new_job_id(worker_id: int) -> str:
    """It names its worker, so that the gateway has nothing to remember."""
    return f"{worker_id}-{secrets.token_hex(12)}"


def worker_of_job(job_id: str) -> int | None:
    found = re.fullmatch(r"([0-9]{1,16})-[0-9a-f]{24}", job_id)
    return int(found[1]) if found else None


class SharedScore(Struct, frozen=True, kw_only=True):
    """What is posted to /scores/, beside the `mtoken`, and what that answers."""

    likeness: str  # equal for workers that would measure the same
    measured_at: float = 0
    report: str = ""  # the text of `.has_benchmark.json`; empty: there is none yet


class OfferedRoute(Struct, frozen=True):
    path: str
    unwrap: str = "never"
    prompt: tuple[str, ...] = ()  # the payload's fields that hold it


class Offer(Struct, frozen=True, kw_only=True):
    """What a worker serves."""

    models: tuple[str, ...] = ()  # adapters and other names come after the model itself
    routes: tuple[OfferedRoute, ...] = ()
    prompt_byte: float | None = None  # the workload of reading one
    slots: int = 1  # requests that the engine works on at once
