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

from workergate.errors import SetupError
from workergate.settings import Settings
from workergate.signals import Signal

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PREFIX = f"workergate:v{FORMAT_VERSION}"
EVENTS = f"{PREFIX}:events"
BACKLOG = f"{PREFIX}:backlog"
SESSIONS = f"{PREFIX}:sessions"
SIGNALS = f"{PREFIX}:signals"

REDIS_ERRORS = (RedisError, OSError, asyncio.TimeoutError)
RETRY_S = 0.1
_TIMEOUT_S = 3

_decode_signal = msgspec.msgpack.Decoder(Signal).decode


def connect(settings: Settings) -> Redis:
    """A lazy connection that fails fast: only the caller knows whether a retry is safe."""
    try:
        client: Redis = Redis.from_url(
            settings.redis_url,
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


async def publish(redis: Redis, signal: Signal) -> bool:
    """False if Redis is away. Nothing is kept: the next signal replaces this one."""
    try:
        await redis.publish(SIGNALS, msgspec.msgpack.encode(signal))
    except REDIS_ERRORS:
        return False
    return True


async def listen(
    redis: Redis, hear: Callable[[Signal], None], subscribed: asyncio.Event | None = None
) -> NoReturn:
    """Call `hear` with every signal, through any outage."""
    while True:
        try:
            async with redis.pubsub() as channel:
                await channel.subscribe(SIGNALS)
                # Signals come each second, so a long silence may be a dead connection.
                heard_at = time.monotonic()
                while time.monotonic() - heard_at < _TIMEOUT_S:
                    message = await channel.get_message(timeout=1)
                    if message and subscribed:
                        subscribed.set()
                    if message and message["type"] == "message":
                        heard_at = time.monotonic()
                        hear(_decode_signal(message["data"]))
        except REDIS_ERRORS as error:
            log.debug("cannot listen to Redis: %s", error)
            await asyncio.sleep(RETRY_S)
