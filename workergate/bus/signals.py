"""What the services tell each other about the present, over one Redis channel.

Signals are published, never stored. So a listener knows only what was said since it started, no
verdict outlives a reboot, and a full disk silences nobody.
"""

import enum

from msgspec import Struct, field

from workergate.vast.extensions import Offer

# What a prompt token weighs beside an answer token, on every GPU. Vast adds up the workers' loads
# and compares their scores, so the unit cannot be each worker's own.
PROMPT_TOKEN_WORKLOAD = 0.2
_FIRST_PROMPT_SHARE = 0.25  # prompt tokens for each answer token, until there has been traffic


class Phase(str, enum.Enum):
    LOADING = "loading"
    BENCHMARKING = "benchmarking"
    READY = "ready"
    FAILED = "failed"


class Limits(Struct, frozen=True, kw_only=True):
    """Admission limits from the benchmark. None: no limit."""

    load: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    slots: float = 0  # the most requests that the engine was seen to run at once


class Costs(Struct, frozen=True, kw_only=True):
    """What the benchmark found beside the score, for WORKLOAD_MODE=measured."""

    score: float  # answer tokens a second with no prompts to read, if `prompt_token` is set
    saturating: int  # requests at once that get all of the throughput
    # The time to read a token over the time to write one. None: the score is not in tokens.
    prompt_token: float | None = None
    tokens_per_byte: float = 0.25  # of a prompt

    @property
    def first_score(self) -> float:
        """The workload that the engine serves in a second, if requests have short prompts."""
        if self.prompt_token is None:
            return self.score
        workload = 1 + _FIRST_PROMPT_SHARE * PROMPT_TOKEN_WORKLOAD
        return float(f"{self.score * workload / (1 + _FIRST_PROMPT_SHARE * self.prompt_token):.6g}")


class CurvePoint(Struct, frozen=True, kw_only=True):
    concurrency: int
    throughput: float
    ttft_p95_s: float | None
    chosen: bool = False
    spare_s: float | None = None  # how much more of the engine's time a token takes than at best


class BenchmarkRun(Struct, frozen=True, kw_only=True):
    """The benchmark that is running, or that ended a moment ago."""

    job_id: str
    ended: bool = False
    report: bytes = b""  # as JSON. With neither this nor an error, it was called off
    error: str = ""


class EngineState(Struct, frozen=True, kw_only=True, tag="engine"):
    """From the bencher, on every change and each second."""

    started_at: float  # the bencher's own start
    phase: Phase
    waiting_for: str = ""
    error: str = ""  # set exactly when failed
    warning: str = ""
    model: str = ""  # MODEL_NAME, or else the engine's own word
    models: tuple[str, ...] = ()  # every name that clients can ask for
    context_lengths: dict[str, int] = {}  # in tokens, for those names where the engine says
    score: float = 0
    score_is_given: bool = False  # by hand or by the profile, so it is never corrected
    costs: Costs | None = None  # None: requests are weighed by what they ask for
    limits: Limits = field(default_factory=Limits)
    curve: tuple[CurvePoint, ...] = ()
    measurable: bool = False  # it is loaded, and at most its benchmark has failed
    metrics_problem: str = ""
    benchmark: BenchmarkRun | None = None
    measures_further: bool = False  # it loads the ready engine, until it hears of a request
    wanted_turn: float = 0  # above 0, it names a test request that needs a place in the queue


class EngineMetrics(Struct, frozen=True, kw_only=True, tag="pressure"):
    """From the bencher, for each reading of the engine's metrics. None: the engine has none."""

    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None


class TokenCounts(Struct, frozen=True, kw_only=True, tag="tokens"):
    """From the bencher: the engine's own counters, since it started."""

    prompt: float | None = None  # with the cached ones
    cached: float | None = None
    answer: float | None = None


class JobLine(Struct, frozen=True, kw_only=True):
    id: str
    route: str
    state: str
    age_s: float  # since it was submitted
    error: str = ""


class JobCounts(Struct, frozen=True, kw_only=True):
    queued: int
    running: int
    ended: int  # and not yet expired
    stored_bytes: int
    latest: tuple[JobLine, ...]  # some that run, the next few, and the last to have ended


class ProxyState(Struct, frozen=True, kw_only=True, tag="proxy"):
    """The proxy's heartbeat: when it starts or stops admitting, and each second."""

    started_at: float
    score: float = 0  # above 0 exactly while it admits
    waiting_for: str = ""
    error: str = ""
    warning: str = ""
    draining: bool = False
    stopped: bool = False  # its last word: every event is in the stream
    at_engine: int = 0
    waiting: int = 0
    longest_wait_s: float = 0
    # The last reply byte or, if later, the moment an idle engine was given work. On the proxy's
    # monotonic clock, so only a change means something.
    last_byte_at: float = 0
    served_ago_s: float | None = None  # since the last byte of a successful reply
    held_requests: int = 0  # ends that Redis has not taken yet
    backlog_requests: int = 0  # ends in Redis that the control plane has not acknowledged
    refusals: dict[str, int] = {}  # by cause, since its start
    offer: Offer | None = None
    jobs: JobCounts | None = None  # None: it holds none
    given_turn: float = 0  # the bencher's `wanted_turn`, while that has its place
    file_hangs: bool = False  # a hosted worker.py does


class BootState(Struct, frozen=True, kw_only=True, tag="boot"):
    """From the reporter, each second."""

    began_at: float


Signal = BootState | EngineState | EngineMetrics | ProxyState | TokenCounts
