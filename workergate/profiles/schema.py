"""This module defines the schema of a profile, such as those in `config/engines/`.

As with the settings, a value's annotation carries its reader. `docs/profiles.md` explains the keys.
"""

import re
from typing import Annotated, Any, Literal

from msgspec import Struct, field

from workergate.profiles.manifest import Manifest
from workergate.runtime.reply_headers import may_be_forwarded
from workergate.settings import variables as var


def _hook(text: str) -> str:
    if not (match := re.fullmatch(r"(\w[\w.-]*?)(?:\.py)? *: *(\w+)", text)):
        raise ValueError("a hook such as my_hooks:count_tokens")
    return f"{match[1]}:{match[2]}"


def _url_path(text: str) -> str:
    """Read a URL path. Keep a trailing slash, because some engines tell the two paths apart."""
    if "://" in text or not re.fullmatch(r"[!-~]+", text):
        raise ValueError("a path such as /generate")
    return "/" + text.lstrip("/")


def _header_name(text: str) -> str:
    name = text.title()
    if not re.fullmatch(r"[A-Za-z0-9_-]+", name):
        raise ValueError("a header's name, such as X-Language")
    if not may_be_forwarded(name):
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
    """This workload is the first of these payload fields (dotted paths) that holds a number."""

    first_of: tuple[Text, ...]
    default: NotNegative


class Tokens(Struct, frozen=True, kw_only=True):
    """These payload fields are used to estimate a request's tokens before it runs."""

    prompt: tuple[Text, ...]
    # These hold each answer's token limit. None means the fields of the workload formula.
    limit: tuple[Text, ...] | None = None
    copies: tuple[Text, ...] = ()  # These hold the number of answers to each prompt.
    answers: Flag = True  # This is false for a route that only prefills, such as embeddings.
    usage_of_one: Flag = False  # If true, a reply with several answers counts only one of them.
    # If true, a stream has counts only if its request sets `stream_options.include_usage`.
    stream_usage: Flag = False


class Benchmark(Struct, frozen=True, kw_only=True):
    payload: Hook | dict[str, Any]
    vary: Hook | None = None  # This hook adds placeholders to a payload that is given as data.
    delivered: Hook | None = None
    concurrency: Count = 1
    runs: Count = 3
    warm_up: Flag = True


class Route(Struct, frozen=True, kw_only=True):
    engine_path: UrlPath | None = None
    # An optional route is served only if OPENAI_ROUTES or BENCHMARK_ROUTE names it.
    optional: Flag = False
    # This replaces the payload with its `input`: "always" if that is set, or only if it is an
    # "object".
    unwrap: Unwrap = "never"
    needs_model: Flag = False
    # These payload fields hold files. With any, the engine gets a multipart form instead of JSON.
    files: tuple[Text, ...] = ()
    # These headers of the client's are forwarded, besides the usual ones.
    headers: tuple[HeaderName, ...] = ()
    # True means that requests never queue. False means that all such routes together serve one
    # request at a time. None means that `max_concurrency` applies.
    parallel: Flag | None = None
    max_queue_time: NotNegative | None = None  # None means the profile's value.
    # A request has no effect but its reply, so the gateway may move it to another worker.
    repeatable: Flag = False
    workload: NotNegative | FirstOf | Hook = 100.0
    # The next three keys apply only with WORKLOAD_MODE=measured.
    tokens: Tokens | None = None
    # Requests for which this hook returns the same value are expected to take the same time.
    likeness: Hook | None = None
    delivered: Hook | None = None
    parse: Hook | None = None
    parse_in_thread: Flag = False  # Set this for a parse hook that decodes large uploads.
    response: Hook | None = None
    cancel: Hook | None = None
    progress: Hook | None = None  # This hook asks the engine how far a running job is.
    stops_on_disconnect: When = "always"
    # This raises the profile's limit on any worker that serves the route.
    stall_seconds: Positive | None = None
    benchmark: Benchmark | None = None


class ReadyCheck(Struct, frozen=True, kw_only=True):
    """The engine counts as loaded once `hook` accepts the body of a 200 reply to GET `route`."""

    route: UrlPath
    hook: Hook


class About(Struct, frozen=True, kw_only=True):
    """These fields of the JSON at GET `route`, such as a version, affect the engine's speed."""

    route: UrlPath
    fields: tuple[Text, ...]


class Health(Struct, frozen=True, kw_only=True):
    route: UrlPath | Url | None = None
    needs_ready_line: Flag = False
    ready_check: ReadyCheck | None = None
    pause_seconds: NotNegative = 0  # A running engine may fail its probes for this long.
    # If true, the proxy relays a client's GET of the health route to the engine.
    relay: Flag = False


