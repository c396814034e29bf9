"""What a profile says about an engine: the schema of `config/engines/*.yaml`."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

Hook = Annotated[str, Meta(pattern=r"^[\w.]+:\w+$")]
UrlPath = Annotated[str, Meta(pattern=r"^/[!-~]*$")]
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0)]
NotNegative = Annotated[float, Meta(ge=0)]


class _Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class FirstOf(_Section, frozen=True, kw_only=True):
    """A workload formula: the first of these payload fields (dotted paths) that is a number."""

    first_of: tuple[str, ...]
    default: NotNegative


class Benchmark(_Section, frozen=True, kw_only=True):
    payload: Hook | dict[str, Any]
    delivered: Hook | None = None
    concurrency: Count = 1
    runs: Count = 3


class Route(_Section, frozen=True, kw_only=True):
    engine_path: UrlPath | None = None
    # Replace the payload with its `input`: whenever that is set, or only if it is an object.
    unwrap: Literal["never", "always", "object"] = "never"
    needs_model: bool = False
    workload: NotNegative | FirstOf | Hook = 100.0
    parse: Hook | None = None
    response: Hook | None = None
    cancel: Hook | None = None
    benchmark: Benchmark | None = None


class Health(_Section, frozen=True, kw_only=True):
    route: str | None = None  # a path on the engine, or a whole URL
    needs_ready_line: bool = False
    relay: bool = False  # the proxy answers GET on the same path with the engine's answer


class LogMarkers(_Section, frozen=True, kw_only=True):
    ready: tuple[str, ...] = ()
    error: tuple[str, ...] = ()  # fail a loading engine
    fatal: tuple[str, ...] = ()  # fail a ready one too
    info: tuple[str, ...] = ()


class Metrics(_Section, frozen=True, kw_only=True):
    """Each list holds the spellings of one metric, newest first."""

    route: UrlPath = "/metrics"
    switch: str = ""  # how to turn metrics on, for the message when they are off
    waiting: tuple[str, ...] = ()
    running: tuple[str, ...] = ()
    kv_usage: tuple[str, ...] = ()
    progress: tuple[str, ...] = ()  # counters that move while the engine works


class Profile(_Section, frozen=True, kw_only=True):
    name: str
    description: str = ""
    engine_url: str | None = None  # None: there is no engine, only sessions
    model_log: str | None = None
    requires: tuple[str, ...] = ()  # variables that must be set
    max_concurrency: Count | None = None
    max_queue_time: NotNegative | None = None
    max_sessions: Count = 10
    loading_seconds: Positive = 3600
    stall_seconds: Positive | None = None
    score: Positive | None = None  # reported instead of a benchmark's
    release_port: int | None = None  # POST /release on this loopback port ends every session
    health: Health = field(default_factory=Health)
    log: LogMarkers = field(default_factory=LogMarkers)
    metrics: Metrics | None = None
    routes: dict[UrlPath, Route] = field(default_factory=dict)
    default_routes: tuple[UrlPath, ...] | None = None  # None: all of them
    benchmark_route: UrlPath | None = None

    @property
    def health_url(self) -> str | None:
        route = self.health.route
        return f"{self.engine_url}{route}" if route and route.startswith("/") else route
