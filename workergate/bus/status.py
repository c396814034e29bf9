"""The body of GET /status, which the page, /metrics and `workergate status` all show."""

from msgspec import Struct

from workergate.bus.signals import CurvePoint, EngineMetrics, JobCounts, Limits


class Heartbeat(Struct, kw_only=True):
    alive: bool
    silent_s: float | None  # None: never heard


class Report(Struct, kw_only=True):
    """The last status that the control plane acknowledged."""

    at: float
    address: str
    max_perf: float
    cur_load: float
    error_msg: str


class Tokens(Struct, kw_only=True):
    prompt: int = 0
    answer: int = 0


class Status(Struct, kw_only=True):
    ready: bool  # it admits requests, and the control plane knows
    state: str  # loading, benchmarking, ready, failed, draining or unavailable
    waiting_for: str
    error: str
    warning: str
    url: str
    score: float
    load: float
    working: int
    sessions: int
    waiting: int
    longest_wait_s: float
    backlog: int
    last_report: Report | None
    report_problem: str
    services: dict[str, Heartbeat]
    engine: EngineMetrics | None  # None: no recent reading of its metrics
    limits: Limits
    curve: tuple[CurvePoint, ...]
    outcomes: dict[str, int]
    refusals: dict[str, int]
    set_aside: int = 0  # stored items that could not be used
    workload_mode: str = "requested"  # the one in use
    workload_note: str = ""  # why that is not the one that was asked for
    measured_score: float | None = None  # the benchmark's, which `score` corrects
    utilisation: float | None = None  # reported load over score, in the last minute
    mean_workload: float | None = None  # of the latest requests that were served
    tokens: Tokens | None = None  # since the reporter started
    estimated_tokens: Tokens | None = None  # those of them that the engine did not count
    jobs: JobCounts | None = None
    deliveries: int = 0  # uploads and webhooks that are still owed
    has_tokens: bool = True  # False: none of the engine's routes reads or writes any
    is_complete: bool = True  # False: asked without the key, so others' text is withheld
