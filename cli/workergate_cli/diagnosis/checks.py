"""These are the checks of `workergate doctor`. A finding says what was seen, and how to fix it."""

import asyncio
import enum
import os
import ssl
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import redis

from workergate.bus.redis_bus import REDIS_ERRORS, RedisBus
from workergate.bus.status import Status
from workergate.errors import SetupError
from workergate.profiles.loader import load_profile
from workergate.profiles.routes import load_routes
from workergate.profiles.schema import Profile
from workergate.runtime.blocking_http import get, no_answer
from workergate.runtime.supervised import check_redis_server
from workergate.runtime.tls import router_context
from workergate.settings import Settings, read_settings
from workergate.vast.signatures import parse_key
from workergate_bencher.engine.metrics import MetricsError, read_metrics
from workergate_bencher.engine.probe import ProbeStatus, probe_engine
from workergate_cli.clients.status import fetch_complete_status, status_url
from workergate_cli.launch import preflight
from workergate_cli.launch.engine_command import own_engine

_TIMEOUT_S = 3
_STARTED_BY_UP = "is not running; `workergate up` starts it"


class Grade(enum.Enum):
    OK = "ok"
    WARN = "warn"
    FAIL = "FAIL"


class Finding(NamedTuple):
    grade: Grade
    text: str


def run_checks(environ: Mapping[str, str]) -> Iterator[tuple[str, Finding]]:
    try:
        settings = read_settings(environ)
        preflight.check_certificate(settings)
    except SetupError as error:
        yield "settings", Finding(Grade.FAIL, str(error))
        return
    yield "settings", _settings(settings)
    try:
        running = fetch_complete_status(status_url(settings), settings)[0]
    except SetupError:
        running = None
    try:
        preflight.check_worker_file(settings)
        profile = load_profile(settings)
        routes = load_routes(profile, settings)
    except SetupError as error:
        yield "profile", Finding(Grade.FAIL, str(error))
    else:
        without_routes = "not run yet" if settings.hosts_a_file else "sessions only"
        yield "profile", Finding(Grade.OK, f"{profile.name}: {', '.join(routes) or without_routes}")
        if running or not (settings.hosts_a_file or own_engine(profile, settings)):
            yield from _engine_checks(profile, settings)
        else:
            yield "engine", Finding(Grade.OK, "it is checked once the worker is running")
        yield "worker", _running_worker(running) if running else _ports(settings, profile)
    yield "Redis", _redis(settings, running)
    for address in settings.report_addr:
        yield "control plane", _control_plane(address, settings, running)


def _settings(settings: Settings) -> Finding:
    state_dir = settings.state_dir
    nearest = next(path for path in (state_dir, *state_dir.parents) if os.access(path, os.F_OK))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        return Finding(
            Grade.FAIL, f"cannot write in {nearest}; make it writable or change STATE_DIR"
        )
    if settings.unsecured:
        return Finding(Grade.WARN, "UNSECURED is on: whoever reaches the port is served; unset it")
    if settings.warnings:
        return Finding(Grade.WARN, "; ".join(settings.warnings))
    return Finding(Grade.OK, f"worker {settings.container_id} at {settings.worker_url}")


def _engine_checks(profile: Profile, settings: Settings) -> Iterator[tuple[str, Finding]]:
    probe = probe_engine(profile, settings, _TIMEOUT_S)
    if probe.status is not ProbeStatus.PASSED:
        advice = (
            "start the engine, or set MODEL_SERVER_URL to its address and port"
            if probe.status is ProbeStatus.REFUSED
            else "if it is not still loading, check the port in MODEL_SERVER_URL, and its log"
        )
        yield "engine", Finding(Grade.FAIL, f"{probe.detail}; {advice}")
    elif profile.engine_url:
        yield "engine", Finding(Grade.OK, f"{profile.health_url or profile.engine_url} answers")
        if profile.routes and not profile.manifest:
            yield "engine key", _engine_key(profile, settings)
        if profile.metrics:
            yield "metrics", _metrics(profile, settings)
    if profile.model_log:
        yield (
            "log",
            _log(Path(profile.model_log), "model_log_file" if profile.manifest else "MODEL_LOG"),
        )


