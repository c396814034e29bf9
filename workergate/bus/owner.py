"""Keeping a second worker with the same id away from a worker's keys in a shared Redis.

A key names the worker that owns the others. A worker is known by its URL and by a random mark in
its STATE_DIR, so all its services agree, and so do their restarts. Only the owner sends signals.
A worker that finds another's name therefore listens: if it hears one it stops, and otherwise the
owner is gone and it takes over.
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
_GONE_AFTER_S = 5  # an owner speaks each second, but may need 3 s to find its connection dead


class Ownership:
    def __init__(self, redis: Redis, key: str, signals: str, settings: Settings) -> None:
        self._redis = redis
        self._key = key
        self._signals = signals
        self._settings = settings
        self._name = b""
        self._checked_at = -math.inf
        self._has_given_way = False

    async def claim(self) -> None:
        """Return once the keys are this worker's. Raise IdInUseError if another one uses them."""
        while time.monotonic() - self._checked_at > _CHECK_EVERY_S:
            name = self._name = self._name or await asyncio.to_thread(self._read_name)
            owner: Any = await self._redis.get(self._key)
            if owner not in (None, name) and await self._hears_a_signal():
                if await self._redis.get(self._key) == owner:
                    await self._give_way(owner)
            elif owner == name or await self._replace(owner):
                self._checked_at = time.monotonic()

    def _read_name(self) -> bytes:
        path = self._settings.state_dir / "worker-mark"
        if not path.exists():
            with contextlib.suppress(FileExistsError):  # another of its services was first
                create_private_file(path, secrets.token_hex(16).encode())
        return b"%b %b" % (self._settings.worker_url.encode(), path.read_bytes())

    async def _hears_a_signal(self) -> bool:
        async with self._redis.pubsub() as channel:
            await channel.subscribe(self._signals)
            deadline = time.monotonic() + _GONE_AFTER_S
            while (left_s := deadline - time.monotonic()) > 0:
                if await channel.get_message(ignore_subscribe_messages=True, timeout=left_s):
                    return True
        return False

    async def _replace(self, owner: bytes | None) -> bool:
        """Return False if another service or worker has changed the owner meanwhile."""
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
            except ResponseError:  # a Redis that takes no writes can mix no accounts
                pass
        return True

    async def _give_way(self, owner: bytes) -> NoReturn:
        if self._has_given_way:  # another task has raised, and the process is ending
            await asyncio.Future()
        self._has_given_way = True
        url = owner.partition(b" ")[0].decode(errors="replace")
        raise IdInUseError(
            f"the worker at {url} already has the id {self._settings.redis_namespace} in this "
            "Redis; give each worker a CONTAINER_ID of its own, or a Redis of its own"
        )
