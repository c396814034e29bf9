"""This module makes a Python environment for the user's code, separate from ours."""

import contextlib
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from workergate.errors import SetupError
from workergate.runtime.children import without_worker_secrets
from workergate.runtime.files import make_private_folder

_SHOWN_CHARACTERS = 400


def users_environment() -> dict[str, str]:
    """Return our environment without the worker's secrets, or `worker.py`'s PYTHONPATH folders."""
    environ = without_worker_secrets(os.environ)
    ours = environ.pop("WORKERGATE_OWN_PATH", "").split(os.pathsep)
    if theirs := [p for p in environ.pop("PYTHONPATH", "").split(os.pathsep) if p not in ours]:
        environ["PYTHONPATH"] = os.pathsep.join(theirs)
    return environ


def activated(python: Path, environ: Mapping[str, str]) -> dict[str, str]:
    """Return `environ` with this Python's virtual environment activated, if it has one."""
    if not (python.parent.parent / "pyvenv.cfg").is_file():
        return dict(environ)
    folder = python.absolute().parent
    path = f"{folder}{os.pathsep}{environ.get('PATH', os.defpath)}"
    return {**environ, "PATH": path, "VIRTUAL_ENV": str(folder.parent)}


def create_environment(folder: Path, base_python: str = sys.executable, *options: str) -> Path:
    """Create a virtual environment and return its Python. Reuse one that was made the same way."""
    python, recipe, made_by = folder / "bin/python", folder / "recipe", repr((base_python, options))
    make_private_folder(folder)
    with contextlib.suppress(OSError):
        can_install = shutil.which("uv") or (folder / "bin/pip").exists()
        if recipe.read_text() == made_by and python.exists() and can_install:
            return python
    by_uv = ["uv", "venv", "--python", base_python]
    create = by_uv if shutil.which("uv") else [base_python, "-m", "venv"]
    shutil.rmtree(folder, ignore_errors=True)
    make_private_folder(folder)
    run_step(f"create {folder}", *create, *options, folder)
    recipe.write_text(made_by)
    return python


def install(python: Path, *requirements: str | Path, cwd: Path | None = None) -> None:
    by_uv = ["uv", "pip", "install", "--python", str(python)]
    command = by_uv if shutil.which("uv") else [str(python), "-m", "pip", "install"]
    named = " ".join(str(each) for each in requirements if not str(each).startswith("-"))
    run_step(f"install {named}", *command, *requirements, cwd=cwd)


def run_step(purpose: str, *command: str | Path, cwd: Path | None = None, **variables: str) -> str:
    """Run a command and return its output. If it fails, raise SetupError with its last lines."""
    environ = users_environment() | {"GIT_TERMINAL_PROMPT": "0"} | variables
    try:
        done = subprocess.run(
            command, cwd=cwd, env=environ, capture_output=True, text=True, errors="replace"
        )
    except OSError as error:
        raise SetupError(f"cannot {purpose}: {command[0]}: {error.strerror}") from None
    if done.returncode:
        output = " ".join((done.stderr or done.stdout).split())[-_SHOWN_CHARACTERS:]
        raise SetupError(f"cannot {purpose}: {output}")
    return done.stdout.strip()
