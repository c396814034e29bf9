"""This module takes over the jobs that release ad80151 kept in `jobs.v1`. It had these files:

    ID.queued, ID.running, ID.ended       a line with the record and, until the end, the request
    ID.result                             the body of the engine's reply
    ID.to, owed/ID.json, ID.delivered     the job's delivery before, during and after its attempts
    owed/SESSION.json                     the call of a session that has ended

A job's files are removed only when it is stored anew, so a crash repeats the step.
"""

import asyncio
import contextlib
import logging
import os
import time
from pathlib import Path

import msgspec
from msgspec import Struct

from workergate.bus.events import Opened
from workergate.jobs.session_calls import SessionCalls
from workergate.payloads.bounded_json import split_object
from workergate_jobs.blobs.folder import FolderBlobs
from workergate_jobs.files import JobFiles, Record
from workergate_jobs.records import End, Job, failure
from workergate_jobs.store import Store, decode_delivery

log = logging.getLogger(__name__)

# If a crash has left two records of a job, the one that is first in this list counts.
_RECORDS = ("ended", "running", "queued")
_DEADLINE_S = 86_400


class _OldJob(Struct):
    token: str
    route: str
    entry: Opened
    key: str = ""
    contents: str = ""
    started_at: float | None = None
    end: End | None = None


class _Ticket(Struct):
    team: str = ""


async def migrate(folder: Path, store: Store, files: JobFiles, calls: SessionCalls) -> None:
    if not await asyncio.to_thread(folder.is_dir):
        return
    suffixes: dict[str, list[str]] = {}
    for name in await asyncio.to_thread(os.listdir, folder):
        job_id, _, rest = name.partition(".")
        suffixes.setdefault(job_id, []).append(rest)
    for job_id, present in suffixes.items():
        if suffix := next((each for each in _RECORDS if each in present), None):
            try:
                record, payload = await asyncio.to_thread(
                    _read, folder, job_id, suffix, store.keep_s
                )
            except (ValueError, KeyError, RecursionError, PermissionError):
                log.warning("setting aside the stored job %s, which cannot be read", job_id)
                await asyncio.to_thread(_set_aside, folder / f"{job_id}.{suffix}")
                continue
            if "result" in present and record.job.end and record.job.end.reply:
                await files.save_result(record.job, FolderBlobs(folder).read(f"{job_id}.result"))
            await files.save_record(record, payload)
            await store.add(record.job, record.delivery)
            await asyncio.to_thread(_remove, folder, job_id, present)
    await asyncio.to_thread(_move_the_rest, folder, calls)


def _read(folder: Path, job_id: str, suffix: str, keep_s: float) -> tuple[Record, bytes]:
    file = folder / f"{job_id}.{suffix}"
    line, _, request = file.read_bytes().partition(b"\n")
    old, payload, ticket = msgspec.json.decode(line, type=_OldJob), b"", b""
    job = Job(
        id=job_id,
        token=old.token,
        route=old.route,
        created_at=old.entry.entered_at,
        deadline_at=time.time() + _DEADLINE_S,
        key=old.key,
        contents=old.contents,
        entry=old.entry,
        attempts=1,
        claim="v1",
        started_at=old.started_at,
    )
    if suffix == "queued":
        fields = split_object(request)
        job.route, payload = (
            msgspec.json.decode(fields["route"], type=str),
            bytes(fields["payload"]),
        )
        job.size, ticket = len(payload), bytes(fields["auth_data"])
        with contextlib.suppress(ValueError):
            job.team = msgspec.json.decode(ticket, type=_Ticket).team
    else:
        if suffix == "running":  # renaming the file set its ctime
            job.started_at = file.stat().st_ctime
            old.end = failure("the worker restarted while the job was running")
        job.end = end = old.end or failure("the worker's disk had no room for the job's end")
        job.state, job.starts, job.is_closed = end.state, int(bool(job.started_at)), True
        job.size, job.expires_at = end.reply.size if end.reply else 0, end.at + keep_s
    stored = (each.read_bytes() for each in _delivery_files(folder, job_id) if each.exists())
    return Record(job, decode_delivery(next(stored, b"")), ticket), payload


def _delivery_files(folder: Path, job_id: str) -> list[Path]:
    return [
        folder / f"{job_id}.to",
        folder / "owed" / f"{job_id}.json",
        folder / f"{job_id}.delivered",
    ]


def _remove(folder: Path, job_id: str, suffixes: list[str]) -> None:
    # An earlier state's record goes before a later one's, so that a crash cannot turn a job back.
    records = [folder / f"{job_id}.{suffix}" for suffix in reversed(_RECORDS)]
    others = [folder / f"{job_id}.{suffix}" for suffix in suffixes]
    for file in (*records, *others, *_delivery_files(folder, job_id)):
        file.unlink(missing_ok=True)


def _set_aside(file: Path) -> None:
    aside = file.parent.with_name("jobs.v1-unreadable")
    aside.mkdir(0o700, exist_ok=True)
    for each in file.parent.glob(f"{file.stem}.*"):
        each.replace(aside / each.name)


def _move_the_rest(folder: Path, calls: SessionCalls) -> None:
    for file in [each for each in folder.rglob("*") if each.is_file()]:
        if file.suffix == ".unreadable":
            _set_aside(file)
        delivery = decode_delivery(file.read_bytes()) if file.suffix == ".json" else None
        if delivery and delivery.notice is not None:
            calls.hold(file.stem, delivery)
            calls.release(file.stem)
        file.unlink(missing_ok=True)
    for each in (*folder.iterdir(), folder):
        each.rmdir()
