"""This is the body of GET /status, which the page, /metrics and `workergate status` all show."""

from msgspec import Struct

from workergate.bus.signals import CurvePoint, EngineMetrics, JobCounts, Limits


class Heartbeat(Struct, kw_only=True):
    alive: bool
    silent_s: float | None  # This is None if the service has never been seen.


class Report(Struct, kw_only=True):
    """This is the last status that the control plane acknowledged."""

    at: float
    address: str
    max_perf: float
    cur_load: float
    error_msg: str


class Tokens(Struct, kw_only=True):
    prompt: int = 0
    answer: int = 0


class Status(Struct, kw_only=True):
    ready: bool  # The worker admits requests, and the control plane knows it.
    # The state is loading, benchmarking, ready, failed, draining or unavailable. "unavailable"
    # means that the engine is ready but the proxy cannot admit requests.
    state: str
    waiting_for: str
    error: str
    warning: str
    url: str
    score: float
    load: float
    working: int  # the open requests and jobs, including queued ones
    sessions: int
    # This is the length of the proxy's queue, which holds only the next of the queued jobs.
    waiting: int
    longest_wait_s: float
    backlog: int  # These requests have ended, but the control plane has not acknowledged them.
    last_report: Report | None
    report_problem: str
    services: dict[str, Heartbeat]
    engine: EngineMetrics | None  # This is None without a recent reading of the metrics.
    limits: Limits  # the benchmark's admission limits
    curve: tuple[CurvePoint, ...]  # the benchmark's steps
    outcomes: dict[str, int]
    refusals: dict[str, int]
    version: str = ""  # workergate's version, and then DEPLOYED_VERSION
    set_aside: int = 0  # stored items that could not be used
    workload_mode: str = "requested"  # the mode in use
    workload_note: str = ""  # why the mode in use is not the configured one
    measured_score: float | None = None  # the benchmark's score, before traffic corrects it
    score_is_first: bool = False  # It comes from a few seconds of measuring, not a full benchmark.
    utilisation: float | None = None  # the last minute's reported load divided by the score
    mean_workload: float | None = None  # the mean over the latest served requests
    tokens: Tokens | None = None  # since the reporter started
    estimated_tokens: Tokens | None = None  # the part of `tokens` that the engine did not count
    jobs: JobCounts | None = None
    deliveries: int = 0  # uploads and webhooks that are still pending
    has_tokens: bool = True  # This is False if none of the engine's routes deals in tokens.
    # This is False for a caller without the status key, who is not shown text that can quote an
    # engine or a client.
    is_complete: bool = True
