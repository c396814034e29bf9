"""This module reads settings from the environment, fills in defaults and checks the result."""

import hashlib
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import msgspec

from workergate.errors import SetupError
from workergate.settings import variables as var
from workergate.settings.redaction import is_secret
from workergate.settings.router import RouterSettings
from workergate.settings.service import LOOPBACK, ServiceSettings
from workergate.settings.worker import REDIS_SOCKET, Settings
from workergate.vast.addresses import VAST_CONSOLE, VAST_CONTROL_PLANE

_MODEL_VARIABLES = ("VLLM_MODEL", "SGLANG_MODEL", "LLAMA_MODEL", "OLLAMA_MODEL", "MODEL_ID")
_ENGINES_READ_THESE_TOO = ("LOG_LEVEL", "LOG_FORMAT")
_COMMENT = re.compile(r"#(\S*\s|$)")
_LONGEST_SOCKET_PATH = 107
_ROUTER_IN_COMPOSE = "router"
_BY_AUTHORITY = {"router_ca_file", "router_server_name"}
_HOSTING = {"worker_file", "worker_repo"}

READERS: dict[str, Callable[[str], Any]] = {
    field.name.upper(): field.type.__metadata__[0]
    for owner in (Settings, RouterSettings)
    for field in msgspec.structs.fields(owner)
    if hasattr(field.type, "__metadata__")
}


def read_variable(
    environ: Mapping[str, str], name: str, reader: Callable[[str], Any] | None = None
) -> Any:
    """Return the variable's value, or None if it is unset or empty."""
    text = environ.get(name, "").strip()
    if var.is_unset(name, text):
        return None
    if _COMMENT.match(text) and READERS.get(name) is not var.lines:  # a marker may be any text
        raise SetupError(
            f"{name} holds a comment, which is what Compose makes of `{name}= # comment`; "
            "put the comment on a line of its own"
        )
    try:
        return (reader or READERS[name])(text)
    except ValueError as advice:
        shown = "not valid" if is_secret(name) or "@" in text else repr(text)
        raise SetupError(f"{name} is {shown}; use {advice}") from None


def read_router_settings(environ: Mapping[str, str]) -> RouterSettings:
    values = _read_values(RouterSettings, environ)
    _default_router_address(values)
    # With one of them, the account's key would still go to Vast's own host.
    if ("vast_console_url" in values) != ("vast_autoscaler_url" in values):
        raise SetupError("set both VAST_CONSOLE_URL and VAST_AUTOSCALER_URL, or neither")
    if "vast_endpoints" in values and "vast_api_key" not in values:
        raise SetupError("VAST_ENDPOINTS is set without VAST_API_KEY; give your account's key too")
    settings = RouterSettings(**values)
    _check_http_limits(settings)
    return settings


def read_settings(environ: Mapping[str, str]) -> Settings:
    """Return the worker's settings."""
    values = _read_values(Settings, environ)
    has_id = "container_id" in values
    _default_addresses(values, environ)
    _default_redis(values)
    if not values["bundled_redis"]:
        place = "" if has_id else f"@{values['public_ipaddr']}"
        values["redis_namespace"] = f"{values['container_id']}{place}"
    if not (has_id or values["bundled_router"]):
        values["container_id"] = _id_from_urls(values) or values["container_id"]
        values["in_a_pod"] = "KUBERNETES_SERVICE_HOST" in environ
    values.setdefault("engine_metrics_key", values.get("engine_api_key", ""))
    if _HOSTING & values.keys():  # the file's own method wins
        values["benchmark_mode"] = "fixed"
    if values.get("benchmark_mode") == "fixed":  # such a score compares with the PyWorker's
        values["workload_mode"] = "requested"
    settings = Settings(**values)
    _check_worker(settings)
    _check_http_limits(settings)
    return settings


