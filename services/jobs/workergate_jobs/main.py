"""This module wires the job service's parts together. Its front starts it, and ends it."""

import asyncio
import contextlib
import hashlib
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NoReturn

import msgspec
import uvloop
from aiohttp import web
from redis.asyncio import Redis

from workergate.bus.redis_bus import connect
from workergate.jobs.messages import CONFIG_VARIABLE, Report, ServiceConfig
from workergate.jobs.places import RELEASED_FOLDER, in_use_key
from workergate.jobs.session_calls import SessionCalls
from workergate.runtime.logs import configure_logging
from workergate.runtime.service import freeze_startup_objects, run_until_first_ends
from workergate.runtime.sockets import private_socket, raise_descriptor_limit
from workergate.settings.keys import kept_secret
from workergate_jobs.blobs.folder import FolderBlobs
from workergate_jobs.blobs.in_redis import RedisBlobs
from workergate_jobs.blobs.interface import Blobs
from workergate_jobs.deliveries.worker import DeliveryWorker
from workergate_jobs.files import JobFiles
from workergate_jobs.front import Front
from workergate_jobs.housekeeping import Housekeeping
from workergate_jobs.migration import migrate
from workergate_jobs.recovery import Recovery
from workergate_jobs.routes import Routes
from workergate_jobs.runner import Runner
from workergate_jobs.script import Script, persistently
from workergate_jobs.status import report_status
from workergate_jobs.store import Store
from workergate_jobs.submissions import Submissions

_THREADS = 64  # they mostly wait for the disk, which flushes many files in the time of one


def main() -> None:
    config = msgspec.json.decode(os.environ.pop(CONFIG_VARIABLE), type=ServiceConfig)
    configure_logging("jobs", config.log_level, config.log_format)
    os.umask(0o077)
    raise_descriptor_limit()
    uvloop.run(serve(config))


async def serve(config: ServiceConfig) -> None:
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
    store, files, storage_id = await open_store(config)
    deliveries = DeliveryWorker(config, store, files)
    async with contextlib.aclosing(Front(config.front_socket)) as front:
        await run_until_first_ends(
            store.script.run(),
            deliveries.run(),
            deliveries.finish(config.only_deliver_s)
            if config.only_deliver_s
            else _serve_front(config, store, files, front, deliveries, storage_id),
        )


async def open_store(config: ServiceConfig) -> tuple[Store, JobFiles, str]:
    """Return the store, whose script has yet to be run, its files, and their storage's id."""
    redis = connect(config.redis_url)
    blobs = _open_blobs(config, redis)
    # The keys name the storage, so a service never takes a job whose payload it cannot see.
    storage_id = await persistently(blobs.identify)
    prefix = f"{config.key_prefix}jobs:{storage_id}:"
    script = Script(redis, prefix, in_use_key(config), storage_id)
    return Store(script, config), JobFiles(blobs, Path(config.state_dir)), storage_id


def _open_blobs(config: ServiceConfig, redis: Redis) -> Blobs:
    if config.storage.startswith("s3://"):
        from workergate_jobs.blobs.s3 import S3Blobs  # its library is large, and optional

        return S3Blobs(config.storage, config.storage_keys)
    if config.storage == "redis":
        return RedisBlobs(redis, f"{config.key_prefix}jobs:blobs:")
    return FolderBlobs(Path(config.storage), config.worker_name)


async def _serve_front(
    config: ServiceConfig,
    store: Store,
    files: JobFiles,
    front: Front,
    deliveries: DeliveryWorker,
    storage_id: str,
) -> None:
    recovery = Recovery(store, files)
    if config.is_fleet:
        name, lost = _router_name(config), "the job's router was lost while the job was running"
    else:
        name, lost = "worker", "the worker restarted while the job was running"
        await persistently(lambda: _open_a_workers_jobs(config, store, files, front, recovery))
    runner, housekeeping = (
        Runner(name, store, files, front, lost),
        Housekeeping(store, files, front),
    )
    field_prefix = "" if config.is_fleet else "payload."
    submissions = Submissions(store, files, front, config.allowed_hosts, field_prefix)
    batches, keeping = None, []
    if config.is_fleet:
        from workergate_jobs.batches.file_store import FileStore
        from workergate_jobs.batches.keeper import Keeper
        from workergate_jobs.batches.routes import BatchRoutes

        file_store = FileStore(store, files, recovery)
        keeper = Keeper(name, store, file_store, front)
        batches, keeping = (
            BatchRoutes(store, file_store, submissions, keeper),
            [keeper.run()],
        )
    routes = Routes(store, files, submissions, runner, housekeeping, deliveries, recovery, batches)
    await run_until_first_ends(
        *keeping,
        _listen(config.socket, routes),
        submissions.withdraw_refused(),
        runner.run(),
        housekeeping.run(),
        recovery.run(),
        report_status(store, front, storage_id),
    )


async def _open_a_workers_jobs(
    config: ServiceConfig, store: Store, files: JobFiles, front: Front, recovery: Recovery
) -> None:
    """Gather the stored jobs, and tell the proxy which of them are its load."""
    state_dir = Path(config.state_dir)
    await migrate(state_dir / RELEASED_FOLDER, store, files, SessionCalls(state_dir))
    await recovery.catch_up()
    jobs = await store.unsettled()
    unfinished = [entry for entry, state in jobs if state in ("queued", "running")]
    ended = {entry.id: state for entry, state in jobs if state not in ("queued", "running")}
    await front.report(Report(ended=ended, unfinished=unfinished))


def _router_name(config: ServiceConfig) -> str:
    """Return a name that outlasts a restart, and that not even a copy of STATE_DIR shares."""
    mark = kept_secret(Path(config.state_dir, "router-mark"))
    text = f"{mark} {socket.gethostname()} {config.state_dir}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


async def _listen(path: str, routes: Routes) -> NoReturn:
    server = web.Server(routes.handle, access_log=None)
    await asyncio.get_running_loop().create_unix_server(
        server, sock=private_socket(path), backlog=4096
    )
    freeze_startup_objects()
    while True:
        await asyncio.Future()
