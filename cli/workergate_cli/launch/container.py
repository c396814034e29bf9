"""`workergate-start` is a per-engine image's first process. It runs the engine and the worker."""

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
    """Add the worker's defaults to `environ`, and return the engine's command, if there is one.

    `engine` is a built-in name, or the path of the profile that the image was built from.
    """
    is_file = engine.startswith("/")
    built_for = read_profile(Path(engine)) if is_file else read_built_in(engine)
    defaults = {"ENGINE_PROFILE": engine} if is_file else {"BACKEND": built_for.name}
    for variable, default in (defaults | {"MODEL_LOG": MODEL_LOG}).items():
        environ[variable] = environ.get(variable, "").strip() or default
    # Store the resolved path, so that shell scripts in any folder use the same file.
    environ["MODEL_LOG"] = str(read_variable(environ, "MODEL_LOG"))
    environ["ROTATE_MODEL_LOG"] = "false"  # run-engine.sh begins a new log.
    if model := model_name(built_for.launch, environ):
        environ["MODEL_NAME"] = model
    # A hosted worker.py replaces the profile in the worker, but we still start the engine.
    given = read_settings(environ)
    settings = replace(given, worker_file=None, worker_repo="")
    if given.hosts_a_file and not urlsplit(given.model_server_url or "").port:
        # Such a file adds the port to MODEL_SERVER_URL itself.
        settings = replace(settings, model_server_url=None)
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