def _read_values(owner: type[ServiceSettings], environ: Mapping[str, str]) -> dict[str, Any]:
    """Return the owner's variables that are set, with the defaults that every service shares."""
    values: dict[str, Any] = {"warnings": ()}
    for name in filter(READERS.__contains__, map(str.upper, owner.__struct_fields__)):
        try:
            if (value := read_variable(environ, name)) is not None:
                values[name.lower()] = value
        except SetupError as error:
            if name not in _ENGINES_READ_THESE_TOO:
                raise
            values["warnings"] += (f"{error}. It is left to the engine",)
    if ("tls_cert_file" in values) != ("tls_key_file" in values):
        raise SetupError("TLS_CERT_FILE and TLS_KEY_FILE go together; set both or neither")
    if "router_cert_file" in values and _BY_AUTHORITY & values.keys():
        raise SetupError(
            "ROUTER_CERT_FILE trusts one certificate, whatever its authority and name; "
            "unset it, or unset ROUTER_CA_FILE and ROUTER_SERVER_NAME"
        )
    values["state_dir"] = read_state_dir(environ)
    values.setdefault("drain_seconds", 8 if _on_instance(environ) else 120)  # Vast kills after 10 s
    models = (read_variable(environ, name, str) for name in _MODEL_VARIABLES)
    values.setdefault("model_name", next(filter(None, models), ""))
    return values


def http_url(host: str, port: int, *, tls: bool = False) -> str:
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def local_url(host: str, port: int, *, tls: bool = False) -> str:
    """Return the URL at which this machine reaches a listener that is bound to `host`."""
    return http_url({"0.0.0.0": LOOPBACK, "::": "::1"}.get(host, host), port, tls=tls)


def _id_from_urls(values: Mapping[str, Any]) -> int | None:
    """Return an id that tells apart hosts with the same port, or None for a worker at 127.0.0.1.

    The scheme is left out, so that switching TLS on keeps the id.
    """
    urls = [urlsplit(url) for url in (values["worker_url"], values.get("worker_inner_url")) if url]
    if all(url.hostname == LOOPBACK for url in urls):
        return None
    text = " ".join(url._replace(scheme="http").geturl() for url in urls)
    return int.from_bytes(hashlib.blake2s(text.encode(), digest_size=5).digest(), "big")


def _is_vast(address: str) -> bool:
    return f".{urlsplit(address).hostname}".endswith(".vast.ai")


def _on_vast(environ: Mapping[str, str]) -> bool:
    """Return whether the control plane is Vast's."""
    if addresses := read_variable(environ, "REPORT_ADDR"):
        return any(map(_is_vast, addresses))
    return read_variable(environ, "CONTAINER_ID") is not None


def _on_instance(environ: Mapping[str, str]) -> bool:
    """Return whether the machine is Vast's, whichever control plane it reports to."""
    return "VAST_CONTAINERLABEL" in environ or _on_vast(environ)


def _in_image(environ: Mapping[str, str]) -> bool:
    return "WORKERGATE_IMAGE" in environ  # set by images/engine.Dockerfile


def _default_worker_host(public_ipaddr: str | None, environ: Mapping[str, str]) -> str:
    """Return loopback if tickets name it. Any other address may be translated on its way here."""
    if public_ipaddr is None:
        return LOOPBACK
    # In a container, a loopback address that the user gives is the host's, with a published port.
    if var.is_loopback(public_ipaddr) and not _in_image(environ):
        return public_ipaddr
    return "::" if ":" in public_ipaddr else "0.0.0.0"


def _default_router_address(values: dict[str, Any]) -> None:
    """Fill in where the router is called, and pin its certificate if the router is our own."""
    host, port = values.get("router_host", LOOPBACK), values.setdefault("router_port", 8080)
    certificate = values.get("tls_cert_file")
    url = urlsplit(values.setdefault("router_url", local_url(host, port, tls=bool(certificate))))
    called = url.hostname or ""
    is_here = var.is_loopback(called) or called in (host.lower(), _ROUTER_IN_COMPOSE)
    if certificate and is_here and url.port == port:
        if url.scheme != "https":
            raise SetupError(
                "ROUTER_URL begins with http://, but with TLS_CERT_FILE the router speaks only "
                "TLS; use https://"
            )
        if not _BY_AUTHORITY & values.keys():
            values.setdefault("router_cert_file", certificate)