def _engine_key(profile: Profile, settings: Settings) -> Finding:
    """Check the engine's key by sending an invalid body, which starts no work, to a real route.

    A health route would accept any key.
    """
    path = profile.benchmark_route or next(iter(profile.routes))
    url = f"{profile.engine_url}{profile.routes[path].engine_path or path}"
    try:
        status, _ = get(url, settings.engine_api_key, _TIMEOUT_S, post=b"not JSON")
    except OSError as error:
        return Finding(Grade.FAIL, f"{no_answer(url, error)}; look at the engine's log")
    if status in (401, 403):
        cause = "refuses ENGINE_API_KEY" if settings.engine_api_key else "needs a key"
        advice = "set ENGINE_API_KEY to the key that the engine was started with"
        return Finding(Grade.FAIL, f"the engine {cause} ({status} from {url}); {advice}")
    if status in (404, 405):
        advice = "check that BACKEND and the port in MODEL_SERVER_URL are this engine's"
        return Finding(Grade.FAIL, f"{url} answers {status}; {advice}")
    return Finding(Grade.OK, "accepted" if settings.engine_api_key else "none is needed")


def _metrics(profile: Profile, settings: Settings) -> Finding:
    try:
        reading = read_metrics(profile, settings, _TIMEOUT_S)
    except MetricsError as error:
        relied_on = settings.target_waiting is not None or settings.kv_ceiling is not None
        return Finding(Grade.FAIL if relied_on else Grade.WARN, str(error))
    values = {"waiting": reading.waiting, "running": reading.running, "KV use": reading.kv_usage}
    read = [f"{name} {value:g}" for name, value in values.items() if value is not None]
    return Finding(Grade.OK, ", ".join(read) or "only the progress counters")


def _log(path: Path, setting: str) -> Finding:
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
        problem = "" if path.is_file() else "not a file"
    except OSError as error:
        problem = error.strerror or "unreadable"
    if problem:
        advice = f"send the engine's output there, or set {setting} to the file that has it"
        return Finding(Grade.FAIL, f"{path}: {problem}; {advice}")
    return Finding(Grade.OK, f"{path}, {path.stat().st_size:,} bytes")


def _running_worker(status: Status) -> Finding:
    if silent := [name for name, heartbeat in status.services.items() if not heartbeat.alive]:
        return Finding(
            Grade.FAIL, f"no heartbeat from {', '.join(silent)}; look at the worker's log"
        )
    if status.error:
        return Finding(Grade.FAIL, f"failed: {status.error}; waiting for {status.waiting_for}")
    if status.report_problem:
        return Finding(Grade.FAIL, f"reports are not acknowledged: {status.report_problem}")
    if not status.ready:
        return Finding(Grade.WARN, f"{status.state}: waiting for {status.waiting_for}")
    return Finding(Grade.OK, "ready")


def _ports(settings: Settings, profile: Profile) -> Finding:
    try:
        preflight.check_ports(settings, profile)
    except SetupError as error:
        return Finding(Grade.FAIL, str(error))
    return Finding(Grade.OK, "not running here, and its ports are free")


def _redis(settings: Settings, running: Status | None) -> Finding:
    try:
        if settings.bundled_redis and not running:
            check_redis_server()
            return Finding(Grade.WARN, _STARTED_BY_UP)
        asyncio.run(_probe_write(settings))
    except SetupError as error:
        return Finding(Grade.FAIL, str(error))
    except redis.AuthenticationError:
        return Finding(Grade.FAIL, "it refuses the password; correct it in REDIS_URL")
    except redis.ResponseError as error:
        return Finding(Grade.FAIL, f"it refuses writes ({error}); free its disk")
    except REDIS_ERRORS as error:
        advice = (
            "look at the worker's log" if settings.bundled_redis else "start it, or fix REDIS_URL"
        )
        return Finding(Grade.FAIL, f"it is stopped or unreachable ({error}); {advice}")
    return Finding(Grade.OK, "answers and takes writes")


async def _probe_write(settings: Settings) -> None:
    bus = RedisBus(settings)
    async with bus.redis as client:
        # This counts as a write, so Redis refuses it if the disk is full.
        await client.delete(f"{bus.keys.prefix}:doctor")


def _control_plane(address: str, settings: Settings, running: Status | None) -> Finding:
    url = f"{address}/pubkey/"
    advice = "check ROUTER_PORT" if settings.bundled_router else "check REPORT_ADDR"
    try:
        status, pem = get(url, "", _TIMEOUT_S, tls=router_context(settings.router_trust))
    except OSError as error:
        if isinstance(error, ssl.SSLCertVerificationError):
            advice = "name its authority in ROUTER_CA_FILE, and its name in ROUTER_SERVER_NAME"
        elif settings.bundled_router and not running:
            return Finding(Grade.WARN, f"the bundled router {_STARTED_BY_UP}")
        return Finding(Grade.FAIL, f"{no_answer(url, error)}; {advice}")
    if parse_key(pem) is None:
        return Finding(Grade.FAIL, f"{url} answers {status} without a public key; {advice}")
    return Finding(Grade.OK, f"{address} gives its public key")
