"""This module installs the packages of a user's profile, and then executes its engine."""

import contextlib
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from workergate.errors import SetupError
from workergate.profiles.launch import environment_folder, requirements_of
from workergate.profiles.loader import read_profile
from workergate.profiles.schema import Launch
from workergate.settings import LOOPBACK, http_url, read_state_dir
from workergate_cli.hosting.environment import (
    activated,
    create_environment,
    install,
    users_environment,
)
from workergate_cli.launch.engine_command import engine_command


def exec_engine(path: Path, port: int, *, compose: bool) -> NoReturn:
    launch = read_profile(path).launch
    if not launch.folder:
        raise SetupError(f"{path} has no `launch` section of its own; add one with a command")
    in_own_image = os.environ.get("WORKERGATE_IMAGE", "").startswith("/")
    if compose and launch.needs_own_image and not in_own_image:
        raise SetupError(
            f"{path} needs an image of its own; run `workergate build {path}` and set ENGINE_IMAGE "
            "to its name, or use `make up`, which does both"
        )
    if in_own_image:
        python = Path(shutil.which("python3") or sys.executable)
    else:
        python = _with_packages(launch, read_state_dir(os.environ))
    environ = activated(python, users_environment())
    # Otherwise the engine's ready line could wait in a buffer.
    environ.setdefault("PYTHONUNBUFFERED", "1")
    host = "0.0.0.0" if compose else LOOPBACK
    url = http_url(LOOPBACK, port)
    command = engine_command(launch, url, environ, host=host, python=str(python))
    # Not every machine has a `python`, and it must be the one that has the packages.
    program = str(python) if command.words[0] in ("python", "python3") else command.words[0]
    os.chdir(launch.folder)
    try:
        os.execvpe(program, [program, *command.words[1:]], command.environment)
    except OSError as error:
        raise SetupError(
            f"cannot start {program}: {error.strerror}; check launch.command"
        ) from None


def _with_packages(launch: Launch, state_dir: Path) -> Path:
    """Install or update `launch.packages`, and return a Python that has them."""
    if not (wanted := requirements_of(launch)):
        return Path(sys.executable)
    folder = environment_folder(launch, state_dir)
    python, installed = create_environment(folder), folder / "installed.txt"
    with contextlib.suppress(OSError):
        if installed.read_text() == wanted:
            return python
    print(f"workergate: installing launch.packages in {folder}", flush=True)
    draft = folder / "requirements.txt"
    draft.write_text(wanted)
    install(python, "--requirement", draft, cwd=Path(launch.folder))
    draft.replace(installed)
    return python
