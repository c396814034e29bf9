"""The snapshot keeps the fleet's history in STATE_DIR, so that it outlasts a restart."""

import asyncio
import functools
import logging
import time
from pathlib import Path
from typing import Any, NoReturn

import msgspec

from workergate.runtime.files import replace_file
from workergate.runtime.threads import in_thread
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Capabilities
from workergate_router.fleet.worker import SILENCE_S

log = logging.getLogger(__name__)

_INTERVAL_S = 1


class FleetSnapshot:
    def __init__(self, state_dir: Path, fleet: Fleet) -> None:
        self._fleet = fleet
        self._saving = asyncio.Lock()
        self._by_worker = state_dir / "router-served.v1.json"
        self._by_model = state_dir / "router-models.v1.json"
        self._stored = {
            self._by_worker: _read(self._by_worker, dict[int, Capabilities]),
            self._by_model: _read(self._by_model, dict[str, Capabilities]),
        }
        fleet.history.by_model.update(self._stored[self._by_model])
        for worker_id, capabilities in self._stored[self._by_worker].items():
            fleet.history.record(worker_id, capabilities, time.monotonic() + 2 * SILENCE_S)

    async def keep_current(self) -> NoReturn:
        while True:
            await asyncio.sleep(_INTERVAL_S)
            self._fleet.expire_history(time.monotonic())
            # A stop must not abandon a write, or the last save would not wait for it.
            await asyncio.shield(self.save())

    async def save(self) -> None:
        async with self._saving:
            await self._write(self._by_worker, self._fleet.history.by_worker)
            await self._write(self._by_model, self._fleet.history.by_model)

    async def _write(self, path: Path, entries: dict[Any, Capabilities]) -> None:
        if entries == self._stored[path]:
            return
        self._stored[path] = dict(entries)
        content = msgspec.json.encode(entries)
        try:
            await in_thread(functools.partial(replace_file, path, content, durable=False))
        except OSError as error:
            log.warning("cannot write %s: %s", path, error.strerror)


def _read(path: Path, shape: Any) -> Any:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except (OSError, ValueError):  # the workers will say it all again
        return {}
