"""This module holds the Redis connection, the names of the keys, and the signal channel."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
import redis
from redis.asyncio import Redis
from redis.asyncio.client import Pipeline
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from workergate.bus.owner import Ownership
from workergate.bus.signals import Signal
from workergate.errors import SetupError
from workergate.runtime.logs import LogLimiter
from workergate.settings import Settings

log = logging.getLogger(__name__)

FORMAT_VERSION = 1

REDIS_ERRORS = (RedisError, OSError, asyncio.TimeoutError)
RETRY_S = 0.1
_TIMEOUT_S = 3
_MAX_DEAD_LETTERS = 1000
# To tell Redis its version, a newer redis-py searches the installed packages for each connection.
_UNNAMED_CLIENT: dict[str, Any] = {"driver_info": None} if hasattr(redis, "DriverInfo") else {}

_decode_signal = msgspec.msgpack.Decoder(Signal).decode


class Keys:
    """These are one worker's key names. In a shared Redis, they include its `namespace`."""

    def __init__(self, namespace: str = "") -> None:
        self.prefix = prefix = f"workergate:v{FORMAT_VERSION}{namespace and ':'}{namespace}"
        self.signals = f"{prefix}:signals"
        self.owner = f"{prefix}:owner"
        self.events = f"{prefix}:events"
        self.sessions = f"{prefix}:sessions"
        self.used_tickets = f"{prefix}:used-tickets"
        self.response_owners = f"{prefix}:response-owners"
        self.not_empty = f"{prefix}:not-empty"
        self.ledger = f"{prefix}:ledger"
        self.deletions = f"{prefix}:deletions"
        self.backlog = f"{prefix}:backlog"
        self.dead_letters = f"{prefix}:set-aside"

    @property
    def stored(self) -> list[str]:
        others = self.prefix, self.signals, self.owner
        return [key for key in vars(self).values() if key not in others]


class RedisBus:
    def __init__(self, settings: Settings) -> None:
        self.redis = connect(settings.redis_url)
        self.keys = Keys(settings.redis_namespace)
        self._log_limiter = LogLimiter(log)
        self._is_shared = not settings.bundled_redis
        self._ownership = Ownership(self.redis, self.keys.owner, self.keys.signals, settings)

    async def claim(self) -> None:
        """Make sure that no other worker uses these keys. Call this before any write or signal."""
        if self._is_shared:
            await self._ownership.claim()

    async def migrate_keys(self) -> None:
        """Migrate the first release's keys, which had no namespace. Call this before any read."""
        await self.claim()
        old, redis = Keys(), self.redis
        if old.prefix == self.keys.prefix or not await redis.exists(*old.stored):
            return
        ((_, listeners),) = await redis.pubsub_numsub(old.signals)
        if not listeners and not await redis.exists(*self.keys.stored):
            move = redis.pipeline()
            for old_key, key in zip(old.stored, self.keys.stored, strict=True):
                move.renamenx(old_key, key)
            # Renaming a key that does not exist is an error, which is harmless here.
            await move.execute(raise_on_error=False)

    def add_dead_letter(self, write: Pipeline, what: str, content: bytes) -> None:
        """Keep an unusable item in a separate stream, where it blocks nothing but is counted."""
        write.xadd(self.keys.dead_letters, {what: content}, maxlen=_MAX_DEAD_LETTERS)

    async def publish(self, signal: Signal) -> bool:
        """Publish a signal, and return False if Redis is unreachable.

        A lost signal is not retried, because the next one replaces it.
        """
        try:
            await self.claim()
            await self.redis.publish(self.keys.signals, msgspec.msgpack.encode(signal))
        except REDIS_ERRORS:
            return False
        return True

    async def listen(
        self, on_signal: Callable[[Signal], None], subscribed: asyncio.Event | None = None
    ) -> NoReturn:
        """Call `on_signal` with every signal, and reconnect after any outage."""
        while True:
            try:
                async with self.redis.pubsub() as channel:
                    await channel.subscribe(self.keys.signals)
                    # Signals come each second, so a long silence may be a dead connection.
                    received_at = time.monotonic()
                    while time.monotonic() - received_at < _TIMEOUT_S:
                        message = await channel.get_message(timeout=1)
                        if message and subscribed:
                            subscribed.set()
                        if message and message["type"] == "message":
                            received_at = time.monotonic()
                            self._dispatch(message["data"], on_signal)
            except REDIS_ERRORS as error:
                log.debug("cannot listen to Redis: %s", error)
                await asyncio.sleep(RETRY_S)

    def _dispatch(self, encoded: bytes, on_signal: Callable[[Signal], None]) -> None:
        try:
            signal = _decode_signal(encoded)
        except (ValueError, RecursionError) as error:
            self._log_limiter.warn("signal", f"ignoring a signal of an unknown kind: {error}")
        else:
            on_signal(signal)


def connect(url: str, timeout_s: float = _TIMEOUT_S) -> Redis:
    """Create a client that connects lazily and never retries.

    Only the caller knows whether a retry is safe.
    """
    try:
        client: Redis = Redis.from_url(
            url,
            protocol=2,
            socket_timeout=timeout_s,
            socket_connect_timeout=timeout_s,
            retry=Retry(NoBackoff(), 0),
            **_UNNAMED_CLIENT,
        )
        pool = client.connection_pool
        # Creating a connection object checks the URL's options without connecting.
        pool.connection_class(**pool.connection_kwargs)
    except (ValueError, TypeError) as error:
        raise SetupError(f"REDIS_URL is not valid: {error}") from None
    return client


async def execute_once(transaction: Pipeline) -> list[Any]:
    """Run a transaction that may be a retry, ignoring stream entries that were already added."""
    replies = await transaction.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, RedisError) and "equal or smaller" not in str(reply):
            raise reply
    return replies
