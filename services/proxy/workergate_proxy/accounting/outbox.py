"""The proxy's only writer to Redis. It runs beside the requests, and none of them waits for it.

An entry's id is `epoch-sequence`, so Redis itself refuses a batch that it already has. After any
outage the outbox announces all that is open, because it cannot know what Redis has kept.
"""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import msgspec
from redis.asyncio.client import Pipeline

from workergate.bus.store import REDIS_ERRORS, RETRY_S, Store
from workergate.bus.writer import Writer
from workergate.runtime.logs import Throttle
from workergate.runtime.service import wait_for_event
from workergate.settings import MB, Settings
from workergate_proxy.accounting.journal import Journal

log = logging.getLogger(__name__)

_BATCH_S = 0.04
_BATCHES_PER_WRITE = 50
_RESERVE_BYTES = 10 * MB  # for the default MAX_HELD_REQUESTS


class Remembered(Protocol):
    """What must survive the proxy's restart. It is written in one transaction with the events."""

    async def restore(self, store: Store) -> None: ...

    def save(self, store: Store, write: Pipeline, *, everything: bool) -> None:
        """Adds what has changed or, when Redis may have lost it, everything."""


class _Sealed(NamedTuple):
    sequence: int
    ends_before: int
    ends: int
    encoded: bytes


def _epoch_after(entry_id: bytes) -> int:
    """It grows even if the clock has been set back."""
    return max(time.time_ns() // 1_000_000, int(entry_id.split(b"-")[0]) + 1)


def _count_in(entry: Any, name: bytes) -> int | None:
    """None for an entry that is not ours, which the reporter will set aside."""
    count = entry[1].get(name, b"") if entry else b""
    return int(count) if count.isdigit() else None


class Outbox:
    def __init__(
        self,
        store: Store,
        settings: Settings,
        journal: Journal,
        remembered: Sequence[Remembered],
        on_change: Callable[[], None],
    ) -> None:
        self.restored = False
        self.held_requests = 0
        self.backlog_requests = 0
        self._store = store
        self._writer = Writer(
            store.redis, settings.state_dir / "unwritten-proxy.v1", _RESERVE_BYTES
        )
        self._settings = settings
        self._journal = journal
        journal.on_first_event = self._seal_soon
        self._remembered = remembered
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
        self._may_have_lost_data = False
        self._writes = 0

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
            except REDIS_ERRORS as error:
                if self.restored:
                    self._throttle.warn("redis", f"holding events until Redis is back: {error}")
                self._failing = True
                await asyncio.sleep(RETRY_S)
            self._on_change()
            if not self._unwritten and not self._failing:
                await wait_for_event(self._wake, 1)

    async def flush(self, seconds: float) -> None:
        """At the very end, while `run` still runs. What Redis does not take is kept in a file."""
        self._seal()
        deadline, enough_writes = time.monotonic() + seconds, self._writes + 1
        while time.monotonic() < deadline and not self._writer.refused:
            if self._unwritten:  # only a further write shows that the last one reached the disk
                enough_writes = self._writes + 2
            elif self._writes >= enough_writes:
                return
            self._wake.set()
            await asyncio.sleep(0.01)
        if self.restored and self._writer.keep(self._transaction(self._unwritten, everything=True)):
            log.warning("Redis takes no writes: %d requests wait on disk", self.held_requests)
        elif self.held_requests:
            log.error("Redis is away: %d requests go unreported", self.held_requests)

    def _seal_soon(self) -> None:
        asyncio.get_running_loop().call_later(_BATCH_S, self._seal)

    def _seal(self, *, complete: bool = False) -> None:
        batch = self._journal.take_batch(complete=complete)
        if batch.opened or batch.closed or complete:
            ends = len(batch.closed)
            encoded = msgspec.msgpack.encode(batch)
            self._unwritten.append(_Sealed(next(self._sequence), self._ends_sealed, ends, encoded))
            self._ends_sealed += ends
            self.held_requests += ends
            self._wake.set()

    async def _restore(self) -> None:
        await self._store.adopt_unnamed_keys()
        await self._writer.write_left_overs()
        read = self._store.redis.pipeline()
        read.xinfo_stream(self._store.keys.events)  # an error if there is no stream yet
        (stream,) = await read.execute(raise_on_error=False)
        has_stream = isinstance(stream, dict)
        self._epoch = _epoch_after(stream["last-generated-id"] if has_stream else b"0-0")
        if has_stream and stream["length"]:
            self._ends_of_earlier_proxies = _count_in(stream["last-entry"], b"ends_after") or 0
        for each in self._remembered:
            await each.restore(self._store)
        self.restored = True
        self._seal(complete=True)

    def _transaction(self, batches: Iterable[_Sealed], *, everything: bool) -> Pipeline:
        write, keys = self._store.redis.pipeline(), self._store.keys
        write.setnx(keys.not_empty, 1)
        for batch in batches:
            before = self._ends_of_earlier_proxies + batch.ends_before
            fields: dict[Any, Any] = {
                "batch": batch.encoded,
                "ends_before": before,
                "ends_after": before + batch.ends,
            }
            write.xadd(keys.events, fields, id=f"{self._epoch}-{batch.sequence}")
        for each in self._remembered:
            each.save(self._store, write, everything=everything)
        return write

    async def _write(self) -> None:
        batches = list(itertools.islice(self._unwritten, _BATCHES_PER_WRITE))
        write = self._transaction(batches, everything=self._may_have_lost_data)
        self._may_have_lost_data = False
        sent_before = self._last_sequence_sent
        self._last_sequence_sent = batches[-1].sequence if batches else sent_before
        was_empty, *replies = await self._writer.run(write)
        self._writes += 1
        for batch, reply in zip(batches, replies, strict=False):
            if isinstance(reply, Exception) and batch.sequence > sent_before:
                await self._overtake_other_proxy(sent_before)
                return
            self._unwritten.popleft()
            self.held_requests -= batch.ends
        if was_empty or self._failing:
            self._failing, self._may_have_lost_data = False, True
            self._seal(complete=True)

    async def _overtake_other_proxy(self, last_sequence_stored: int) -> None:
        """A batch was refused at its first try, so it is no repeat: a newer epoch is in the way."""
        self._throttle.warn(
            "shared", "another proxy writes to these keys; give each worker its own CONTAINER_ID"
        )
        self._last_sequence_sent, self._failing = last_sequence_stored, True
        stream = await self._store.redis.xinfo_stream(self._store.keys.events)
        self._epoch = _epoch_after(stream["last-generated-id"])

    async def _count_backlog(self) -> None:
        read = self._store.redis.pipeline()
        read.get(self._store.keys.backlog)
        read.xrange(self._store.keys.events, count=1)
        written = self._ends_of_earlier_proxies + self._ends_sealed - self.held_requests
        folded, oldest = await read.execute()
        read_up_to = _count_in(oldest and oldest[0], b"ends_before")
        unread = 0 if read_up_to is None else written - read_up_to
        self.backlog_requests = int(folded or 0) + max(unread, 0)
