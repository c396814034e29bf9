"""This module keeps two workers with the same id from using the same keys in a shared Redis.

One key names the worker that owns the other keys. A worker's name is its URL and a random token in
its STATE_DIR, so all its services have the same name, even after a restart. Only the owner
publishes signals. A worker that finds another's name therefore listens for a signal. If one
arrives, the worker stops. If none does, the owner is gone and the worker takes over.
"""

import asyncio
import contextlib
import math
import secrets
import time
from typing import Any, NoReturn

from redis.asyncio import Redis
from redis.exceptions import ResponseError, WatchError

from workergate.errors import IdInUseError
from workergate.runtime.files import create_private_file
from workergate.settings import Settings

_CHECK_EVERY_S = 1
# An owner publishes every second, but may need 3 s to notice a dead connection.
_GONE_AFTER_S = 5


class Ownership:
    def __init__(self, redis: Redis, key: str, signals: str, settings: Settings) -> None:
        self._redis = redis
        self._key = key
        self._signals = signals
        self._settings = settings
        self._name = b""
        self._checked_at = -math.inf
        self._has_raised = False

    async def claim(self) -> None:
        """Return once the keys are this worker's. Raise IdInUseError if another one uses them."""
        while time.monotonic() - self._checked_at > _CHECK_EVERY_S:
            name = self._name = self._name or await asyncio.to_thread(self._read_name)
            owner: Any = await self._redis.get(self._key)
            if owner not in (None, name) and await self._owner_is_publishing():
                if await self._redis.get(self._key) == owner:
                    await self._raise_id_in_use(owner)
            elif owner == name or await self._replace(owner):
                self._checked_at = time.monotonic()

    def _read_name(self) -> bytes:
        path = self._settings.state_dir / "worker-mark"
        if not path.exists():
            # Another service of this worker may have created the file first.
            with contextlib.suppress(FileExistsError):
                create_private_file(path, secrets.token_hex(16).encode())
        return b"%b %b" % (self._settings.worker_url.encode(), path.read_bytes())

    async def _owner_is_publishing(self) -> bool:
        async with self._redis.pubsub() as channel:
            await channel.subscribe(self._signals)
            deadline = time.monotonic() + _GONE_AFTER_S
            while (left_s := deadline - time.monotonic()) > 0:
                if await channel.get_message(ignore_subscribe_messages=True, timeout=left_s):
                    return True
        return False

    async def _replace(self, owner: bytes | None) -> bool:
        """Make this worker the owner. Return False if the owner has changed meanwhile."""
        async with self._redis.pipeline() as write:
            await write.watch(self._key)
            if await write.get(self._key) != owner:
                return False
            write.multi()  # type: ignore[no-untyped-call]
            write.set(self._key, self._name)
            try:
                await write.execute()
            except WatchError:
                return False
            # A Redis that refuses all writes cannot mix up two workers' data.
            except ResponseError:
                pass
        return True

    async def _raise_id_in_use(self, owner: bytes) -> NoReturn:
        # Another task has already raised the error, and the process is ending.
        if self._has_raised:
            await asyncio.Future()
        self._has_raised = True
        url = owner.partition(b" ")[0].decode(errors="replace")
        raise IdInUseError(
            f"the worker at {url} already has the id {self._settings.redis_namespace} in this "
            "Redis; give each worker a CONTAINER_ID of its own, or a Redis of its own"
        )
