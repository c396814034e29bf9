"""This module holds the first steps of `workergate up` and of each single service."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, TypeVar

import click

from workergate.errors import SetupError
from workergate.runtime.logs import configure_logging
from workergate.settings import ServiceSettings, read_state_dir
from workergate_cli.launch.boot_error import reporting_boot_errors

log = logging.getLogger("workergate.up")

S = TypeVar("S", bound=ServiceSettings)


@contextlib.contextmanager
def starting(command: str, read: Callable[[Mapping[str, str]], S]) -> Iterator[S]:
    """Lock STATE_DIR for this command and yield its settings.

    Report any SetupError as a boot error.
    """
    configure_logging(command)
    with reporting_boot_errors(os.environ), _lock(read_state_dir(os.environ), command):
        settings = read(os.environ)
        configure_logging(command, settings.log_level, settings.log_format)
        for warning in settings.warnings:
            log.warning("%s", warning)
        yield settings


def _lock(state_dir: Path, command: str) -> IO[str]:
    try:
        state_dir.mkdir(parents=True, exist_ok=True, mode=0o700)
        path = state_dir / f"{command}.lock"
        path.touch(0o600)  # Keep it private, because whoever can open the file can take the lock.
        lock = path.open("a")
    except OSError as error:
        raise SetupError(
            f"STATE_DIR is {state_dir}, which cannot be used: {error.strerror}"
        ) from None
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        # A SetupError would be reported, and so would fail the worker that is running.
        raise click.ClickException(
            f"another `workergate {command}` is using {state_dir}; "
            "stop it, or set another STATE_DIR"
        ) from None
    return lock
