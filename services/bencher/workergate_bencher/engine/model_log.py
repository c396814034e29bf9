"""This module follows the model log across restarts, ignoring the lines of an earlier boot."""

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
from workergate_bencher.engine.log_reader import Cursor, LogLine, LogMarker, LogReader, Markers

log = logging.getLogger(__name__)

# The wrapper that starts the engine writes this line, in Compose and in the per-engine images.
START_LINE = "workergate: starting the engine"

_FORMAT_VERSION = 1
_SAVE_EVERY_S = 5


class _Checkpoint(msgspec.Struct, frozen=True):
    version: int
    boot_id: str
    cursor: Cursor
    ready_line_seen: bool


class LogHistory:
    """This summarizes the engine's latest run from the lines that no bencher has read yet."""

    def __init__(self, ready_line_seen: bool) -> None:
        self.ready_line_seen = ready_line_seen
        # If it was serving, clients may have written any of these lines.
        self.was_serving = ready_line_seen
        self.was_ready = False  # Only a new start resets this, whatever else the engine logs.
        # These are the error lines since the engine last started or became ready.
        self.error_lines: collections.deque[LogLine] = collections.deque(maxlen=20)

    def add(self, line: LogLine) -> None:
        if line.marker in (LogMarker.START, LogMarker.READY):
            self.ready_line_seen = self.was_ready = line.marker is LogMarker.READY
            self.error_lines.clear()
        elif line.marker in (LogMarker.CERTAIN, LogMarker.FATAL):
            self.ready_line_seen = False
            self.error_lines.append(line)
        elif line.marker is not LogMarker.INFO and not self.ready_line_seen:
            self.error_lines.append(line)


def markers_of(profile: Profile) -> Markers:
    return {
        LogMarker.START: (START_LINE,),
        LogMarker.CERTAIN: profile.log.certain,
        LogMarker.FATAL: profile.log.fatal,
        LogMarker.ERROR: profile.log.error,
        LogMarker.READY: profile.log.ready,
        LogMarker.INFO: profile.log.info,
    }


class ModelLog:
    def __init__(self, path: Path, profile: Profile, settings: Settings) -> None:
        self.problem = ""  # why the log cannot be read, if it cannot
        self._checkpoint_path = settings.state_dir / "model-log.json"
        self._settings = settings
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        self._saved = self._load_checkpoint()
        self._saved_at = 0.0
        self._reader = LogReader(path, markers_of(profile), self._saved.cursor)

    async def catch_up(self, *, engine_absent: bool) -> LogHistory:
        """Read the log's unread lines at startup. `engine_absent` means its port is closed."""
        same_run = untouched = False
        with contextlib.suppress(OSError):
            file = self._reader.path.stat()
            # A log emptied in place is still this engine's; a new file or a reboot means another.
            same_run = (file.st_ino, self._boot_id) == (
                self._saved.cursor.inode,
                self._saved.boot_id,
            )
            untouched = file.st_mtime < _booted_at()
        history = LogHistory(self._saved.ready_line_seen and same_run and not engine_absent)
        async for line in self.new_lines():
            history.add(line)
        history.ready_line_seen |= history.was_serving
        if untouched:
            return LogHistory(history.ready_line_seen and not engine_absent)
        return history

    async def new_lines(self) -> AsyncIterator[LogLine]:
        try:
            while (lines := self._reader.read()) is not None:
                for line in lines:
                    if not _quotes_the_wrapper(line):
                        yield LogLine(line.marker, without_secrets(line.text, self._settings))
                await asyncio.sleep(0)
            self.problem = ""
        except OSError as error:
            advice = "change model_log_file" if self._settings.hosts_a_file else "set MODEL_LOG"
            self.problem = (
                f"cannot read the model log {self._reader.path} ({error.strerror}); "
                f"send the engine's output there, or {advice}"
            )

    def save(self, ready_line_seen: bool, *, urgent: bool) -> None:
        """Save the checkpoint, at once if `urgent` and otherwise every few seconds.

        A marked line makes it urgent, because such a line must not be read again after a kill.
        """
        checkpoint = _Checkpoint(
            _FORMAT_VERSION, self._boot_id, self._reader.cursor, ready_line_seen
        )
        now = time.monotonic()
        if checkpoint == self._saved or not (urgent or now - self._saved_at > _SAVE_EVERY_S):
            return
        self._saved_at = now
        try:
            replace_file(self._checkpoint_path, msgspec.json.encode(checkpoint), durable=False)
            self._saved = checkpoint
        except OSError as error:
            log.debug("cannot write %s: %s", self._checkpoint_path, error.strerror)

    def _load_checkpoint(self) -> _Checkpoint:
        with contextlib.suppress(OSError, ValueError):
            checkpoint = msgspec.json.decode(self._checkpoint_path.read_bytes(), type=_Checkpoint)
            if checkpoint.version == _FORMAT_VERSION:
                return checkpoint
        return _Checkpoint(_FORMAT_VERSION, "", Cursor(), ready_line_seen=False)


def _quotes_the_wrapper(line: LogLine) -> bool:
    """Return whether a line only quotes the wrapper, whose own lines begin with its marker."""
    return any(line.text.find(own) > 0 for own in (START_LINE, ENGINE_EXIT_MARKER))


def _booted_at() -> float:
    """Return the epoch time at which process 1 started, in this container or on the machine."""
    ticks = int(Path("/proc/1/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")