class LogMarkers(Struct, frozen=True, kw_only=True):
    ready: tuple[Marker, ...] = ()
    error: tuple[Marker, ...] = ()  # No healthy start prints these.
    # The engine prints these as it dies, so they also trigger a probe at once.
    fatal: tuple[Marker, ...] = ()
    # No client can cause these lines, so no probe has to confirm them.
    certain: tuple[Marker, ...] = ()
    info: tuple[Marker, ...] = ()


class Metrics(Struct, frozen=True, kw_only=True):
    """This names the engine's metrics. Each list has the spellings of one metric, newest first."""

    route: UrlPath = "/metrics"
    switch: Text = ""  # This tells the user how to turn metrics on, if they are off.
    waiting: tuple[Text, ...] = ()
    running: tuple[Text, ...] = ()
    kv_usage: tuple[Text, ...] = ()
    progress: tuple[Text, ...] = ()  # These counters change while the engine works.
    prompt_tokens: tuple[Text, ...] = ()  # This count includes cached tokens.
    cached_tokens: tuple[Text, ...] = ()
    answer_tokens: tuple[Text, ...] = ()


class Launch(Struct, frozen=True, kw_only=True):
    """This says how Compose, an image or, for a user's own model, `up` starts the engine."""

    image: Text = ""  # This is the upstream image, at a pinned version.
    # Compose uses this image by default, for an engine that can run without a GPU.
    cpu_image: Text = ""
    warning: Text = ""  # `workergate build` prints this warning about the image.
    command: Text = ""  # An empty command means that there is no engine.
    environment: dict[Text, Text] = field(default_factory=dict)
    # This variable overrides MODEL_NAME. It is empty if the engine takes no model.
    model_variable: Text = ""
    default_model: Text = ""  # Only Compose uses this default.
    arguments_variable: Text = ""
    arguments_file: Text = ""  # The images read more arguments from this file.
    # These variables also affect the engine's speed. `*` in a name stands for any text.
    variables: tuple[Text, ...] = ()
    # For an engine that listens only on loopback, Compose relays 18000, 18001, ... to these ports.
    loopback_ports: tuple[Annotated[int, var.port], ...] = ()
    # These keys are added to the engine's Compose service.
    compose: dict[str, Any] = field(default_factory=dict)
    # The next four keys are for a user's own model.
    dockerfile: Text = ""  # This builds the base image, in place of `image`.
    packages: tuple[Text, ...] = ()  # pip installs these.
    system_packages: tuple[Text, ...] = ()  # apt installs these.
    gpu: Flag = False

    # The loader sets this field. It is not a key of the file.
    folder: str = ""  # This is the folder of the user's profile, or empty for a built-in one.

    @property
    def needs_own_image(self) -> bool:
        return bool(self.image or self.dockerfile or self.system_packages)


class Profile(Struct, frozen=True, kw_only=True):
    description: Text = ""
    # These are other values of BACKEND that select the profile.
    aliases: tuple[Annotated[str, str.lower], ...] = ()
    engine_url: Url | None = None  # None means that there is no engine, only sessions.
    model_log: Annotated[str, _file_path] | None = None
    requires: tuple[Annotated[str, str.upper], ...] = ()  # These variables must be set.
    needs_model: Flag = False  # This sets `needs_model` on every route.
    models_route: UrlPath | None = None  # This route lists the engine's models in OpenAI's format.
    about: About | None = None
    max_concurrency: Count | None = None
    max_queue_time: NotNegative | None = None
    max_sessions: Annotated[int, var.whole(0)] = 10  # 0 means no limit.
    # A session may name these as its close route. None allows those of `routes`.
    on_close_routes: tuple[UrlPath, ...] = ()  # the engine's paths that a session may name
    loading_seconds: Positive = 3600
    stall_seconds: Positive | None = None
    score: Positive | None = None  # This fixed score is reported instead of a benchmark's.
    # POST /release on this loopback port ends every session.
    release_port: Annotated[int, var.port] | None = None
    health: Health = field(default_factory=Health)
    log: LogMarkers = field(default_factory=LogMarkers)
    metrics: Metrics | None = None
    launch: Launch = field(default_factory=Launch)
    routes: dict[UrlPath, Route] = field(default_factory=dict)
    benchmark_route: UrlPath | None = None

    # The loader sets these fields. They are not keys of the file. `places` has the lines of the
    # user's hooks and placeholders, for error messages.
    name: str = ""
    places: dict[str, SourceLocation] = field(default_factory=dict)
    manifest: Manifest | None = None  # A hosted worker.py has one once it has called `run`.

    @property
    def benchmark_concurrency(self) -> int | None:
        """Return the concurrency limit of the benchmark's route, or None if it has no limit."""
        parallel = self.routes.get(self.benchmark_route or "", Route()).parallel
        return self.max_concurrency if parallel is None else None if parallel else 1

    @property
    def health_url(self) -> str | None:
        route = self.health.route
        return f"{self.engine_url}{route}" if route and route.startswith("/") else route
