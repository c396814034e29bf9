"""What a worker and the bundled router tell each other beyond Vast's protocol."""

import json
import re
import secrets

from msgspec import Struct

from workergate.payloads.reply_stats import TokenRates

# Sent with a status when the bundled router must reach the worker at another address than `url`.
INNER_URL_HEADER = "X-Workergate-Inner-Url"
# On the router's public key, and on its answer to a status. Only an address that has sent it is
# told the worker's offer, and a key that comes with it verifies no URL-signed ticket.
ROUTER_HEADER = "X-Workergate-Router"
# On each status. It tells the router that this worker takes tickets that name a team.
WORKER_HEADER = "X-Workergate-Worker"
# On a call of the gateway that it will make again if it is refused: that is no lost demand yet.
WILL_RETRY_HEADER = "X-Workergate-Will-Retry"


def new_job_id(worker_id: int) -> str:
    """It names its worker, so that the gateway has nothing to remember."""
    return f"{worker_id}-{secrets.token_hex(12)}"


def team_scoped_key(team: str, key: str) -> str:
    """Two teams may both think of "order-17", and must not get each other's job."""
    return json.dumps([team, key])


def worker_of_job(job_id: str) -> int | None:
    found = re.fullmatch(r"([0-9]{1,16})-[0-9a-f]{24}", job_id)
    return int(found[1]) if found else None


class SharedScore(Struct, frozen=True, kw_only=True):
    """What is posted to /scores/, beside the `mtoken`, and what that answers."""

    likeness: str  # equal for workers that would measure the same
    measured_at: float = 0
    report: str = ""  # the text of `.has_benchmark.json`; empty: there is none yet


class BulletinQuery(Struct, frozen=True, kw_only=True):
    mtoken: str
    wanted_models: frozenset[str] = frozenset()  # those that the worker was asked for in vain


class Bulletin(Struct, frozen=True, kw_only=True):
    """What /bulletin/ answers: the router's API keys and models, as of a moment."""

    key_ids: frozenset[str] = frozenset()
    reqnum: int = -1  # every ticket that was issued by then has at most this one
    models: tuple[str, ...] = ()

    def has_removed(self, key_id: str, reqnum: int) -> bool:
        """Whether a ticket's key has been removed. A newer ticket's key may be new too."""
        return bool(key_id) and key_id not in self.key_ids and reqnum <= self.reqnum


class OfferedRoute(Struct, frozen=True):
    path: str
    unwrap: str = "never"
    prompt: tuple[str, ...] = ()  # the payload's fields that hold it
    headers: tuple[str, ...] = ()  # the client's that it passes on, beside the usual ones
    # The rest of its profile's `tokens`
    copies: tuple[str, ...] = ()
    answers: bool = True
    usage_of_one: bool = False


class Offer(Struct, frozen=True, kw_only=True):
    """What a worker serves."""

    models: tuple[str, ...] = ()  # adapters and other names come after the model itself
    routes: tuple[OfferedRoute, ...] = ()
    prompt_byte: float | None = None  # the workload of reading one
    token_rates: TokenRates = TokenRates()
    slots: int = 1  # requests that the engine works on at once
    context_lengths: dict[str, int] = {}  # in tokens, by model, where the engine says
    former_ids: tuple[int, ...] = ()  # worker ids that its stored jobs' ids still name
