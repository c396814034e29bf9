"""The router exchanges all its shared state with Redis in rounds, one transaction at a time.

Whatever a round writes is safe to write twice, so a failed round is simply repeated.
"""

import asyncio
import contextlib
import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Protocol

from redis.asyncio.client import Pipeline

from workergate.bus.redis_bus import FORMAT_VERSION, REDIS_ERRORS, connect
from workergate.runtime.service import run_until_first_ends, wait_for_event
from workergate.settings import RouterSettings
from workergate.settings.keys import fleet_name
from workergate_router.state.own_redis import OwnRedis

log = logging.getLogger(__name__)

_INTERVAL_S = 0.25
_IDLE_PING_S = 5
_TIMEOUT_S = 1  # a limited team's request waits this long, at most, for a Redis that has frozen
# A new router knows nothing of what has been spent, so it gives Redis this long to start.
_START_S = 5
_START_RETRY_S = 0.02
_READS_AT_ONCE = 8

OnReplies = Callable[[Sequence[Any]], None]


class Participant(Protocol):
    def add_to_round(self, transaction: Pipeline) -> OnReplies | None:
        """Add commands. Return the function that gets their replies if the round succeeds."""


class SharedState:
    def __init__(self, settings: RouterSettings) -> None:
        self._own_redis = None if settings.redis_url else OwnRedis(settings.state_dir)
        self.url = self._own_redis.url if self._own_redis else settings.redis_url
        self.redis = connect(self.url, _TIMEOUT_S)
        self.fleet_name = fleet_name(settings)
        self.prefix = f"workergate:v{FORMAT_VERSION}:router:{self.fleet_name}:"  # of every key
        # Reads for clients take turns, so that they never use up the rounds' connection too.
        self.reading = asyncio.Semaphore(_READS_AT_ONCE)
        self.router_id = secrets.token_hex(8)  # new at each start
        self.problem = ""  # why Redis is away, if it is
        self.participants: list[Participant] = []
        self._answered_at = -math.inf
        self._is_due = asyncio.Event()
        self._next_round_ended = asyncio.Event()
        self._starts_until = time.monotonic() + _START_S

    def sync_soon(self) -> None:
        self._is_due.set()

    async def sync(self) -> None:
        """Wait for a round that begins after this call. Return at once while Redis is away."""
        if not self.problem:
            self._is_due.set()
            await self._next_round_ended.wait()

    async def run(self) -> None:
        own_redis = [self._own_redis.keep_running()] if self._own_redis else []
        await run_until_first_ends(*own_redis, self._repeat_rounds())

    async def close(self) -> None:
        """Write what is left, and stop the router's own Redis."""
        with contextlib.suppress(*REDIS_ERRORS):
            await self._round()
        await self.redis.aclose()
        if self._own_redis:
            await self._own_redis.stop()

    async def _repeat_rounds(self) -> NoReturn:
        while True:
            ended, self._next_round_ended = self._next_round_ended, asyncio.Event()
            self._record_problem(await self._try_round())
            ended.set()
            if self.problem:
                self._next_round_ended.set()
                await asyncio.sleep(_INTERVAL_S)
            else:
                await wait_for_event(self._is_due, _INTERVAL_S)

    async def _try_round(self) -> str:
        """Run a round, and return why it failed or ""."""
        while True:
            try:
                await self._round()
            except REDIS_ERRORS as error:
                if time.monotonic() >= self._starts_until:
                    # A failed command's error begins by quoting it, which may be a whole script.
                    return f"Redis is away: {str(error).rpartition('caused error: ')[2]:.200}"
                await asyncio.sleep(_START_RETRY_S)
            else:
                self._starts_until = 0
                return ""

    async def _round(self) -> None:
        transaction, parts = self.redis.pipeline(), []
        for participant in self.participants:
            start = len(transaction)
            if on_replies := participant.add_to_round(transaction):
                parts.append((on_replies, slice(start, len(transaction))))
        if not parts:
            if not self.problem and time.monotonic() < self._answered_at + _IDLE_PING_S:
                return
            transaction.ping()  # so that `problem` stays true
        replies = await transaction.execute()
        self._answered_at = time.monotonic()
        for on_replies, own in parts:
            on_replies(replies[own])

    def _record_problem(self, problem: str) -> None:
        if problem and not self.problem:
            log.warning("%s; until it is back, limits count only what this router knows", problem)
        elif self.problem and not problem:
            log.info("Redis is back")
        self.problem = problem
