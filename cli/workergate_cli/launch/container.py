"""`workergate-start`, the first process of a per-engine image: the engine and the worker."""

import fcntl
import logging
import os
import sys
from collections.abc import MutableMapping
from pathlib import Path

import click

from workergate.errors import SetupError
from workergate.profiles.loader import load_profile, read_built_in
from workergate.runtime.logs import configure_logging
from workergate.settings import read_settings, read_variable
from workergate.settings.env_file import load_env_files
from workergate_cli.launch.boot_error import reporting_boot_errors
from workergate_cli.launch.engine_command import EngineCommand, engine_command, model_name
from workergate_cli.launch.worker import run_worker

log = logging.getLogger("workergate.container")

MODEL_LOG = "/var/log/workergate/engine.log"


def prepare(engine: str, environ: MutableMapping[str, str]) -> EngineCommand | None:
    """Completes `environ` for the worker. Returns the engine's command, if there is an engine."""
    built_for = read_built_in(engine)
    for variable, default in {"BACKEND": built_for.name, "MODEL_LOG": MODEL_LOG}.items():
        environ[variable] = environ.get(variable, "").strip() or default
    model_log = read_variable(environ, "MODEL_LOG")
    environ["MODEL_LOG"] = str(model_log)  # the same file for the shell, wherever it runs
    environ["ROTATE_MODEL_LOG"] = "false"  # run-engine.sh begins a new log
    if model := model_name(built_for.launch, environ):
        environ["MODEL_NAME"] = model
    engine_url = load_profile(read_settings(environ)).engine_url
    if not built_for.launch.command or not engine_url:
        return None
    command = engine_command(built_for.launch, engine_url, environ)
    _begin_log(model_log)
    return command


def _begin_log(path: Path) -> None:
    """Before the worker starts, so that it cannot read the last boot's verdict."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.is_file():
            path.replace(f"{path}.old")
        path.touch(exist_ok=False)
        path.unlink()
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}; change MODEL_LOG") from None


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