def _default_addresses(values: dict[str, Any], environ: Mapping[str, str]) -> None:
    reports_elsewhere = {"report_addr", "container_id"} & values.keys()
    router = values["bundled_router"] = None if reports_elsewhere else read_router_settings(environ)
    if router:
        values["router_cert_file"] = router.router_cert_file
    addresses = values.setdefault(
        "report_addr", (router.router_url if router else VAST_CONTROL_PLANE,)
    )
    on_vast = _on_vast(environ)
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
    values.setdefault("worker_host", _default_worker_host(values.get("public_ipaddr"), environ))
    values.setdefault("public_ipaddr", LOOPBACK)
    values.setdefault("container_id", mapped_port or port)  # unique among one host's workers
    values.setdefault("worker_http_port", port + 1)
    values.setdefault("use_ssl", on_vast or not var.is_loopback(values["public_ipaddr"]))
    if values["use_ssl"] and "worker_inner_url" in values:  # it leads to the same port
        values["worker_inner_url"] = re.sub("^http:", "https:", values["worker_inner_url"])
    signer = VAST_CONSOLE if on_vast else addresses[0]
    values.setdefault("sign_cert_url", f"{signer}/api/v0/sign_cert")
    values["worker_url"] = http_url(
        values["public_ipaddr"], mapped_port or port, tls=values["use_ssl"]
    )


def read_state_dir(environ: Mapping[str, str]) -> Path:
    state_dir: Path | None = read_variable(environ, "STATE_DIR")
    if state_dir:
        return state_dir
    # Stored data stays where it is, and earlier releases chose the folder by CONTAINER_ID alone.
    earlier = _state_dir(environ, in_workspace=bool(environ.get("CONTAINER_ID", "").strip()))
    if os.path.isdir(earlier):  # noqa: PTH112 - never raises
        return earlier
    return _state_dir(environ, in_workspace=_in_image(environ) or _on_instance(environ))


def _state_dir(environ: Mapping[str, str], *, in_workspace: bool) -> Path:
    if in_workspace:
        parent = read_variable(environ, "WORKSPACE_DIR", var.path) or "/workspace"
    else:
        parent = read_variable(environ, "XDG_STATE_HOME", var.path) or Path.home() / ".local/state"
    return Path(parent) / "workergate"


def check_socket_path(socket: Path) -> None:
    if len(bytes(socket)) > _LONGEST_SOCKET_PATH:
        raise SetupError(f"STATE_DIR is too long to hold a socket ({socket}); use a shorter one")


def _default_redis(values: dict[str, Any]) -> None:
    values["bundled_redis"] = "redis_url" not in values
    socket = values["state_dir"] / REDIS_SOCKET  # of our sockets, it has the longest name
    if values["bundled_redis"] or _HOSTING & values.keys():
        check_socket_path(socket)
    if values["bundled_redis"]:
        values["redis_url"] = f"unix://{quote(str(socket))}"


def _check_worker(settings: Settings) -> None:
    if settings.worker_http_port > 65535:
        raise SetupError("WORKER_PORT is 65535, which leaves no next port; set WORKER_HTTP_PORT")
    for name in ("report_to_all", "score_group"):
        if getattr(settings, name) and any(map(_is_vast, settings.report_addr)):
            raise SetupError(f"{name.upper()} is for workergate's own routers, not Vast; unset it")
    if settings.worker_file and settings.worker_repo:
        raise SetupError("WORKER_FILE and WORKER_REPO each name a worker to run; set only one")
    for name in ("worker_ref", "worker_profile"):
        if getattr(settings, name) and not settings.worker_repo:
            raise SetupError(f"{name.upper()} is set without WORKER_REPO; name the repository too")


def _check_http_limits(settings: ServiceSettings) -> None:
    for name in ("max_unverified_mb", "max_buffered_mb"):
        if getattr(settings, name) < settings.max_body_mb:
            raise SetupError(
                f"{name.upper()} is {getattr(settings, name):g}, too small for one body of "
                f"MAX_BODY_MB ({settings.max_body_mb:g}); raise it"
            )
