"""A copy of some state in STATE_DIR carries it across a restart while Redis is away."""

import contextlib
import logging
from pathlib import Path
from typing import TypeVar

import msgspec

from workergate.runtime.files import replace_file
from workergate.runtime.logs import LogLimiter

T = TypeVar("T")

_log_limiter = LogLimiter(logging.getLogger(__name__))


class StateCopy:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._content = b""

    def read(self, shape: type[T]) -> T | None:
        with contextlib.suppress(OSError, ValueError):
            self._content = self._path.read_bytes()
            return msgspec.json.decode(self._content, type=shape)
        return None

    def write(self, state: object) -> None:
        """Make the file hold this state, or remove the file if the state is empty."""
        if (content := msgspec.json.encode(state) if state else b"") == self._content:
            return
        try:
            if content:
                replace_file(self._path, content, durable=False)
            else:
                self._path.unlink(missing_ok=True)
            self._content = content
        except OSError as error:
            _log_limiter.warn("write", f"cannot write {self._path}: {error.strerror}")
