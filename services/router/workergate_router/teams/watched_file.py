"""A watched file is one that the operator edits while the router runs."""

import logging
import threading
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from workergate.errors import SetupError
from workergate.runtime.threads import in_thread

log = logging.getLogger(__name__)

_POLL_S = 0.5


class WatchedFile:
    def __init__(self, path: Path, *, must_exist: bool) -> None:
        """A missing file counts as empty, unless it `must_exist`."""
        self.path = path
        self.must_exist = must_exist
        self.text = self._read()

    async def watch(self, on_change: Callable[[], None]) -> NoReturn:
        """Call `on_change` after each change. A thread polls, because a file system may hang."""
        stop = threading.Event()
        try:
            while True:
                self.text = await in_thread(lambda: self._next_text(stop))
                on_change()
        finally:
            stop.set()

    def _next_text(self, stop: threading.Event) -> str:
        """Wait for a change that two reads agree on, since an editor may be halfway through it."""
        before, complaint = self.text, ""
        while not stop.wait(_POLL_S):
            try:
                text = self._read()
            except SetupError as error:
                if str(error) != complaint:
                    log.error("%s; nothing changes until it can be read", error)
                complaint = str(error)
                continue
            settled, before, complaint = text == before, text, ""
            if settled and text != self.text:
                return text
        return self.text

    def _read(self) -> str:
        try:
            # A byte that is not UTF-8 spoils only its own line.
            text = self.path.read_text(encoding="utf-8-sig", errors="replace")
        except OSError as error:
            if isinstance(error, FileNotFoundError) and not self.must_exist:
                return ""
            raise SetupError(f"cannot read {self.path}: {error.strerror}") from None
        if "\0" in text[:4]:  # UTF-16 from its first line on
            raise SetupError(f"{self.path} is not UTF-8 text; save it as UTF-8")
        return text
