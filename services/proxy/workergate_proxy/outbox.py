"""The proxy's only writer to Redis. It runs beside the requests, and none of them waits for it.

An entry's id is `epoch-sequence`, so Redis itself refuses a batch that it already has. After any
outage the outbox announces all that is open, because it cannot know what Redis has kept.
"""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import msgspec
from redis.asyncio import Redis
from redis.asyncio.client import Pipeline

from workergate import store
from workergate.logs import Throttle
from workergate.service import wait_for_event
from workergate.settings import Settings
from workergate_proxy.journal import Journal
from workergate_proxy.replay import MARK_BYTES, UsedTickets
from workergate_proxy.sessions import Session, Sessions

log = logging.getLogger(__name__)

_BATCH_S = 0.04
_BATCHES_PER_WRITE = 50
_USED_TICKETS = f"{store.PREFIX}:used-tickets"
_NOT_EMPTY = f"{store.PREFIX}:not-empty"


class _Sealed(NamedTuple):
    sequence: int
    ends_before: int
    ends: int
    encoded: bytes


def _epoch_after(entry_id: bytes) -> int:
    """It grows even if the clock has been set back."""
    return max(time.time_ns() // 1_000_000, int(entry_id.split(b"-")[0]) + 1)


class Outbox:
    def __init__(self, redis: Redis, settings: Settings, on_change: Callable[[], None]) -> None:
        self.journal = Journal(time.time_ns(), self._seal_soon)
        self.sessions = Sessions(self.journal)
        self.used_tickets = UsedTickets()
        self.restored = False
        self.held_requests = 0
        self.backlog_requests = 0
        self._redis = redis
        self._settings = settings
        self._on_change = on_change
        self._throttle = Throttle(log)
        self._wake = asyncio.Event()
        self._unwritten: deque[_Sealed] = deque()
        self._sequence = itertools.count(1)
        self._epoch = 0
        self._last_sequence_sent = 0
        # A running count of ends, stored with each entry, tells how many the stream holds.
        self._ends_sealed = 0
        self._ends_of_earlier_proxies = 0
        self._failing = False

    @property
    def is_full(self) -> bool:
        return self.backlog_requests >= self._settings.max_backlog_requests or (
            self._failing and self.held_requests >= self._settings.max_held_requests
        )

    async def run(self) -> NoReturn:
        counted_at = 0.0
        while True:
            try:
                if not self.restored:
                    await self._restore()
                await self._write()
                if time.monotonic() - counted_at >= 1:
                    counted_at = time.monotonic()
                    await self._count_backlog()
            except store.REDIS_ERRORS as error:
                if self.restored:
                    self._throttle.warn("redis", f"holding events until Redis is back: {error}")
                self._failing = True
                await asyncio.sleep(store.RETRY_S)
            self._on_change()
            if not self._unwritten and not self._failing:
                await wait_for_event(self._wake, 1)

    async def flush(self) -> None:
        """Returns once Redis has every event. Needs `run` to be running."""
        self._seal()
        while self._unwritten:  # noqa: ASYNC110 - once, at the very end
            await asyncio.sleep(0.01)

    def _seal_soon(self) -> None:
        asyncio.get_running_loop().call_later(_BATCH_S, self._seal)

    def _seal(self, *, complete: bool = False) -> None:
        batch = self.journal.take_batch(complete=complete)
        if batch.opened or batch.closed or complete:
            ends = len(batch.closed)
            encoded = msgspec.msgpack.encode(batch)
            self._unwritten.append(_Sealed(next(self._sequence), self._ends_sealed, ends, encoded))
            self._ends_sealed += ends
            self.held_requests += ends
            self._wake.set()

    async def _restore(self) -> None:
        read = self._redis.pipeline()
        read.get(store.SESSIONS)
        read.zrange(_USED_TICKETS, 0, -1)
        read.xinfo_stream(store.EVENTS)  # an error if there is no stream yet
        sessions, marks, stream = await read.execute(raise_on_error=False)
        has_stream = isinstance(stream, dict)
        self._epoch = _epoch_after(stream["last-generated-id"] if has_stream else b"0-0")
        if has_stream and stream["length"]:
            self._ends_of_earlier_proxies = int(stream["last-entry"][1][b"ends_after"])
        self.used_tickets.restore(int.from_bytes(mark, "big") for mark in marks)
        if sessions:
            self.sessions.restore(msgspec.json.decode(sessions, type=list[Session]))
        self.restored = True
        self._seal(complete=True)

    async def _write(self) -> None:
        batches = list(itertools.islice(self._unwritten, _BATCHES_PER_WRITE))
        write = self._redis.pipeline()
        write.setnx(_NOT_EMPTY, 1)
        for batch in batches:
            before = self._ends_of_earlier_proxies + batch.ends_before
            fields: dict[Any, Any] = {
                "batch": batch.encoded,
                "ends_before": before,
                "ends_after": before + batch.ends,
            }
            write.xadd(store.EVENTS, fields, id=f"{self._epoch}-{batch.sequence}")
        self._save_sessions_and_tickets(write)
        sent_before = self._last_sequence_sent
        self._last_sequence_sent = batches[-1].sequence if batches else sent_before
        was_empty, *replies = await store.execute_once(write)
        for batch, reply in zip(batches, replies, strict=False):
            if isinstance(reply, Exception) and batch.sequence > sent_before:
                await self._overtake_other_proxy(sent_before)
                return
            self._unwritten.popleft()
            self.held_requests -= batch.ends
        if was_empty or self._failing:
            self._failing = False
            self.sessions.unsaved = True
            self.used_tickets.unsaved = list(self.used_tickets.marks)
            self._seal(complete=True)

    async def _overtake_other_proxy(self, last_sequence_stored: int) -> None:
        """A batch was refused at its first try, so it is no repeat: a newer epoch is in the way."""
        self._throttle.warn(
            "shared", "another proxy writes to this Redis; give each worker its own"
        )
        self._last_sequence_sent, self._failing = last_sequence_stored, True
        stream = await self._redis.xinfo_stream(store.EVENTS)
        self._epoch = _epoch_after(stream["last-generated-id"])

    def _save_sessions_and_tickets(self, write: Pipeline) -> None:
        if self.sessions.unsaved or self._failing:
            self.sessions.unsaved = False
            write.set(store.SESSIONS, msgspec.json.encode(self.sessions.all()))
        marks, self.used_tickets.unsaved = self.used_tickets.unsaved, []
        if marks:
            # Equal scores sort by their bytes, which is by `reqnum`.
            write.zadd(_USED_TICKETS, {mark.to_bytes(MARK_BYTES, "big"): 0 for mark in marks})
            write.zremrangebyrank(_USED_TICKETS, 0, -self.used_tickets.window - 1)

    async def _count_backlog(self) -> None:
        read = self._redis.pipeline()
        read.get(store.BACKLOG)
        read.xrange(store.EVENTS, count=1)
        written = self._ends_of_earlier_proxies + self._ends_sealed - self.held_requests
        folded, oldest = await read.execute()
        unread = written - int(oldest[0][1][b"ends_before"]) if oldest else 0
        self.backlog_requests = int(folded or 0) + max(unread, 0)
