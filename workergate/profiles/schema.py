"""What a profile says about an engine: the schema of `config/engines/*.yaml`.

As with the settings, a value's annotation carries its reader. `docs/profiles.md` explains the keys.
"""

import re
from typing import Annotated, Any, Literal

from msgspec import Struct, field

from workergate.profiles.manifest import Manifest
from workergate.runtime.reply_headers import NOT_PASSED
from workergate.settings import variables as var

_OWN_HEADERS = re.compile(
    r"(Proxy-)?Authorization|(X-)?Api-Key|Cookie|Host|Expect|Content-.*|Accept-Encoding"
    r"|X-Request-Id|Trace(parent|state)|X-Workergate-.*"
)


def _hook(text: str) -> str:
    if not (match := re.fullmatch(r"(\w[\w.-]*?)(?:\.py)? *: *(\w+)", text)):
        raise ValueError("a hook such as my_hooks:count_tokens")
    return f"{match[1]}:{match[2]}"


def _url_path(text: str) -> str:
    """Keeps a trailing slash, because some engines tell the two paths apart."""
    if "://" in text or not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a path such as /generate")
    return "/" + text.lstrip("/")


def _header_name(text: str) -> str:
    name = text.title()
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("a header's name, such as X-Language")
    if _OWN_HEADERS.fullmatch(name) or name.lower() in NOT_PASSED:
        raise ValueError("another header, because this one is a credential or the worker's own")
    return name


def _file_path(text: str) -> str:
    return str(var.path(text))


def _marker(text: str) -> str:
    if text[0] in "\u2018\u201c":
        raise ValueError("straight quotes around the text")
    return text


Text = Annotated[str, str]
Flag = Annotated[bool, var.flag]
Count = Annotated[int, var.whole(1)]
Positive = Annotated[float, var.positive]
NotNegative = Annotated[float, var.not_negative]
Hook = Annotated[str, _hook]
UrlPath = Annotated[str, _url_path]
Url = Annotated[str, var.url]
HeaderName = Annotated[str, _header_name]
Marker = Annotated[str, _marker]
Unwrap = Annotated[Literal["never", "always", "object"], var.choice("never", "always", "object")]
When = Annotated[
    Literal["always", "streaming", "never"], var.choice("always", "streaming", "never")
]


class SourceLocation(Struct, frozen=True):
    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}, line {self.line}"


class FirstOf(Struct, frozen=True, kw_only=True):
    """A workload formula: the first of these payload fields (dotted paths) that is a number."""

    first_of: tuple[Text, ...]
    default: NotNegative


class Tokens(Struct, frozen=True, kw_only=True):
    """The payload's fields from which a request's tokens are foreseen."""

    prompt: tuple[Text, ...]
    limit: tuple[Text, ...] | None = None  # of each answer; None: the workload formula's fields
    copies: tuple[Text, ...] = ()  # how many answers each prompt gets
    answers: Flag = True  # false: it only reads, as for embeddings
    usage_of_one: Flag = False  # a reply with several answers gives the counts of only one


class Benchmark(Struct, frozen=True, kw_only=True):
    payload: Hook | dict[str, Any]
    vary: Hook | None = None  # adds placeholders to a payload that is given as data
    delivered: Hook | None = None
    concurrency: Count = 1
    runs: Count = 3
    warm_up: Flag = True


class Route(Struct, frozen=True, kw_only=True):
    engine_path: UrlPath | None = None
    optional: Flag = False  # served only if OPENAI_ROUTES or BENCHMARK_ROUTE names it
    # Replace the payload with its `input`: whenever that is set, or only if it is an object.
    unwrap: Unwrap = "never"
    needs_model: Flag = False
    headers: tuple[HeaderName, ...] = ()  # the client's that go on, beside the usual ones
    # true: it never waits in a queue. false: all such routes take turns. None: `max_concurrency`.
    parallel: Flag | None = None
    max_queue_time: NotNegative | None = None  # None: the profile's
    workload: NotNegative | FirstOf | Hook = 100.0
    # These three are for WORKLOAD_MODE=measured.
    tokens: Tokens | None = None
    likeness: Hook | None = None  # jobs for which it returns the same are timed together
    delivered: Hook | None = None
    parse: Hook | None = None
    parse_in_thread: Flag = False  # for a hook that decodes large uploads
    response: Hook | None = None
    cancel: Hook | None = None
    progress: Hook | None = None  # asks the engine how far a running job is
    stops_on_disconnect: When = "always"
    stall_seconds: Positive | None = None  # raises the profile's while this route is served
    benchmark: Benchmark | None = None


class ReadyCheck(Struct, frozen=True, kw_only=True):
    """Counts as the ready line once `hook` accepts the body of a 200 reply to GET `route`."""

    route: UrlPath
    hook: Hook


