"""`workergate-start`, the first process of a per-engine image: the engine and the worker."""

import fcntl
import logging
import os
import sys
from collections.abc import MutableMapping
from pathlib import Path
from urllib.parse import urlsplit

import click
from msgspec.structs import replace

from workergate.errors import SetupError
from workergate.profiles.loader import load_profile, read_built_in, read_profile
from workergate.runtime.logs import configure_logging
from workergate.settings import read_settings, read_variable
from workergate.settings.env_file import load_env_files
from workergate_cli.launch.boot_error import reporting_boot_errors
from workergate_cli.launch.engine_command import (
    EngineCommand,
    engine_command,
    model_name,
    own_engine,
)
from workergate_cli.launch.worker import run_worker

log = logging.getLogger("workergate.container")

MODEL_LOG = "/var/log/workergate/engine.log"


def prepare(engine: str, environ: MutableMapping[str, str]) -> EngineCommand | None:
    """Completes `environ` for the worker. Returns the engine's command, if there is an engine.

    `engine` is a built-in name, or the path of the profile that the image was built from.
    """
    is_file = engine.startswith("/")
    built_for = read_profile(Path(engine)) if is_file else read_built_in(engine)
    defaults = {"ENGINE_PROFILE": engine} if is_file else {"BACKEND": built_for.name}
    for variable, default in (defaults | {"MODEL_LOG": MODEL_LOG}).items():
        environ[variable] = environ.get(variable, "").strip() or default
    # The same file for the shell, wherever it runs.
    environ["MODEL_LOG"] = str(read_variable(environ, "MODEL_LOG"))
    environ["ROTATE_MODEL_LOG"] = "false"  # run-engine.sh begins a new log
    if model := model_name(built_for.launch, environ):
        environ["MODEL_NAME"] = model
    # A hosted worker.py takes the profile's place in the worker, but the engine is still ours.
    given = read_settings(environ)
    settings = replace(given, worker_file=None, worker_repo="")
    if given.hosts_a_file and not urlsplit(given.model_server_url or "").port:
        settings = replace(settings, model_server_url=None)  # such a file adds the port itself
    profile = load_profile(settings)
    if profile.launch.folder:
        return own_engine(profile, settings)
    if not built_for.launch.command or not profile.engine_url:
        return None
    return engine_command(built_for.launch, profile.engine_url, environ)


def main(engine: str) -> int:
    configure_logging("image")
    # In Vast's entrypoint mode an on-start command may run beside the entrypoint.
    with Path(__file__).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.error("workergate-start is already running in this container")
            return 1
        try:
            with reporting_boot_errors(os.environ):
                load_env_files(read_variable(os.environ, "WORKERGATE_ENV_FILE", Path))
                command = prepare(engine, os.environ)
            run_worker(command)
        except (SetupError, click.ClickException) as error:
            log.error("%s", error)
            return 1
        return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
