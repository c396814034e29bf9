"""This module runs a whole worker as child processes, and its engine too if we launch that."""

import logging
import os
import signal
from collections.abc import Mapping
from functools import partial

from workergate.errors import SetupError
from workergate.profiles.loader import load_profile
from workergate.profiles.manifest import FileState, Manifest, read_file_state, write_file_state
from workergate.runtime.children import python_command
from workergate.runtime.paths import IMAGES_DIR
from workergate.runtime.supervised import Child, redis_server
from workergate.settings import REDIS_SOCKET, Settings, local_url, read_settings
from workergate.settings.variables import path
from workergate_cli.hosting.repository import use_repository_profile
from workergate_cli.launch import preflight
from workergate_cli.launch.engine_command import EngineCommand, own_engine
from workergate_cli.launch.services import become_service, import_services
from workergate_cli.launch.starting import starting
from workergate_cli.launch.supervision import Stages, supervise

log = logging.getLogger("workergate.up")

# This is long enough for the engine's exit to be reported and seen before the next start.
_ENGINE_RESTART_S = 15
_FILE_RESTART_S = 5
_FILE_STOP_S = 3  # This is more than the supervisor gives the hosted file.
# The engine has no work left by then, and Vast kills the container 10 s after SIGTERM.
_ENGINE_STOP_S = 0.9


def run_worker(engine: EngineCommand | None = None) -> None:
    """Run the worker until SIGTERM. The engine is stopped last, after the worker has drained."""
    with starting("up", read_settings) as settings:
        if settings.worker_profile:
            use_repository_profile(settings)
            settings = read_settings(os.environ)
        if settings.hosts_a_file:
            preflight.check_worker_file(settings)
            write_file_state(settings.state_dir, FileState())  # Discard the last boot's state.
        profile = load_profile(settings)
        preflight.check_hooks(profile, settings)
        preflight.check_ports(settings, profile)
        user_stages = [[_file_supervisor()]] if settings.hosts_a_file else []
        if not engine and (engine := own_engine(profile, settings)):
            preflight.check_engine_port(profile)
        if engine:
            preflight.begin_model_log(path(engine.environment["MODEL_LOG"]))
            user_stages.append([_engine(engine)])
        stages = _services(settings) + user_stages
        model_log = settings.model_log if settings.hosts_a_file else profile.model_log
        if settings.rotate_model_log and model_log:
            preflight.rotate_model_log(path(str(model_log)))
        log.info("status page: %s", local_url(settings.status_host, settings.status_port))
        if settings.bundled_router:
            chats = "/v1/chat/completions" in profile.routes
            advice = '; once ready, try `workergate ask "Hello"`' if chats else ""
            log.info("router: %s%s", settings.bundled_router.router_url, advice)
        poll_stages = (
            _ManifestWatcher(settings, user_stages).poll_stages if settings.hosts_a_file else None
        )
        supervise(stages, settings.drain_seconds, poll_stages)


class _ManifestWatcher:
    """This restarts services when a hosted file declares its routes or changes their settings."""

    def __init__(self, settings: Settings, user_stages: Stages) -> None:
        self._settings = settings
        self._user_stages = user_stages
        self._manifest: Manifest | None = None

    def poll_stages(self) -> Stages | None:
        state_dir = self._settings.state_dir
        manifest = read_file_state(state_dir).manifest
        if manifest is None or manifest == self._manifest:
            return None
        self._manifest = manifest
        environ = {**os.environ, **manifest.variables, "STATE_DIR": str(state_dir)}
        try:
            settings = read_settings(environ)
        except SetupError as error:
            raise SetupError(f"as {manifest.name} sets it, {error}") from None
        preflight.check_engine_port_is_not_ours(settings, load_profile(settings))
        log.info("%s serves %s", manifest.name, ", ".join({r.path: 0 for r in manifest.routes}))
        return _services(settings, environ, manifest) + self._user_stages


def _services(
    settings: Settings, environ: Mapping[str, str] | None = None, manifest: Manifest | None = None
) -> Stages:
    """Return the worker's services, as stages in the order in which they stop.

    Each is a fork of this process, made once that has imported them all, so that they share the
    memory of their code.
    """
    names = ["proxy", "bencher", "reporter", *(["router"] if settings.bundled_router else [])]

    def service(name: str, needs: object = None, abort_signal: int = signal.SIGKILL) -> Child:
        return Child(
            name,
            partial(become_service, name, environ or {}),
            abort_signal,
            before_fork=partial(import_services, names),
            restart_key=(settings, needs),
        )

    preflight.check_certificate(settings)
    last = [service("router")] if settings.bundled_router else []
    if settings.bundled_redis:
        last.append(redis_server(settings.state_dir, settings.state_dir / REDIS_SOCKET))
    else:
        preflight.check_redis_url(settings)
    proxy = service("proxy", manifest, signal.SIGQUIT)
    return [[proxy], [service("bencher", manifest), service("reporter")], last]


def _file_supervisor() -> Child:
    return Child(
        "the worker's file",
        python_command("workergate_cli.hosting.supervisor"),
        abort_signal=signal.SIGTERM,  # The supervisor needs time to kill the file's children.
        orphan_signal=signal.SIGTERM,
        shortest_backoff_s=_FILE_RESTART_S,
        shortest_stop_s=_FILE_STOP_S,
    )


def _engine(command: EngineCommand) -> Child:
    return Child(
        "the engine",
        ["sh", str(IMAGES_DIR / "run-engine.sh"), *command.words],
        environment=command.environment,
        orphan_signal=signal.SIGTERM,  # run-engine.sh passes it on to the engine.
        shortest_backoff_s=_ENGINE_RESTART_S,
        longest_stop_s=_ENGINE_STOP_S,
    )
