"""The files of jobs. Every call blocks, and may raise OSError.

A job moves on by the renaming of a file, which a crash cannot tear and a full disk still allows:

    ID.queued > ID.running > ID.ended     its record on one line; until the end, its request too
    ID.result                             the body of the engine's reply
    ID.to > owed/ID.new                   its delivery, until the proxy has handed it over
    owed/ID.json > ID.delivered           its delivery, once the reporter has taken it over
    sessions/ID.json > owed/ID.new        the call that is to be made when a session ends

A repeat of a job may bring new addresses. They take the same way, so that the proxy never writes a
file that the reporter is working on.
"""

import collections
import contextlib
import logging
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from workergate.jobs.records import Delivery, End, Job
from workergate.runtime.files import Pieces, flush_folder, replace_file

log = logging.getLogger(__name__)

_RECORDS = ("ended", "running", "queued")  # where a crash has left two, the first counts
_UNREADABLE = "unreadable"


class Found(NamedTuple):
    job: Job
    size: int


class JobFolder:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "jobs.v1"
        self._owed = self.path / "owed"
        self._sessions = self.path / "sessions"

    def add(self, job: Job, request: Pieces, delivery: Delivery | None) -> None:
        try:
            if delivery:
                self.address(job.id, delivery)
            _write(self._file(job.id, "queued"), job, b"\n", *request)
        except OSError:
            with contextlib.suppress(OSError):
                self.remove(job.id)
            raise

    def address(self, job_id: str, delivery: Delivery) -> None:
        self._owed.mkdir(parents=True, exist_ok=True)
        _write(self._file(job_id, "to"), delivery)

    def hand_over(self, job_id: str) -> None:
        """Give an ended job's delivery, if it has one, to the reporter."""
        _move(self._file(job_id, "to"), self._new_file(job_id))

    def request_of(self, job_id: str) -> bytes:
        with self._file(job_id, "queued").open("rb") as file:
            file.readline()
            return file.read()

    def mark_running(self, job_id: str) -> None:
        self._file(job_id, "queued").replace(self._file(job_id, "running"))
        flush_folder(self.path)

    def mark_queued(self, job_id: str) -> None:
        self.result_path(job_id).unlink(missing_ok=True)
        self._file(job_id, "running").replace(self._file(job_id, "queued"))

    def end(self, job: Job, end: End) -> End:
        """Returns the end that the disk now shows, which on a full one is a failure."""
        ended = self._file(job.id, "ended")
        try:
            _write(ended, replace(job, end=end))
        except OSError:
            end = _unwritten_end()
            for suffix in ("queued", "running"):
                with contextlib.suppress(FileNotFoundError):
                    self._file(job.id, suffix).replace(ended)
        self._tidy(job.id, end)
        return end

    def ended(self, job_id: str) -> Job:
        """Raises ValueError too."""
        return self._read(job_id, "ended")

    def result_path(self, job_id: str) -> Path:
        return self._file(job_id, "result")

    def remove(self, job_id: str) -> None:
        for suffix in ("queued", "running", "to", "result", "delivered", "ended"):
            self._file(job_id, suffix).unlink(missing_ok=True)

    def load(self) -> Iterator[Found]:
        """Also finishes or clears away whatever a crash has left half done."""
        suffixes = collections.defaultdict(set)
        for file in self.path.glob("*.*"):
            job_id, _, suffix = file.name.partition(".")
            suffixes[job_id].add(suffix)
        for job_id, present in suffixes.items():
            try:
                if _UNREADABLE not in present and (found := self._load_one(job_id, present)):
                    yield found
            except OSError as error:
                log.warning("leaving out the stored job %s: %s", job_id, error)

    def hold_notice(self, session_id: str, delivery: Delivery) -> None:
        self._owed.mkdir(parents=True, exist_ok=True)
        _write(self._notice_file(session_id), delivery)

    def holds_notice(self, session_id: str) -> bool:
        return self._notice_file(session_id).exists()

    def drop_notice(self, session_id: str) -> None:
        self._notice_file(session_id).unlink(missing_ok=True)

    def release_notice(self, session_id: str) -> None:
        _move(self._notice_file(session_id), self._new_file(session_id))

    def release_notices(self, open_sessions: Collection[str] = ()) -> None:
        """Hand over the calls of all other sessions, which have ended without their proxy."""
        for file in self._sessions.glob("*"):
            if file.suffix != ".json":  # a killed proxy's draft
                file.unlink()
            elif file.stem not in open_sessions:
                self.release_notice(file.stem)

    def handed_over(self) -> set[str]:
        return {file.stem for file in self._owed.glob("*.new")}

    def take_over(self, name: str) -> bool:
        """Return True if the proxy has handed over a delivery, which replaces any earlier one."""
        return _move(self._new_file(name), self._owed_file(name))

    def owe(self, name: str, delivery: Delivery) -> None:
        _write(self._owed_file(name), delivery)

    def clear_owed_drafts(self) -> None:
        """Those of a reporter that was killed while it wrote. They hold a webhook's secret."""
        for draft in self._owed.glob("*.json.*"):
            draft.unlink()

    def owed_names(self) -> set[str]:
        return {file.stem for file in self._owed.glob("*.json")}

    def owed(self, name: str) -> Delivery:
        """Raises ValueError too."""
        file = new if (new := self._new_file(name)).exists() else self._owed_file(name)
        return msgspec.json.decode(file.read_bytes(), type=Delivery)

    def is_owed(self, name: str) -> bool:
        return self._new_file(name).exists() or self._owed_file(name).exists()

    def close_owed(self, name: str) -> None:
        """It stays beside its job, if it has one, to say how it went."""
        if self._file(name, "ended").exists():
            self._owed_file(name).replace(self._file(name, "delivered"))
        else:
            self._owed_file(name).unlink()

    def delivery_of(self, job_id: str) -> Delivery | None:
        owed = self._new_file(job_id), self._owed_file(job_id)
        for file in (self._file(job_id, "to"), *owed, self._file(job_id, "delivered")):
            with contextlib.suppress(OSError, ValueError):
                return msgspec.json.decode(file.read_bytes(), type=Delivery)
        return None

    def _load_one(self, job_id: str, present: set[str]) -> Found | None:
        for draft in (suffix for suffix in present if "." in suffix):
            self._file(job_id, draft).unlink()
        if (suffix := next((each for each in _RECORDS if each in present), None)) is None:
            self.remove(job_id)
            return None
        file = self._file(job_id, suffix)
        try:
            job = self._read(job_id, suffix)
        except ValueError:
            kept = file.replace(self._file(job_id, _UNREADABLE))
            log.warning("setting aside a stored job that cannot be read, as %s", kept)
            return None
        if job.end is None:
            stat = file.stat()
            job.started_at = stat.st_ctime if suffix == "running" else None  # its renaming
            if "to" in present and not job.has_webhook:  # a repeat may have added one
                job.has_webhook = bool((self.delivery_of(job_id) or Delivery()).webhook)
            return Found(job, stat.st_size)
        self._tidy(job_id, job.end)
        return Found(job, job.end.reply.size if job.end.reply else 0)

    def _read(self, job_id: str, suffix: str) -> Job:
        with self._file(job_id, suffix).open("rb") as file:
            job = msgspec.json.decode(file.readline(), type=Job)
        if suffix == "ended" and job.end is None:
            job.end = _unwritten_end()
        return job

    def _tidy(self, job_id: str, end: End) -> None:
        self.hand_over(job_id)
        for suffix in ("queued", "running", *(() if end.reply else ("result",))):
            self._file(job_id, suffix).unlink(missing_ok=True)

    def _file(self, job_id: str, suffix: str) -> Path:
        return self.path / f"{job_id}.{suffix}"

    def _owed_file(self, name: str) -> Path:
        return self._owed / f"{name}.json"

    def _new_file(self, name: str) -> Path:
        return self._owed / f"{name}.new"

    def _notice_file(self, session_id: str) -> Path:
        return self._sessions / f"{session_id}.json"


def _move(source: Path, target: Path) -> bool:
    try:
        source.replace(target)
    except FileNotFoundError:
        return False
    return True


def _write(path: Path, record: Job | Delivery, *rest: bytes | memoryview) -> None:
    replace_file(path, (msgspec.json.encode(record), *rest), 0o600)


def _unwritten_end() -> End:
    return End("failed", time.time(), "the worker's disk had no room for the job's end")
