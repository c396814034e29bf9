"""Every environment variable, read once and validated. `docs/configuration.md` explains them.

A field is its variable's name in lower case; its annotation carries the reader. None leaves the
choice to the profile, which `load_profile` merges these into.
"""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import quote, urlsplit

import msgspec

from workergate import variables as var
from workergate.boot_error import VAST_CONTROL_PLANE
from workergate.errors import SetupError
from workergate.redaction import HIDDEN, is_secret

VAST_CONSOLE = "https://console.vast.ai"
LOOPBACK = "127.0.0.1"
MB = 1_000_000
REDIS_SOCKET = "redis.sock"

_MODEL_VARIABLES = ("VLLM_MODEL", "SGLANG_MODEL", "LLAMA_MODEL", "OLLAMA_MODEL", "MODEL_ID")
_ENGINES_READ_THESE_TOO = ("LOG_LEVEL", "LOG_FORMAT")
_COMMENT = re.compile(r"#(\s|$|[^#].*\s)")
_LONGEST_SOCKET_PATH = 107


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    # The engine
    backend: Annotated[str, str.lower] = ""
    engine_profile: Annotated[Path | None, var.path] = None
    model_name: Annotated[str, str] = ""
    model_server_url: Annotated[str | None, var.url] = None
    model_log: Annotated[Path | None, var.path] = None
    rotate_model_log: Annotated[bool, var.flag] = False
    model_health_endpoint: Annotated[str | None, var.route_or_url] = None
    model_load_log_msg: Annotated[tuple[str, ...] | None, var.lines] = None
    model_error_log_msgs: Annotated[tuple[str, ...] | None, var.lines] = None
    model_info_log_msgs: Annotated[tuple[str, ...] | None, var.lines] = None
    engine_api_key: Annotated[str, var.secret] = ""
    engine_metrics_key: Annotated[str, var.secret] = ""
    openai_routes: Annotated[tuple[str, ...] | None, var.commas(var.route)] = None
    comfy_model: Annotated[str | None, var.choice("sd3", "flux")] = None
    comfyui_api_base: Annotated[str, var.url] = "http://127.0.0.1:18188"
    null_control_port: Annotated[int | None, var.port] = None
    backend_health_url: Annotated[str | None, var.url] = None
    loading_seconds: Annotated[float | None, var.positive] = None
    stall_seconds: Annotated[float | None, var.positive] = None
    probe_seconds: Annotated[float, var.positive] = 5

    # The benchmark
    benchmark_mode: Annotated[str, var.choice("sweep", "fixed")] = "sweep"
    benchmark_seconds: Annotated[float, var.positive] = 60
    benchmark_route: Annotated[str | None, var.route] = None
    benchmark_embed_chars: Annotated[int, var.whole(1)] = 600
    benchmark_speech_voice: Annotated[str, str] = ""
    benchmark_json_path: Annotated[Path | None, var.path] = None
    benchmark_test_width: Annotated[int, var.whole(1)] = 512
    benchmark_test_height: Annotated[int, var.whole(1)] = 512
    benchmark_test_steps: Annotated[int, var.whole(1)] = 20

    # Admission
    max_queue_time: Annotated[float | None, var.not_negative] = None
    max_concurrency: Annotated[int | None, var.whole(1)] = None
    max_sessions: Annotated[int | None, var.whole(0)] = None
    slo_ttft_seconds: Annotated[float | None, var.positive] = None
    target_waiting: Annotated[float | None, var.not_negative] = None
    kv_ceiling: Annotated[float | None, var.share] = None

    # The control plane
    report_addr: Annotated[tuple[str, ...], var.commas(var.url)]
    container_id: Annotated[int, var.whole(0)]
    master_token: Annotated[str, var.secret] = ""
    protocol_version: Annotated[str, var.choice("1.1.0", "0.2.0")] = "1.1.0"
    unsecured: Annotated[bool, var.flag] = False
    force_update_file: Annotated[Path, var.path] = Path("/.force_update")

    # Listeners
    worker_host: Annotated[str, var.host]
    worker_port: Annotated[int, var.port]
    worker_http_port: Annotated[int, var.port]
    worker_inner_url: Annotated[str | None, var.url] = None
    public_ipaddr: Annotated[str, var.host]
    use_ssl: Annotated[bool, var.flag]
    sign_cert_url: Annotated[str, var.url]
    tls_cert_file: Annotated[Path | None, var.path] = None
    tls_key_file: Annotated[Path | None, var.path] = None
    status_host: Annotated[str, var.host] = LOOPBACK
    status_port: Annotated[int, var.port] = 9300

    # The bundled router
    router_host: Annotated[str, var.host] = LOOPBACK
    router_port: Annotated[int, var.port]
    router_url: Annotated[str, var.url]
    router_api_key: Annotated[str, var.secret] = ""
    gateway_retry_seconds: Annotated[float, var.not_negative] = 30

    # The processes
    state_dir: Annotated[Path, var.path]
    redis_url: Annotated[str, var.redis_url]
    drain_seconds: Annotated[float, var.positive]
    proxy_silence_seconds: Annotated[float, var.positive] = 10
    log_level: Annotated[str, var.log_level] = "info"
    log_format: Annotated[str, var.choice("text", "json")] = "text"

    # Limits
    max_body_mb: Annotated[float, var.positive] = 100
    max_buffered_mb: Annotated[float, var.positive] = 512
    max_unverified_mb: Annotated[float, var.positive] = 256
    max_ticket_bytes: Annotated[int, var.whole(1)] = 8192
    header_seconds: Annotated[float, var.positive] = 10
    idle_seconds: Annotated[float, var.positive] = 75
    body_seconds: Annotated[float, var.positive] = 60
    send_seconds: Annotated[float, var.positive] = 60
    max_connections: Annotated[int, var.whole(1)] = 4096
    max_held_requests: Annotated[int, var.whole(1)] = 200_000
    max_backlog_requests: Annotated[int, var.whole(1)] = 1_000_000

    # Worked out from the above
    worker_url: str
    bundled_router: bool
    bundled_redis: bool
    redis_namespace: str = ""  # tells apart the workers that share a Redis
    warnings: tuple[str, ...] = ()

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        fields = msgspec.structs.asdict(self).items()
        return [(name, HIDDEN if value and is_secret(name) else value) for name, value in fields]

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"


