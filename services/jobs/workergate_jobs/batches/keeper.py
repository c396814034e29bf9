"""Each open batch has one service as its **keeper**, which runs it. Any service may run its lines.

A keeper's batches go to another when its runner's lease ends.
"""

import asyncio
import collections
import contextlib
import logging
from typing import NoReturn

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.http.errors import HttpError
from workergate.runtime.logs import LogLimiter
from workergate.runtime.service import run_until_first_ends, wait_for_event
from workergate.runtime.tasks import BackgroundTasks
from workergate_jobs.batches.file_store import FileStore
from workergate_jobs.batches.lines import NotKeptError
from workergate_jobs.batches.run import BatchRun
from workergate_jobs.front import Front
from workergate_jobs.store import Store

_log_limiter = LogLimiter(logging.getLogger(__name__))

_LOOK_S = 1


class Keeper:
    def __init__(self, name: str, store: Store, file_store: FileStore, front: Front) -> None:
        """`name` is that of the service's runner."""
        self.is_due = asyncio.Event()
        self._name = name
        self._store = store
        self._file_store = file_store
        self._front = front
        self._tasks = BackgroundTasks()
        self._kept: set[str] = set()
        self._validating: dict[str, asyncio.Lock] = collections.defaultdict(asyncio.Lock)

    async def run(self) -> None:
        await run_until_first_ends(self._tasks.watch(), self._take_forever())

    async def _take_forever(self) -> NoReturn:
        while True:
            with contextlib.suppress(*REDIS_ERRORS):
                kept = await self._store.script.call("keep_batches", self._name)
                for batch_id in set(map(bytes.decode, kept)) - self._kept:
                    self._kept.add(batch_id)
                    self._tasks.start(self._keep(batch_id))
            await wait_for_event(self.is_due, _LOOK_S)

    async def _keep(self, batch_id: str) -> None:
        run = BatchRun(batch_id, self._name, self._store, self._file_store, self._front)
        try:
            await run.run(self._validating)
        except NotKeptError:
            pass
        except (*REDIS_ERRORS, HttpError) as error:
            _log_limiter.warn("away", f"a batch waits for Redis or its storage: {error!s:.300}")
        self._kept.remove(batch_id)
