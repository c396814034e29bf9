"""This module keeps the files of jobs. Every call blocks, and may raise OSError.

A job changes state by renaming a file, which is atomic and works on a full disk:

    ID.queued > ID.running > ID.ended     a line with the record, then the request until it ends
    ID.result                             the body of the engine's reply
    ID.to > owed/ID.new                   the job's delivery, which the proxy hands over at the end
    owed/ID.json > ID.delivered           the job's delivery, once the reporter has taken it over
    sessions/ID.json > owed/ID.new        the call that is to be made when a session ends

A resubmitted job may bring new addresses. They pass through the same files, so that the proxy never
writes a file that the reporter is working on.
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

from workergate.jobs.records import Delivery, Job, JobResult
from workergate.runtime.files import Pieces, flush_folder, replace_file

log = logging.getLogger(__name__)

# If a crash has left two records of a job, the one that is first in this list counts.
_RECORDS = ("ended", "running", "queued")
_UNREADABLE = "unreadable"


class StoredJob(NamedTuple):
    job: Job
    size: int


class JobFolder:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "jobs.v1"
        self._pending = self.path / "owed"
        self._sessions = self.path / "sessions"

    def add(self, job: Job, request: Pieces, delivery: Delivery | None) -> None:
        try:
            if delivery:
                self.save_delivery(job.id, delivery)
            _write(self._file(job.id, "queued"), job, b"\n", *request)
        except OSError:
            with contextlib.suppress(OSError):
                self.remove(job.id)
            raise

    def save_delivery(self, job_id: str, delivery: Delivery) -> None:
        self._pending.mkdir(parents=True, exist_ok=True)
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

    def end(self, job: Job, end: JobResult) -> JobResult:
        """Store a job's result, and return the result that is now on disk.

        If the disk is full, that is a failure, whatever the job's own result was.
        """
        ended = self._file(job.id, "ended")
        try:
            _write(ended, replace(job, end=end))
        except OSError:
            end = _unwritten_end()
            for suffix in ("queued", "running"):
                with contextlib.suppress(FileNotFoundError):
                    self._file(job.id, suffix).replace(ended)
        self._clean_up(job.id, end)
        return end

    def ended(self, job_id: str) -> Job:
        """Read an ended job. Raise ValueError if its record is damaged."""
        return self._read(job_id, "ended")

    def result_path(self, job_id: str) -> Path:
        return self._file(job_id, "result")

    def remove(self, job_id: str) -> None:
        for suffix in ("queued", "running", "to", "result", "delivered", "ended"):
            self._file(job_id, suffix).unlink(missing_ok=True)

    def load(self) -> Iterator[StoredJob]:
        """Yield the stored jobs, and finish or remove whatever a crash has left half done."""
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

    def hold_session_webhook(self, session_id: str, delivery: Delivery) -> None:
        """Store the call that is to be made when the session ends."""
        self._pending.mkdir(parents=True, exist_ok=True)
        _write(self._session_webhook_file(session_id), delivery)

    def holds_session_webhook(self, session_id: str) -> bool:
        return self._session_webhook_file(session_id).exists()

    def drop_session_webhook(self, session_id: str) -> None:
        self._session_webhook_file(session_id).unlink(missing_ok=True)

    def release_session_webhook(self, session_id: str) -> None:
        """Give an ended session's call to the reporter."""
        _move(self._session_webhook_file(session_id), self._new_file(session_id))

    def release_session_webhooks(self, open_sessions: Collection[str] = ()) -> None:
        """Give the reporter the calls of all sessions that are not in `open_sessions`."""
        for file in self._sessions.glob("*"):
            if file.suffix != ".json":  # This is a temporary file that a killed proxy left.
                file.unlink()
            elif file.stem not in open_sessions:
                self.release_session_webhook(file.stem)

    def handed_over(self) -> set[str]:
        return {file.stem for file in self._pending.glob("*.new")}

    def take_over(self, name: str) -> bool:
        """Accept a delivery that the proxy has handed over, and return whether there was one.

        It replaces any earlier delivery of that name.
        """
        return _move(self._new_file(name), self._pending_file(name))

    def save_pending(self, name: str, delivery: Delivery) -> None:
        _write(self._pending_file(name), delivery)

    def remove_pending_drafts(self) -> None:
        """Remove the temporary files of a killed reporter, which may hold a webhook's secret."""
        for draft in self._pending.glob("*.json.*"):
            draft.unlink()

    def pending_names(self) -> set[str]:
        return {file.stem for file in self._pending.glob("*.json")}

    def read_pending(self, name: str) -> Delivery:
        """Read a pending delivery. Raise ValueError if its file is damaged."""
        file = new if (new := self._new_file(name)).exists() else self._pending_file(name)
        return msgspec.json.decode(file.read_bytes(), type=Delivery)

    def is_pending(self, name: str) -> bool:
        return self._new_file(name).exists() or self._pending_file(name).exists()

    def close_pending(self, name: str) -> None:
        """Mark a delivery as finished. A job's delivery is kept, so clients can see how it went."""
        if self._file(name, "ended").exists():
            self._pending_file(name).replace(self._file(name, "delivered"))
        else:
            self._pending_file(name).unlink()

    def delivery_of(self, job_id: str) -> Delivery | None:
        pending = self._new_file(job_id), self._pending_file(job_id)
        for file in (self._file(job_id, "to"), *pending, self._file(job_id, "delivered")):
            with contextlib.suppress(OSError, ValueError):
                return msgspec.json.decode(file.read_bytes(), type=Delivery)
        return None

    def _load_one(self, job_id: str, present: set[str]) -> StoredJob | None:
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
            # Renaming the file to `.running` set its ctime.
            job.started_at = stat.st_ctime if suffix == "running" else None
            # A resubmission may have added a webhook.
            if "to" in present and not job.has_webhook:
                job.has_webhook = bool((self.delivery_of(job_id) or Delivery()).webhook)
            return StoredJob(job, stat.st_size)
        self._clean_up(job_id, job.end)
        return StoredJob(job, job.end.reply.size if job.end.reply else 0)

    def _read(self, job_id: str, suffix: str) -> Job:
        with self._file(job_id, suffix).open("rb") as file:
            job = msgspec.json.decode(file.readline(), type=Job)
        if suffix == "ended" and job.end is None:
            job.end = _unwritten_end()
        return job

    def _clean_up(self, job_id: str, end: JobResult) -> None:
        self.hand_over(job_id)
        for suffix in ("queued", "running", *(() if end.reply else ("result",))):
            self._file(job_id, suffix).unlink(missing_ok=True)

    def _file(self, job_id: str, suffix: str) -> Path:
        return self.path / f"{job_id}.{suffix}"

    def _pending_file(self, name: str) -> Path:
        return self._pending / f"{name}.json"

    def _new_file(self, name: str) -> Path:
        return self._pending / f"{name}.new"

    def _session_webhook_file(self, session_id: str) -> Path:
        return self._sessions / f"{session_id}.json"


def _move(source: Path, target: Path) -> bool:
    try:
        source.replace(target)
    except FileNotFoundError:
        return False
    return True


def _write(path: Path, record: Job | Delivery, *rest: bytes | memoryview) -> None:
    replace_file(path, (msgspec.json.encode(record), *rest), 0o600)


def _unwritten_end() -> JobResult:
    return JobResult("failed", time.time(), "the worker's disk had no room for the job's end")
