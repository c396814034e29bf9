"""This module calls the functions of `store.lua`. Calls that coincide share one round trip."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from importlib.resources import files
from typing import Any, NoReturn, TypeVar

from redis.asyncio import Redis
from redis.exceptions import NoScriptError

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.runtime.logs import LogLimiter

T = TypeVar("T")

_log_limiter = LogLimiter(logging.getLogger(__name__))

_SOURCE = (files(__package__) / "store.lua").read_text()
_MOST_AT_ONCE = 500
_RETRY_S = 0.25


class Script:
    def __init__(self, redis: Redis, prefix: str, in_use_key: str, storage_id: str) -> None:
        self.failed_at = time.monotonic()  # the last time at which Redis may have been away
        self._redis: Any = redis
        self._place = prefix, in_use_key, storage_id
        self._digest = ""
        self._calls: asyncio.Queue[tuple[tuple[object, ...], asyncio.Future[Any]]] = asyncio.Queue()

    def call(self, function: str, *arguments: object) -> "asyncio.Future[Any]":
        """Return the function's result. After one of REDIS_ERRORS, it may still have run."""
        answered = asyncio.get_running_loop().create_future()
        self._calls.put_nowait(((*self._place, time.time(), function, *arguments), answered))
        return answered

    async def run(self) -> NoReturn:
        while True:
            batch = [await self._calls.get()]
            batch += self._take(_MOST_AT_ONCE)
            try:
                replies = await self._send([arguments for arguments, _ in batch])
            except REDIS_ERRORS as error:
                batch += self._take(self._calls.qsize())  # each would wait for its own timeout
                replies = [error] * len(batch)
            for (_, answered), reply in zip(batch, replies, strict=True):
                if isinstance(reply, Exception):
                    self.failed_at, self._digest = time.monotonic(), ""
                if answered.cancelled():
                    continue
                if isinstance(reply, Exception):
                    answered.set_exception(reply)
                else:
                    answered.set_result(reply)

    def _take(self, most: int) -> list[tuple[tuple[object, ...], "asyncio.Future[Any]"]]:
        return [self._calls.get_nowait() for _ in range(min(self._calls.qsize(), most))]

    async def _send(self, calls: list[tuple[object, ...]]) -> list[Any]:
        self._digest = self._digest or await self._redis.script_load(_SOURCE)
        pipeline = self._redis.pipeline(transaction=False)
        for arguments in calls:
            pipeline.evalsha(self._digest, 0, *arguments)
        replies: list[Any] = await pipeline.execute(raise_on_error=False)
        if all(isinstance(reply, NoScriptError) for reply in replies):  # Redis has restarted
            self.failed_at, self._digest = time.monotonic(), ""
            return await self._send(calls)
        return replies


async def persistently(step: Callable[[], Awaitable[T]]) -> T:
    """Repeat a step until Redis and the storage have taken it."""
    began = time.monotonic()
    while True:
        try:
            return await step()
        except REDIS_ERRORS as error:
            if time.monotonic() - began > 1:  # Redis may be starting too
                _log_limiter.warn("away", f"jobs wait for Redis or their storage: {error!s:.300}")
            await asyncio.sleep(_RETRY_S)
