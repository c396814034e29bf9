"""Redis: the connection, the names of what is kept there, and the signal channel."""

import asyncio
import logging
import time
from collections.abc import Callable
from typing import Any, NoReturn

import msgspec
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
_MOST_DEAD_LETTERS = 1000

_decode_signal = msgspec.msgpack.Decoder(Signal).decode


class Keys:
    """One worker's names. In a Redis that others may share, they carry its `namespace`."""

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
        self.redis = _connect(settings.redis_url)
        self.keys = Keys(settings.redis_namespace)
        self._log_limiter = LogLimiter(log)
        self._is_shared = not settings.bundled_redis
        self._ownership = Ownership(self.redis, self.keys.owner, self.keys.signals, settings)

    async def claim(self) -> None:
        """Make sure that no other worker uses these keys. Every write and signal begins with it."""
        if self._is_shared:
            await self._ownership.claim()

    async def adopt_unnamed_keys(self) -> None:
        """The first release put no namespace in its keys. Call this before reading any."""
        await self.claim()
        old, redis = Keys(), self.redis
        if old.prefix == self.keys.prefix or not await redis.exists(*old.stored):
            return
        ((_, listeners),) = await redis.pubsub_numsub(old.signals)
        if not listeners and not await redis.exists(*self.keys.stored):
            move = redis.pipeline()
            for old_key, key in zip(old.stored, self.keys.stored, strict=True):
                move.renamenx(old_key, key)
            await move.execute(raise_on_error=False)  # a missing key is an error

    def add_dead_letter(self, write: Pipeline, what: str, content: bytes) -> None:
        """Keeps an item that cannot be used where it blocks nothing, and the status counts it."""
        write.xadd(self.keys.dead_letters, {what: content}, maxlen=_MOST_DEAD_LETTERS)

    async def publish(self, signal: Signal) -> bool:
        """False if Redis is away. Nothing is kept: the next signal replaces this one."""
        try:
            await self.claim()
            await self.redis.publish(self.keys.signals, msgspec.msgpack.encode(signal))
        except REDIS_ERRORS:
            return False
        return True

    async def listen(
        self, hear: Callable[[Signal], None], subscribed: asyncio.Event | None = None
    ) -> NoReturn:
        """Call `hear` with every signal, through any outage."""
        while True:
            try:
                async with self.redis.pubsub() as channel:
                    await channel.subscribe(self.keys.signals)
                    # Signals come each second, so a long silence may be a dead connection.
                    heard_at = time.monotonic()
                    while time.monotonic() - heard_at < _TIMEOUT_S:
                        message = await channel.get_message(timeout=1)
                        if message and subscribed:
                            subscribed.set()
                        if message and message["type"] == "message":
                            heard_at = time.monotonic()
                            self._pass_on(message["data"], hear)
            except REDIS_ERRORS as error:
                log.debug("cannot listen to Redis: %s", error)
                await asyncio.sleep(RETRY_S)

    def _pass_on(self, encoded: bytes, hear: Callable[[Signal], None]) -> None:
        try:
            signal = _decode_signal(encoded)
        except (ValueError, RecursionError) as error:
            self._log_limiter.warn("signal", f"ignoring a signal of an unknown kind: {error}")
        else:
            hear(signal)


def _connect(url: str) -> Redis:
    """A lazy connection that fails fast: only the caller knows whether a retry is safe."""
    try:
        client: Redis = Redis.from_url(
            url,
            protocol=2,
            socket_timeout=_TIMEOUT_S,
            socket_connect_timeout=_TIMEOUT_S,
            retry=Retry(NoBackoff(), 0),
        )
        pool = client.connection_pool
        pool.connection_class(**pool.connection_kwargs)  # does not connect, but checks the options
    except (ValueError, TypeError) as error:
        raise SetupError(f"REDIS_URL is not valid: {error}") from None
    return client


async def execute_once(transaction: Pipeline) -> list[Any]:
    """Run a transaction that may be a retry: an entry that a stream has had is no error."""
    replies = await transaction.execute(raise_on_error=False)
    for reply in replies:
        if isinstance(reply, RedisError) and "equal or smaller" not in str(reply):
            raise reply
    return replies