READERS: dict[str, Callable[[str], Any]] = {
    field.name.upper(): field.type.__metadata__[0]
    for field in msgspec.structs.fields(Settings)
    if hasattr(field.type, "__metadata__")
}


def read_variable(
    environ: Mapping[str, str], name: str, reader: Callable[[str], Any] | None = None
) -> Any:
    """The variable's value, or None if it is unset or empty."""
    text = environ.get(name, "").strip()
    if not text:
        return None
    if _COMMENT.match(text):
        raise SetupError(
            f"{name} holds a comment, which is what Compose makes of `{name}= # comment`; "
            "put the comment on a line of its own"
        )
    try:
        return (reader or READERS[name])(text)
    except ValueError as advice:
        shown = "not valid" if is_secret(name) or "@" in text else repr(text)
        raise SetupError(f"{name} is {shown}; use {advice}") from None


def read_settings(environ: Mapping[str, str]) -> Settings:
    values = _read_given(environ)
    on_instance = "container_id" in values
    _default_addresses(values, environ)
    _default_state(values, environ)
    if not values["bundled_redis"]:
        place = "" if on_instance else f"@{values['public_ipaddr']}"
        values["redis_namespace"] = f"{values['container_id']}{place}"
    values.setdefault("drain_seconds", 8 if on_instance else 120)  # Vast kills after 10 s
    values.setdefault("engine_metrics_key", values.get("engine_api_key", ""))
    models = (read_variable(environ, name, str) for name in _MODEL_VARIABLES)
    values.setdefault("model_name", next(filter(None, models), ""))
    settings = Settings(**values)
    _check_together(settings)
    return settings


def _read_given(environ: Mapping[str, str]) -> dict[str, Any]:
    values: dict[str, Any] = {"warnings": ()}
    for name in READERS:
        try:
            if (value := read_variable(environ, name)) is not None:
                values[name.lower()] = value
        except SetupError as error:
            if name not in _ENGINES_READ_THESE_TOO:
                raise
            values["warnings"] += (f"{error}. It is left to the engine",)
    return values


