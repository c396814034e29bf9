"""The per-user cache of downloads, shared by every checkout and safe for concurrent callers."""

import contextlib
import fcntl
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from workergate.errors import SetupError

CHECKOUT = Path(__file__).resolve().parent.parent
CACHE_DIR = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "workergate"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def run(*command: str | Path, **options: Any) -> str:
    """The command's output, which the user sees only if it fails."""
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace", **options)
    if done.returncode:
        raise SetupError(f"`{shlex.join(words)}` failed:\n{(done.stdout + done.stderr)[-3000:]}")
    return str(done.stdout)


@contextlib.contextmanager
def locked(name: str) -> Iterator[None]:
    locks = CACHE_DIR / "locks"
    locks.mkdir(parents=True, exist_ok=True)
    with (locks / name).open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached_directory(name: str, fill: Callable[[Path], object]) -> Path:
    """The directory that `fill` creates, once. An interrupted attempt is started over."""
    directory = CACHE_DIR / name
    complete = directory / ".complete"
    with locked(name):
        if not complete.exists():
            shutil.rmtree(directory, ignore_errors=True)
            fill(directory)
            complete.touch()
    return directory
