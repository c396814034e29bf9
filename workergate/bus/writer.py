"""This module writes to Redis, and keeps in a file the writes that Redis has not taken.

The file's space is reserved at the start, so it can be written on a full disk. That does not hold
on a copy-on-write file system such as Btrfs or ZFS. Redis acknowledges the write that finds the
disk full and then loses it, so the last acknowledged writes are kept too. Every transaction must
therefore be safe to repeat.

The file is a series of records, which ends at a length of zero. Each record is a length of 8 bytes,
and then Redis commands as zlib-compressed MessagePack.
"""

import logging
import os
import shutil
import zlib
from pathlib import Path
from typing import Any

import msgspec
from redis.asyncio.client import Pipeline
from redis.exceptions import ResponseError

from workergate.bus.redis_bus import REDIS_ERRORS, RedisBus, execute_once
from workergate.runtime.logs import LogLimiter

log = logging.getLogger(__name__)

_LENGTH_BYTES = 8
_END_MARKER = bytes(_LENGTH_BYTES)
Commands = list[tuple[Any, ...]]


class Writer:
    """A writer runs one service's transactions.

    The methods that write the file block, and must be called one at a time.
    """

    def __init__(self, bus: RedisBus, path: Path, reserve_bytes: int) -> None:
        self.refused = False  # Redis answers but refuses writes, so waiting will not help.
        self.left_over: list[Commands] = []  # the records that the file held at the start
        self._bus = bus
        self._path = path
        self._recent: tuple[Commands, Commands] = [], []
        self._end = 0  # the offset at which the file's last record ends
        self._log_limiter = LogLimiter(log)
        self._open(reserve_bytes)

    async def run(self, transaction: Pipeline) -> list[Any]:
        commands = commands_of(transaction)
        try:
            await self._bus.claim()
            replies = await execute_once(transaction)
        except REDIS_ERRORS as error:
            self.refused = isinstance(error, ResponseError)
            raise
        self.refused = False
        self._recent = self._recent[1], commands
        return replies

    async def replay_unwritten(self) -> None:
        """Replay the writes that the last process left in the file. Call this before any read."""
        for record in self.left_over:
            transaction = self._bus.redis.pipeline()
            for command in record:
                transaction.execute_command(*command)
            await self.run(transaction)
        if self.left_over:
            self.left_over = []
            self.forget()
            log.info("Redis now has what it could not take before this start")

    def append(self, unwritten: Pipeline) -> bool:
        """Add a transaction to the file, for the next start. Return False if that fails."""
        earlier, last = ([], []) if self._end else self._recent
        commands = earlier + last + commands_of(unwritten)
        content = zlib.compress(msgspec.msgpack.encode(commands), 1)
        if is_written := self._write_record(content):
            self._end += _LENGTH_BYTES + len(content)
        return is_written

    def keep(self, unwritten: Pipeline) -> bool:
        """Replace the file's records with one transaction, which takes less room than they did."""
        self.forget()
        return self.append(unwritten)

    def forget(self) -> None:
        if self._end:
            self._end = 0
            self._write_record(b"")

    def _open(self, reserve_bytes: int) -> None:
        try:
            self._path.touch(mode=0o600)
            with self._path.open("r+b") as file:
                size = os.fstat(file.fileno()).st_size
                while length := int.from_bytes(file.read(_LENGTH_BYTES), "big"):
                    content = zlib.decompress(file.read(min(length, size)))
                    self.left_over.append(msgspec.msgpack.decode(content, type=Commands))
                    self._end = file.tell()
                if not self.left_over:
                    size = min(reserve_bytes, shutil.disk_usage(self._path).free // 4)
                    os.posix_fallocate(file.fileno(), 0, max(size, _LENGTH_BYTES))
        except (OSError, ValueError, zlib.error) as error:
            log.warning("cannot use %s beyond byte %d: %s", self._path, self._end, error)

    def _write_record(self, content: bytes) -> bool:
        """Write a record in place. The length goes last, so an interrupted write adds nothing."""
        try:
            with self._path.open("r+b") as file:
                for offset, part in (
                    (self._end + _LENGTH_BYTES, content + _END_MARKER),
                    (self._end, len(content).to_bytes(_LENGTH_BYTES, "big")),
                ):
                    file.seek(offset)
                    file.write(part)
                    file.flush()
        except OSError as error:
            self._log_limiter.warn("write", f"cannot write {self._path}: {error.strerror}")
            return False
        return True


def commands_of(transaction: Pipeline) -> Commands:
    return [tuple(arguments) for arguments, _ in transaction.command_stack]
