"""`workergate-start`, the first process of a per-engine image: the engine and `workergate up`.

The engine has a session of its own, so that no signal meant for the worker reaches it, and it is
stopped only after the worker has drained.
"""

import asyncio
import contextlib
import fcntl
import logging
import os
import signal
import sys
from pathlib import Path

from workergate.boot_error import reporting_boot_errors
from workergate.children import python_command
from workergate.errors import SetupError
from workergate.logs import configure_logging
from workergate.paths import IMAGES_DIR
from workergate.profile_loader import load_profile
from workergate.service import run_until_first_ends, stop_requested
from workergate.settings import read_settings, read_variable
from workergate_cli.engine_command import EngineCommand, engine_command, model_name
from workergate_cli.images import find_image

log = logging.getLogger("workergate.container")

MODEL_LOG = "/var/log/workergate/engine.log"
RESTART_PAUSE_S = 15  # long enough for the exit to be reported, and seen, before the next try
ENGINE_STOP_S = 0.9  # it has no work left, and Vast kills the container 10 s after SIGTERM


def prepare(engine: str, environ: dict[str, str]) -> EngineCommand | None:
    """Completes `environ` for the worker. Returns the engine's command, if there is an engine."""
    name, image = find_image(engine)
    for variable, default in {"BACKEND": name, "MODEL_LOG": MODEL_LOG}.items():
        environ[variable] = environ.get(variable, "").strip() or default
    model_log = read_variable(environ, "MODEL_LOG")
    environ["MODEL_LOG"] = str(model_log)  # the same file for the shell, wherever it runs
    environ["ROTATE_MODEL_LOG"] = "false"  # run-engine.sh begins a new log
    if model := model_name(image, environ):
        environ["MODEL_NAME"] = model
    settings = read_settings(environ)
    configure_logging("image", settings.log_level, settings.log_format)
    engine_url = load_profile(settings).engine_url
    if not image.command or not engine_url:
        return None
    command = engine_command(image, engine_url, environ)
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


async def keep_engine_running(command: EngineCommand) -> None:
    while True:
        engine = await asyncio.create_subprocess_exec(
            "sh",
            IMAGES_DIR / "run-engine.sh",
            *command.words,
            env=command.environment,
            start_new_session=True,
        )
        try:
            await engine.wait()
        finally:
            await _stop(engine)
        log.warning("the engine has exited; starting it again in %d s", RESTART_PAUSE_S)
        await asyncio.sleep(RESTART_PAUSE_S)


async def _stop(engine: asyncio.subprocess.Process) -> None:
    try:
        if engine.returncode is None:
            engine.terminate()
            await asyncio.wait_for(engine.wait(), ENGINE_STOP_S)
    except asyncio.TimeoutError:
        log.warning("the engine did not stop within %g s, so it is killed", ENGINE_STOP_S)
    finally:
        # Children that the engine left behind would keep its port and the GPU's memory.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(engine.pid, signal.SIGKILL)


async def run(command: EngineCommand | None, environ: dict[str, str]) -> int:
    """Runs until the worker ends, and returns its exit status."""
    stop = stop_requested()
    worker = await asyncio.create_subprocess_exec(
        *python_command("workergate_cli.main"), "up", env=environ
    )

    async def until_drained() -> None:
        await run_until_first_ends(stop.wait(), worker.wait())
        with contextlib.suppress(ProcessLookupError):
            worker.terminate()
        await worker.wait()

    engines = [keep_engine_running(command)] if command else []
    await run_until_first_ends(until_drained(), *engines)
    status = await worker.wait()
    return status if status >= 0 else 128 - status


def main(engine: str) -> int:
    configure_logging("image")
    environ = dict(os.environ)
    # In Vast's entrypoint mode an on-start command may run beside the entrypoint.
    with Path(__file__).open() as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.error("workergate-start is already running in this container")
            return 1
        try:
            with reporting_boot_errors(environ):
                command = prepare(engine, environ)
        except SetupError as error:
            log.error("%s", error)
            return 1
        return asyncio.run(run(command, environ))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
