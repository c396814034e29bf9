"""Keeping what the workers serve across a restart, after which they report one by one."""

import asyncio
import contextlib
import logging
import time
from pathlib import Path
from typing import NoReturn

import msgspec

from workergate.runtime.files import replace_file
from workergate.runtime.threads import in_thread
from workergate_router.fleet.fleet import SILENCE_S, Fleet
from workergate_router.fleet.pool import Service

log = logging.getLogger(__name__)

_INTERVAL_S = 1


class ServedFile:
    def __init__(self, state_dir: Path, fleet: Fleet) -> None:
        self._path = state_dir / "router-served.v1.json"
        self._fleet = fleet
        self._stored: dict[int, Service] = {}
        with contextlib.suppress(OSError, ValueError):  # the workers will say it all again
            self._stored = msgspec.json.decode(self._path.read_bytes(), type=dict[int, Service])
        for worker_id, service in self._stored.items():
            fleet.memory.note(worker_id, service, time.monotonic() + 2 * SILENCE_S)

    async def keep_current(self) -> NoReturn:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            self._fleet.forget_old_services(time.monotonic())
            await self.save()

    async def save(self) -> None:
        if self._fleet.memory.services == self._stored:
            return
        self._stored = dict(self._fleet.memory.services)
        content = msgspec.json.encode(self._stored)
        try:
            await in_thread(lambda: replace_file(self._path, content, durable=False))
        except OSError as error:
            log.warning("cannot write %s: %s", self._path, error.strerror)
