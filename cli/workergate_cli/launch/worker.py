"""A whole worker as child processes, with its engine if we are the ones to start that."""

import logging
import os
import signal

from workergate.profiles.loader import load_profile
from workergate.profiles.routes import load_routes
from workergate.runtime.children import python_command
from workergate.runtime.paths import CONFIG_DIR, IMAGES_DIR
from workergate.settings import REDIS_SOCKET, Settings, local_url
from workergate.settings.variables import path
from workergate_cli.launch import preflight
from workergate_cli.launch.engine_command import EngineCommand
from workergate_cli.launch.starting import starting
from workergate_cli.launch.supervision import Child, supervise

log = logging.getLogger("workergate.up")

_ENGINE_RESTART_S = 15  # long enough for the exit to be reported, and seen, before the next try
_ENGINE_STOP_S = 0.9  # it has no work left, and Vast kills the container 10 s after SIGTERM


def run_worker(engine: EngineCommand | None = None) -> None:
    """Until SIGTERM. The engine is stopped last, when the worker has drained."""
    with starting("up") as settings:
        stages = _prepare(settings) + ([[_engine(engine)]] if engine else [])
        log.info("status page: %s", local_url(settings.status_host, settings.status_port))
        if settings.bundled_router:
            log.info('router: %s; once ready, try `workergate ask "Hello"`', settings.router_url)
        supervise(stages, settings.drain_seconds)


def _prepare(settings: Settings) -> list[list[Child]]:
    """The children, in the order in which they stop."""
    profile = load_profile(settings)
    load_routes(profile, settings)
    preflight.check_ports(settings, profile)
    preflight.check_certificate(settings)
    last = [_redis(settings)] if settings.bundled_redis else []
    if not settings.bundled_redis:
        preflight.check_redis_url(settings)
    if settings.bundled_router:
        last.append(_service("router"))
    if settings.rotate_model_log and profile.model_log:
        preflight.rotate_model_log(path(profile.model_log))
    return [[_service("proxy", signal.SIGQUIT)], [_service("bencher"), _service("reporter")], last]


def _service(name: str, cut_signal: int = signal.SIGKILL) -> Child:
    # The environment holds the settings already; no other file may add to them.
    return Child(
        name, [*python_command("workergate_cli.main"), "--env-file", os.devnull, name], cut_signal
    )


def _redis(settings: Settings) -> Child:
    preflight.check_redis_server()
    script = ["sh", str(CONFIG_DIR / "start-redis.sh"), str(settings.state_dir)]
    socket = ["--unixsocket", str(settings.state_dir / REDIS_SOCKET), "--unixsocketperm", "600"]
    return Child("redis-server", [*script, "--port", "0", *socket], relay_output=True)


def _engine(command: EngineCommand) -> Child:
    return Child(
        "the engine",
        ["sh", str(IMAGES_DIR / "run-engine.sh"), *command.words],
        environment=command.environment,
        shortest_pause_s=_ENGINE_RESTART_S,
        longest_stop_s=_ENGINE_STOP_S,
    )
