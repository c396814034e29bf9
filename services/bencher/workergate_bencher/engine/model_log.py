"""Following the model log across restarts. An earlier boot's lines never decide this one."""

import asyncio
import collections
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator
from pathlib import Path

import msgspec

from workergate.profiles.loader import ENGINE_EXIT_MARKER
from workergate.profiles.schema import Profile
from workergate.runtime.files import replace_file
from workergate.settings import Settings
from workergate.settings.redaction import without_secrets
from workergate_bencher.engine.log_reader import Cursor, Line, LogReader, Mark, Markers

log = logging.getLogger(__name__)

# Written by the wrapper that starts the engine, in compose and in the per-engine images.
START_LINE = "workergate: starting the engine"

_FORMAT_VERSION = 1
_SAVE_EVERY_S = 5


class _Bookmark(msgspec.Struct, frozen=True):
    version: int
    boot_id: str
    cursor: Cursor
    ready_line_seen: bool


class History:
    """What the lines written while no bencher was reading say about the engine's latest run."""

    def __init__(self, ready_line_seen: bool) -> None:
        self.ready_line_seen = ready_line_seen
        self.was_serving = ready_line_seen  # so clients may have written any of these lines
        self.was_ready = False  # whatever it has logged since, short of a new start
        # Since the engine last started or was ready.
        self.bad_news: collections.deque[Line] = collections.deque(maxlen=20)

    def add(self, line: Line) -> None:
        if line.mark in (Mark.START, Mark.READY):
            self.ready_line_seen = self.was_ready = line.mark is Mark.READY
            self.bad_news.clear()
        elif line.mark in (Mark.CERTAIN, Mark.FATAL):
            self.ready_line_seen = False
            self.bad_news.append(line)
        elif line.mark is not Mark.INFO and not self.ready_line_seen:
            self.bad_news.append(line)


def markers_of(profile: Profile) -> Markers:
    return {
        Mark.START: (START_LINE,),
        Mark.CERTAIN: profile.log.certain,
        Mark.FATAL: profile.log.fatal,
        Mark.ERROR: profile.log.error,
        Mark.READY: profile.log.ready,
        Mark.INFO: profile.log.info,
    }


class ModelLog:
    def __init__(self, path: Path, profile: Profile, settings: Settings) -> None:
        self.problem = ""  # why the log cannot be read at present
        self._bookmark_path = settings.state_dir / "model-log.json"
        self._settings = settings
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._saved = self._load_bookmark()
        self._saved_at = 0.0
        self._reader = LogReader(path, markers_of(profile), self._saved.cursor)

    async def catch_up(self, *, engine_absent: bool) -> History:
        """Read all that is there at the start. `engine_absent`: its port refuses connections."""
        same_run = untouched = False
        with contextlib.suppress(OSError):
            file = self._reader.path.stat()
            # A log emptied in place is still this engine's; a new file or a reboot means another.
            same_run = (file.st_ino, self._boot_id) == (
                self._saved.cursor.inode,
                self._saved.boot_id,
            )
            untouched = file.st_mtime < _booted_at()
        history = History(self._saved.ready_line_seen and same_run and not engine_absent)
        async for line in self.new_lines():
            history.add(line)
        history.ready_line_seen |= history.was_serving
        if untouched:
            return History(history.ready_line_seen and not engine_absent)
        return history

    async def new_lines(self) -> AsyncIterator[Line]:
        try:
            while (lines := self._reader.read()) is not None:
                for line in lines:
                    if not _quotes_the_wrapper(line):
                        yield Line(line.mark, without_secrets(line.text, self._settings))
                await asyncio.sleep(0)
            self.problem = ""
        except OSError as error:
            advice = "change model_log_file" if self._settings.hosts_a_file else "set MODEL_LOG"
            self.problem = (
                f"cannot read the model log {self._reader.path} ({error.strerror}); "
                f"send the engine's output there, or {advice}"
            )

    def save(self, ready_line_seen: bool, *, urgent: bool) -> None:
        """Only unmarked lines may be read again after a kill, so a marked one makes it urgent."""
        bookmark = _Bookmark(_FORMAT_VERSION, self._boot_id, self._reader.cursor, ready_line_seen)
        now = time.monotonic()
        if bookmark == self._saved or not (urgent or now - self._saved_at > _SAVE_EVERY_S):
            return
        self._saved_at = now
        try:
            replace_file(self._bookmark_path, msgspec.json.encode(bookmark), durable=False)
            self._saved = bookmark
        except OSError as error:
            log.debug("cannot write %s: %s", self._bookmark_path, error.strerror)

    def _load_bookmark(self) -> _Bookmark:
        with contextlib.suppress(OSError, ValueError):
            bookmark = msgspec.json.decode(self._bookmark_path.read_bytes(), type=_Bookmark)
            if bookmark.version == _FORMAT_VERSION:
                return bookmark
        return _Bookmark(_FORMAT_VERSION, "", Cursor(), ready_line_seen=False)


def _quotes_the_wrapper(line: Line) -> bool:
    """The wrapper's own lines begin with its words."""
    return any(line.text.find(own) > 0 for own in (START_LINE, ENGINE_EXIT_MARKER))


def _booted_at() -> float:
    """When process 1 started: this container or, outside one, the machine. Epoch seconds."""
    ticks = int(Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
