"""A worker and the bundled router exchange these headers and messages beyond Vast's protocol."""

from typing import Annotated

from msgspec import Meta, Struct

from workergate.payloads.reply_stats import TokenRates
from workergate.vast.usage import UsageRow

# A worker sends this with a status if the router must reach it at another address than `url`.
INNER_URL_HEADER = "X-Workergate-Inner-Url"
# The router sends this with its public key and with its reply to a status. A worker sends its offer
# only to an address that has sent it, and accepts no URL-signed ticket under such a key.
ROUTER_HEADER = "X-Workergate-Router"
# A worker sends this with each status, to say that it accepts tickets that name a team.
WORKER_HEADER = "X-Workergate-Worker"
# The gateway sends this on a call that it will retry if refused, so a refusal is not lost demand.
WILL_RETRY_HEADER = "X-Workergate-Will-Retry"
# This marks a request for the engine's spare time. Its value lists the `SpareTerms` that are true.
SPARE_HEADER = "X-Workergate-Spare"
# A worker on Vast reports to no router, so a gateway posts its ticket here to get the offer.
OFFER_PATH = "/workergate/offer"
# Paths that begin with these are Vast's protocol, and never a model's routes.
PROTOCOL_PATHS = ("/session/", "/pyworker/")
# A worker sends this with its reply to a job's request if the engine may have worked on it. Even a
# 429 or 503, which a hook or a hosted file may give afterwards, then allows no free retry.
STARTED_HEADER = "X-Workergate-Started"
# The X-Request-Id of a job's request begins like this, and cannot be guessed.
JOB_RUN_PREFIX = "workergate-job:"
# A worker tells here, to whoever has that id, what the request's `progress` hook says.
PROGRESS_PATH = "/jobs/progress"


class SpareTerms(Struct, frozen=True, kw_only=True):
    """A spare request, such as a batch's line, gets only a slot that no live request wants."""

    stoppable: bool = False  # the worker may stop it for a live request, and then answers 429
    due: bool = False  # its deadline needs it now, so it goes before other spare requests
    load: bool = False  # it has a ticket of its own from Vast, and is reported as load

    @classmethod
    def from_header(cls, value: str) -> "SpareTerms":
        words = value.lower().replace(",", " ").split()
        return cls(**{name: name in words for name in cls.__struct_fields__})

    def header_line(self) -> bytes:
        words = (name for name in self.__struct_fields__ if getattr(self, name))
        return f"{SPARE_HEADER}: {', '.join(words) or 'none'}\r\n".encode()


class SharedScore(Struct, frozen=True, kw_only=True):
    """A worker posts this to /scores/ with its `mtoken`, and gets one back."""

    likeness: str  # a fingerprint that is equal for workers that would measure the same score
    measured_at: float = 0
    report: str = ""  # the text of `.has_benchmark.json`, or "" if there is none yet


class BulletinQuery(Struct, frozen=True, kw_only=True):
    """A worker posts this to /bulletin/."""

    mtoken: str
    # Clients asked the worker for these models, which it does not have.
    wanted_models: frozenset[str] = frozenset()


class Bulletin(Struct, frozen=True, kw_only=True):
    """/bulletin/ answers with this snapshot of the router's API keys, models and teams."""

    key_ids: frozenset[str] = frozenset()
    reqnum: int = -1  # no ticket issued before the snapshot has a higher `reqnum`
    models: tuple[str, ...] = ()
    shares: dict[str, float] = {}  # each team's, but none if there is only one team

    def has_removed(self, key_id: str, reqnum: int) -> bool:
        """Return whether a ticket's API key has been removed.

        A ticket that is newer than the bulletin passes, because its key may be newer too.
        """
        return bool(key_id) and key_id not in self.key_ids and reqnum <= self.reqnum

    def age_s(self, reqnum: int) -> float:
        """Return a ticket's age at the snapshot. A `reqnum` is a router's clock in microseconds."""
        return (self.reqnum - reqnum) / 1e6


class OfferQuery(Struct, frozen=True):
    """This is the payload for OFFER_PATH. A worker on Vast has no bulletin to learn this from."""

    shares: dict[str, Annotated[float, Meta(gt=0)]] = {}


class OfferedRoute(Struct, frozen=True):
    path: str
    unwrap: str = "never"  # when the worker takes a payload's `input` for the whole payload
    prompt: tuple[str, ...] = ()  # the payload's fields that hold the prompt
    headers: tuple[str, ...] = ()  # the client's headers that it forwards, beside the usual ones
    repeatable: bool = False  # a request has no effect but its reply, so it may run twice
    stoppable: bool = False  # the engine can be made to stop work on a whole reply
    has_progress: bool = False  # it has a `progress` hook
    takes_slot: bool = True  # false for a route whose requests never wait for a slot
    max_wait_s: float | None = 0  # how long a request may wait for a slot; None is for ever
    # The rest comes from the route's `tokens` in its profile.
    # The first of these fields that a payload has is each answer's token limit.
    limit: tuple[str, ...] = ("max_completion_tokens", "max_tokens", "max_output_tokens")
    copies: tuple[str, ...] = ()  # the fields that ask for several answers, such as `n`
    answers: bool = True  # false for a route that generates no tokens, such as embeddings
    usage_of_one: bool = False  # the engine's `usage` counts only one of several answers
    stream_usage: bool = False  # a stream has counts only with `stream_options.include_usage`


class Prices(Struct, frozen=True):
    """A token takes this many seconds of an engine that is full."""

    prompt_token_s: float
    answer_token_s: float
    # This share of a prompt is taken to need prefill, if the reply does not say what was cached.
    uncached_share: float = 1.0
    trusts_zero_cached: bool = False  # some engines always say that nothing was cached


class Offer(Struct, frozen=True, kw_only=True):
    """An offer tells the router what a worker serves."""

    models: tuple[str, ...] = ()  # adapters and other names come after the model itself
    routes: tuple[OfferedRoute, ...] = ()
    token_rates: TokenRates = TokenRates()
    prices: Prices | None = None  # None unless the benchmark has measured tokens
    concurrency: int | None = None  # requests that the engine can start at once; None is unknown
    reports_usage: bool = False  # its statuses have `usage`, and it obeys a ticket's `limited`
    context_lengths: dict[str, int] = {}  # in tokens, by model, where the engine says
    # Teams' tickets or jobs are open, so the worker's own queue has to share out its slots.
    decides_turns: bool = False
    spare_slots: int = 0  # how many spare requests fill it. 0 means that it knows no SPARE_HEADER


class UsageReport(Struct, frozen=True):
    """A worker tells the router what teams have used through tickets from /route/, and in jobs.

    The rows are running totals, so a report that arrives twice counts once. A new `source` starts
    them from zero.
    """

    source: str
    rows: tuple[UsageRow, ...]
