"""Signals tell the other services about one service's current state, over one Redis channel.

They are published and never stored. So a listener knows only what was sent since it started, no
state survives a reboot, and signals still get through when the disk is full.
"""

import enum

from msgspec import Struct, field

from workergate.vast.extensions import Offer

# This is the workload of a prompt token, where an answer token is 1. It is the same on every GPU,
# because Vast adds up the workers' loads and compares their scores.
PROMPT_TOKEN_WORKLOAD = 0.2
# This many prompt tokens are assumed for each answer token, until there has been traffic.
_FIRST_PROMPT_SHARE = 0.25


class Phase(str, enum.Enum):
    LOADING = "loading"
    BENCHMARKING = "benchmarking"
    READY = "ready"
    FAILED = "failed"


class Limits(Struct, frozen=True, kw_only=True):
    """These admission limits come from the benchmark. None means that there is no limit."""

    load: float | None = None
    waiting: float | None = None
    kv_usage: float | None = None
    slots: float = 0  # the most requests that the engine was seen to run at once


class Costs(Struct, frozen=True, kw_only=True):
    """These are the engine's costs as the benchmark measured them, for WORKLOAD_MODE=measured."""

    # If `prompt_token` is set, this is the answer tokens a second with no time spent on prefill.
    score: float
    saturating: int  # the concurrency at which the engine reaches its full throughput
    # This is the time to prefill a token divided by the time to decode one. It is None if the score
    # is not in tokens.
    prompt_token: float | None = None
    tokens_per_byte: float = 0.25  # for a prompt's text

    @property
    def first_score(self) -> float:
        """Return the workload that the engine serves in a second if requests have short prompts."""
        if self.prompt_token is None:
            return self.score
        workload = 1 + _FIRST_PROMPT_SHARE * PROMPT_TOKEN_WORKLOAD
        return float(f"{self.score * workload / (1 + _FIRST_PROMPT_SHARE * self.prompt_token):.6g}")


class CurvePoint(Struct, frozen=True, kw_only=True):
    concurrency: int
    throughput: float
    ttft_p95_s: float | None
    chosen: bool = False
    # This is the extra engine time that a token takes here, compared with the best step.
    spare_s: float | None = None


class BenchmarkRun(Struct, frozen=True, kw_only=True):
    """This describes the benchmark that is running, or that has just ended."""

    job_id: str
    ended: bool = False
    # The report is JSON. An ended run with neither a report nor an error was cancelled.
    report: bytes = b""
    error: str = ""


class EngineState(Struct, frozen=True, kw_only=True, tag="engine"):
    """The bencher publishes the engine's state on every change, and once a second."""

    started_at: float  # when the bencher started
    phase: Phase
    waiting_for: str = ""
    error: str = ""  # This is set only in the failed phase.
    warning: str = ""
    model: str = ""  # MODEL_NAME, or else the name that the engine lists
    models: tuple[str, ...] = ()  # every name that clients can ask for
    # These lengths are in tokens. A model is left out if the engine does not give its length.
    context_lengths: dict[str, int] = {}
    score: float = 0
    # The score was set by hand or by the profile, so traffic never corrects it.
    score_is_given: bool = False
    score_is_first: bool = False  # No full benchmark has ended yet.
    costs: Costs | None = None  # If this is None, a request's workload is what it asks for.
    limits: Limits = field(default_factory=Limits)
    curve: tuple[CurvePoint, ...] = ()
    # The engine has loaded, and has no fault other than a failed benchmark.
    measurable: bool = False
    metrics_problem: str = ""
    benchmark: BenchmarkRun | None = None
    # A longer benchmark is running on the ready engine. It stops when a request arrives.
    measures_further: bool = False
    # A value above 0 identifies a test request that needs a slot in the proxy's queue.
    wanted_turn: float = 0


class EngineMetrics(Struct, frozen=True, kw_only=True, tag="pressure"):
    """The bencher publishes each reading of the engine's metrics. A missing metric is None."""

    waiting: float | None = None
    running: float | None = None
    kv_usage: float | None = None


class TokenCounts(Struct, frozen=True, kw_only=True, tag="tokens"):
    """The bencher publishes the engine's own token counters, which start with the engine."""

    prompt: float | None = None  # This includes the cached tokens.
    cached: float | None = None
    answer: float | None = None


class JobSummary(Struct, frozen=True, kw_only=True):
    """This is one row of the status page's list of jobs."""

    id: str
    route: str
    state: str
    age_s: float  # since it was submitted
    error: str = ""


class JobCounts(Struct, frozen=True, kw_only=True):
    queued: int
    running: int
    ended: int  # This counts only jobs that have not expired.
    stored_bytes: int
    # This lists some running jobs, the next few in the queue, and the last to end.
    latest: tuple[JobSummary, ...]


class ProxyState(Struct, frozen=True, kw_only=True, tag="proxy"):
    """The proxy publishes this heartbeat once a second, and when it starts or stops admitting."""

    started_at: float
    score: float = 0  # This is above 0 only while the proxy admits requests.
    waiting_for: str = ""
    error: str = ""
    warning: str = ""
    draining: bool = False
    stopped: bool = False  # This is the last heartbeat, and every event is in the stream.
    at_engine: int = 0
    waiting: int = 0
    longest_wait_s: float = 0
    # This is the time of the last reply byte or, if later, when an idle engine was given work. It
    # is on the proxy's monotonic clock, so others can only tell whether it has changed.
    last_byte_at: float = 0
    served_ago_s: float | None = None  # since the last byte of a successful reply
    held_requests: int = 0  # ended requests that are not written to Redis yet
    backlog_requests: int = 0  # ended requests in Redis that are not acknowledged yet
    refusals: dict[str, int] = {}  # counts by cause, since the proxy started
    offer: Offer | None = None
    jobs: JobCounts | None = None  # This is None if the worker holds no jobs.
    deliveries: int = 0  # uploads and webhooks that are still pending
    # This repeats the bencher's `wanted_turn` while its test request holds a slot.
    given_turn: float = 0
    file_hangs: bool = False  # The hosted worker.py has stopped responding.


class BootState(Struct, frozen=True, kw_only=True, tag="boot"):
    """The reporter publishes the time of the worker's boot once a second."""

    began_at: float


Signal = BootState | EngineState | EngineMetrics | ProxyState | TokenCounts
