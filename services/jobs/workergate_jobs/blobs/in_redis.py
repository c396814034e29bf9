"""These blobs are lists of pieces in Redis, for routers that have no other storage in common."""

import asyncio
import itertools
import math
import re
from collections.abc import AsyncIterator
from typing import Any

from redis.asyncio import Redis

from workergate_jobs.blobs.interface import Content, Pieces, in_large_pieces

_CALLS_AT_ONCE = 16
_KEYS_AT_ONCE = 5000
_DRAFT_LASTS_S = 86_400


class RedisBlobs:
    is_remote = True

    def __init__(self, redis: Redis, prefix: str) -> None:
        self._redis: Any = redis
        self._prefix = prefix
        self._turn = asyncio.Semaphore(_CALLS_AT_ONCE)

    async def identify(self) -> str:
        return "redis"

    async def put(self, name: str, content: Content, *, durable: bool = True) -> None:
        key, draft = self._prefix + name, f"{self._prefix}{name}.draft"
        write, count = self._redis.pipeline().delete(draft), 0
        async for piece in in_large_pieces(content):
            if count:
                await self._execute(write, count)
            write.rpush(draft, piece).expire(draft, _DRAFT_LASTS_S)
            count += 1
        await self._execute(write.rename(draft, key).persist(key), count)

    async def read(self, name: str) -> Pieces:
        key = self._prefix + name
        for place in itertools.count():
            async with self._turn:
                piece, length = await self._redis.pipeline().lindex(key, place).llen(key).execute()
            if piece is None:
                raise FileNotFoundError(name)
            yield piece
            if place + 1 == length:
                return

    async def mark(self, name: str) -> bool:
        return True  # Redis would lose a mark together with the start that it stands for

    async def delete(self, *names: str) -> None:
        keys = (f"{self._prefix}{name}{end}" for name in names for end in ("", ".draft"))
        async with self._turn:
            await self._redis.unlink(*keys)

    async def delete_folder(self, folder: str) -> None:
        pattern = re.sub(r"\W", r"\\\g<0>", f"{self._prefix}{folder}/") + "*"
        async for key in self._redis.scan_iter(pattern, count=_KEYS_AT_ONCE):
            await self._redis.unlink(key)

    async def names(self, folder: str) -> AsyncIterator[list[str]]:
        yield []  # there is nothing to restore, because these blobs are lost with their jobs

    async def free_bytes(self) -> float:
        return math.inf

    async def _execute(self, write: Any, pieces: int) -> None:
        async with self._turn:
            replies = await write.execute()
        if next(reply for reply in reversed(replies) if type(reply) is int) != pieces:
            raise ConnectionError("Redis has lost a part of it")
