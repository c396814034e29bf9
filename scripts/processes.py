"""The stack as local processes: llama.cpp and `workergate up`, in the background."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
from collections.abc import Mapping
from urllib.parse import urlsplit

import click
import psutil

from scripts.cache import CHECKOUT
from scripts.programs import llama_server
from scripts.provide import path_with
from workergate.errors import SetupError
from workergate.profiles.loader import read_built_in
from workergate.runtime.children import without_worker_secrets
from workergate.runtime.paths import IMAGES_DIR
from workergate.settings import LOOPBACK, Settings, http_url
from workergate_cli.launch.engine_command import EngineCommand, model_name
from workergate_cli.launch.worker import run_worker

OUTPUT = CHECKOUT / ".cache/stack.log"
_PID_FILE = CHECKOUT / ".cache/stack.pid"
_COMMAND = [sys.executable, "-m", "scripts.processes"]


def llama_addresses(settings: Settings) -> dict[str, str]:
    """The variables that tell the worker of the llama.cpp that `start` will run."""
    with socket.create_server((LOOPBACK, 0)) as free:
        url = http_url(LOOPBACK, free.getsockname()[1])
    log = settings.model_log or OUTPUT.with_name("engine.log")
    return {"MODEL_SERVER_URL": url, "MODEL_LOG": str(log)}


def _llama_command(environ: Mapping[str, str]) -> list[str]:
    try:
        arguments = shlex.split(environ.get("LLAMA_ARGS", ""))
    except ValueError as error:
        raise SetupError(f"LLAMA_ARGS: {str(error).lower()}; quote as in a shell") from None
    address = ["--host", LOOPBACK, "--port", str(urlsplit(environ["MODEL_SERVER_URL"]).port)]
    model = model_name(read_built_in("llama").launch, environ)
    script = str(IMAGES_DIR / "serve-llama.sh")
    return ["sh", script, str(llama_server()), model, *arguments, *address]


def start(variables: Mapping[str, str], settings: Settings) -> None:
    environ = {**os.environ, **variables, "WORKERGATE_ENV_FILE": os.devnull}
    environ["PATH"] = path_with("redis-server") if settings.bundled_redis else path_with()
    with_llama = settings.backend == "llama" and not (
        settings.model_server_url or settings.hosts_a_file
    )
    engine = _llama_command(environ) if with_llama else []
    stop()
    OUTPUT.parent.mkdir(exist_ok=True)
    with OUTPUT.open("wb") as output:
        OUTPUT.chmod(0o600)  # the engine's lines may quote prompts
        process = subprocess.Popen(
            [*_COMMAND, *engine],
            env=environ,
            cwd=CHECKOUT,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    _PID_FILE.write_text(str(process.pid))


def running() -> psutil.Process | None:
    with contextlib.suppress(OSError, ValueError, psutil.Error):
        process = psutil.Process(int(_PID_FILE.read_text()))
        if process.cmdline()[1:3] == _COMMAND[1:]:  # its id may have gone to another by now
            return process
    return None


def last_words() -> str:
    return "" if running() else OUTPUT.read_text(errors="replace")[-2000:]


def stop() -> None:
    if process := running():
        process.terminate()
        # Not `wait`: where nothing reaps orphans, it would wait for ever.
        while running():
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.1)
    _PID_FILE.unlink(missing_ok=True)


if __name__ == "__main__":
    engine_command = EngineCommand(sys.argv[1:], without_worker_secrets(os.environ))
    try:
        run_worker(engine_command if engine_command.words else None)
    except (SetupError, click.ClickException) as error:
        sys.exit(f"Error: {error}")
