"""A service's writes to Redis, and the file that keeps those that Redis has not taken by a stop.

The file's space is claimed at the start, so it can be written on a full disk. Redis acknowledges
the write that finds the disk full and then loses it, so the last acknowledged ones are kept too.
Every transaction must therefore be safe to repeat.
"""

import collections
import logging
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import msgspec
from redis.asyncio import Redis
from redis.asyncio.client import Pipeline
from redis.exceptions import ResponseError

from workergate.bus.store import REDIS_ERRORS, execute_once

log = logging.getLogger(__name__)

_LENGTH_BYTES = 8
_Commands = list[tuple[Any, ...]]


class Writer:
    def __init__(self, redis: Redis, path: Path, reserve_bytes: int) -> None:
        self.refused = False  # Redis answers, but takes no writes; waiting will not help
        self._redis = redis
        self._path = path
        self._recent: collections.deque[_Commands] = collections.deque(maxlen=2)
        self._left_over = self._open(reserve_bytes)

    async def run(self, transaction: Pipeline) -> list[Any]:
        commands = _commands_of(transaction)
        try:
            replies = await execute_once(transaction)
        except REDIS_ERRORS as error:
            self.refused = isinstance(error, ResponseError)
            raise
        self.refused = False
        self._recent.append(commands)
        return replies

    async def write_left_overs(self) -> None:
        """What the last stop kept. Call this before reading anything."""
        if self._left_over:
            transaction = self._redis.pipeline()
            for command in self._left_over:
                transaction.execute_command(*command)
            await self.run(transaction)
            self._left_over = []
            self._store(b"")
            log.info("Redis now has what it could not take at the last stop")

    def keep(self, unwritten: Pipeline) -> bool:
        """For the next start. False if that is not possible."""
        commands = [each for earlier in self._recent for each in earlier] + _commands_of(unwritten)
        return self._store(zlib.compress(msgspec.msgpack.encode(commands), 1))

    def _open(self, reserve_bytes: int) -> _Commands:
        try:
            self._path.touch(mode=0o600)
            with self._path.open("r+b") as file:
                length = int.from_bytes(file.read(_LENGTH_BYTES), "big")
                content = file.read(min(length, os.fstat(file.fileno()).st_size))
                if not content:
                    size = min(reserve_bytes, shutil.disk_usage(self._path).free // 4)
                    os.posix_fallocate(file.fileno(), 0, max(size, _LENGTH_BYTES))
                    return []
            return msgspec.msgpack.decode(zlib.decompress(content), type=_Commands)
        except (OSError, ValueError, zlib.error) as error:
            log.warning("cannot use %s: %s", self._path, error)
            return []

    def _store(self, content: bytes) -> bool:
        """In place, with the length last, so that a cut write leaves nothing."""
        try:
            with self._path.open("r+b") as file:
                for offset, part in (
                    (_LENGTH_BYTES, content),
                    (0, len(content).to_bytes(_LENGTH_BYTES, "big")),
                ):
                    file.seek(offset)
                    file.write(part)
                    file.flush()
        except OSError as error:
            log.error("cannot write %s: %s", self._path, error.strerror)
            return False
        return True


def _commands_of(transaction: Pipeline) -> _Commands:
    return [tuple(arguments) for arguments, _ in transaction.command_stack]