def http_url(host: str, port: int, *, tls: bool = False) -> str:
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def local_url(host: str, port: int, *, tls: bool = False) -> str:
    """Where this machine reaches a listener that is bound to `host`."""
    return http_url({"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port, tls=tls)


def _is_vast(address: str) -> bool:
    return f".{urlsplit(address).hostname}".endswith(".vast.ai")


def _default_addresses(values: dict[str, Any], environ: Mapping[str, str]) -> None:
    router_port = values.setdefault("router_port", 8080)
    values.setdefault("router_url", local_url(values.get("router_host", LOOPBACK), router_port))
    bundled = values["bundled_router"] = not {"report_addr", "container_id"} & values.keys()
    addresses = values.setdefault(
        "report_addr", (values["router_url"] if bundled else VAST_CONTROL_PLANE,)
    )
    on_vast = any(map(_is_vast, addresses))
    port = values.setdefault("worker_port", 3000)
    mapped_port = read_variable(environ, f"VAST_TCP_PORT_{port}", var.port)
    if on_vast:
        needed = {name: values.get(name.lower()) for name in ("CONTAINER_ID", "PUBLIC_IPADDR")}
        for name, value in (needed | {f"VAST_TCP_PORT_{port}": mapped_port}).items():
            if value is None:
                raise SetupError(
                    f"{name} is not set, and Vast's control plane needs it; "
                    f"run on a Vast instance that opens port {port}, or set it yourself"
                )
    # Without a public address, tickets name loopback, and nobody else could use the port.
    everywhere = "::" if ":" in values.get("public_ipaddr", "") else "0.0.0.0"
    values.setdefault("worker_host", everywhere if "public_ipaddr" in values else LOOPBACK)
    values.setdefault("public_ipaddr", LOOPBACK)
    values.setdefault("container_id", mapped_port or port)  # unique among one host's workers
    values.setdefault("worker_http_port", port + 1)
    values.setdefault("use_ssl", on_vast)
    signer = VAST_CONSOLE if on_vast else addresses[0]
    values.setdefault("sign_cert_url", f"{signer}/api/v0/sign_cert")
    values["worker_url"] = http_url(
        values["public_ipaddr"], mapped_port or port, tls=values["use_ssl"]
    )


def read_state_dir(environ: Mapping[str, str]) -> Path:
    state_dir: Path | None = read_variable(environ, "STATE_DIR")
    if state_dir:
        return state_dir
    if environ.get("CONTAINER_ID", "").strip():
        parent = read_variable(environ, "WORKSPACE_DIR", var.path) or "/workspace"
    else:
        parent = read_variable(environ, "XDG_STATE_HOME", var.path) or Path.home() / ".local/state"
    return Path(parent) / "workergate"


def _default_state(values: dict[str, Any], environ: Mapping[str, str]) -> None:
    values["state_dir"] = read_state_dir(environ)
    values["bundled_redis"] = "redis_url" not in values
    if values["bundled_redis"]:
        socket = values["state_dir"] / REDIS_SOCKET
        if len(bytes(socket)) > _LONGEST_SOCKET_PATH:
            raise SetupError(
                f"STATE_DIR is too long to hold Redis's socket ({socket}); "
                "use a shorter one, or set REDIS_URL"
            )
        values["redis_url"] = f"unix://{quote(str(socket))}"


def _check_together(settings: Settings) -> None:
    if settings.worker_http_port > 65535:
        raise SetupError("WORKER_PORT is 65535, which leaves no next port; set WORKER_HTTP_PORT")
    if (settings.tls_cert_file is None) != (settings.tls_key_file is None):
        raise SetupError("TLS_CERT_FILE and TLS_KEY_FILE go together; set both or neither")
    for name in ("max_unverified_mb", "max_buffered_mb"):
        if getattr(settings, name) < settings.max_body_mb:
            raise SetupError(
                f"{name.upper()} is {getattr(settings, name):g}, too small for one body of "
                f"MAX_BODY_MB ({settings.max_body_mb:g}); raise it"
            )