class About(Struct, frozen=True, kw_only=True):
    """Fields of the JSON at GET `route` that change the engine's speed, such as its version."""

    route: UrlPath
    fields: tuple[Text, ...]


class Health(Struct, frozen=True, kw_only=True):
    route: UrlPath | Url | None = None
    needs_ready_line: Flag = False
    ready_check: ReadyCheck | None = None
    pause_seconds: NotNegative = 0  # how long a running engine may fail its probes
    relay: Flag = False  # the proxy answers GET on the same path with the engine's answer


class LogMarkers(Struct, frozen=True, kw_only=True):
    ready: tuple[Marker, ...] = ()
    error: tuple[Marker, ...] = ()  # no healthy start prints these
    fatal: tuple[Marker, ...] = ()  # the engine's last words, which also have it probed at once
    certain: tuple[Marker, ...] = ()  # no client can cause these, so they need no probe
    info: tuple[Marker, ...] = ()


class Metrics(Struct, frozen=True, kw_only=True):
    """Each list holds the spellings of one metric, newest first."""

    route: UrlPath = "/metrics"
    switch: Text = ""  # how to turn metrics on, for the message when they are off
    waiting: tuple[Text, ...] = ()
    running: tuple[Text, ...] = ()
    kv_usage: tuple[Text, ...] = ()
    progress: tuple[Text, ...] = ()  # counters that move while the engine works
    prompt_tokens: tuple[Text, ...] = ()  # with those from the cache
    cached_tokens: tuple[Text, ...] = ()
    answer_tokens: tuple[Text, ...] = ()


class Launch(Struct, frozen=True, kw_only=True):
    """How the engine is started: by Compose, in an image and, if it is the user's, by `up`."""

    image: Text = ""  # the upstream one, pinned
    cpu_image: Text = ""  # Compose's default, for an engine that can do without a GPU
    warning: Text = ""  # about the image
    command: Text = ""  # empty: there is no engine
    environment: dict[Text, Text] = field(default_factory=dict)
    model_variable: Text = ""  # wins over MODEL_NAME; empty: the engine takes no model
    default_model: Text = ""  # under Compose
    arguments_variable: Text = ""
    arguments_file: Text = ""  # in the images
    variables: tuple[Text, ...] = ()  # others that change its speed; `*` stands for any text
    # For an engine that insists on loopback: Compose passes 18000, 18001, ... on to these.
    loopback_ports: tuple[Annotated[int, var.port], ...] = ()
    compose: dict[str, Any] = field(default_factory=dict)  # further keys of its container
    # For a model of the user's own
    dockerfile: Text = ""  # builds the base, in place of `image`
    packages: tuple[Text, ...] = ()  # for pip
    system_packages: tuple[Text, ...] = ()  # for apt
    gpu: Flag = False

    # Not a key of the file
    folder: str = ""  # of the user's profile that has this section; empty for a built-in one

    @property
    def needs_own_image(self) -> bool:
        return bool(self.image or self.dockerfile or self.system_packages)


class Profile(Struct, frozen=True, kw_only=True):
    description: Text = ""
    aliases: tuple[Annotated[str, str.lower], ...] = ()  # other values of BACKEND
    engine_url: Url | None = None  # None: there is no engine, only sessions
    model_log: Annotated[str, _file_path] | None = None
    requires: tuple[Annotated[str, str.upper], ...] = ()  # variables that must be set
    needs_model: Flag = False  # on every route
    models_route: UrlPath | None = None  # names the model, in OpenAI's format
    about: About | None = None
    max_concurrency: Count | None = None
    max_queue_time: NotNegative | None = None
    max_sessions: Annotated[int, var.whole(0)] = 10  # 0: no limit
    on_close_routes: tuple[UrlPath, ...] | None = None  # None: those of `routes`
    loading_seconds: Positive = 3600
    stall_seconds: Positive | None = None
    score: Positive | None = None  # reported instead of a benchmark's
    # POST /release on this loopback port ends every session.
    release_port: Annotated[int, var.port] | None = None
    health: Health = field(default_factory=Health)
    log: LogMarkers = field(default_factory=LogMarkers)
    metrics: Metrics | None = None
    launch: Launch = field(default_factory=Launch)
    routes: dict[UrlPath, Route] = field(default_factory=dict)
    benchmark_route: UrlPath | None = None

    # Not keys of the file
    name: str = ""
    places: dict[str, SourceLocation] = field(
        default_factory=dict
    )  # of the user's hooks and placeholders
    manifest: Manifest | None = None  # of a hosted worker.py, once it has called `run`

    @property
    def benchmark_concurrency(self) -> int | None:
        """The most requests that the engine gets at once on the route that is measured."""
        parallel = self.routes.get(self.benchmark_route or "", Route()).parallel
        return self.max_concurrency if parallel is None else None if parallel else 1

    @property
    def health_url(self) -> str | None:
        route = self.health.route
        return f"{self.engine_url}{route}" if route and route.startswith("/") else route
