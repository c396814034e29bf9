"""The outbox writes the proxy's events and state to Redis. No request ever waits for it.

A stream entry's id is `epoch-sequence`, so Redis itself refuses a batch that it already has. After
an outage the outbox sends all open entries again, because it cannot know what Redis has kept.
Batches that Redis does not take at once are also appended to a file, so that they survive a kill.
"""

import asyncio
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import msgspec
from redis.asyncio.client import Pipeline

from workergate.bus.events import Kind, decode_batch
from workergate.bus.redis_bus import REDIS_ERRORS, RETRY_S, RedisBus
from workergate.bus.writer import Commands, Writer, commands_of
from workergate.runtime.logs import LogLimiter
from workergate.runtime.service import run_until_first_ends, wait_for_event
from workergate.settings import MB, Settings
from workergate_proxy.accounting.journal import Journal

log = logging.getLogger(__name__)

_BATCH_S = 0.04
_BATCHES_PER_WRITE = 50
_LATE_S = 0.1  # a batch that has waited this long for Redis goes to the file too
_RESERVE_BYTES = 10 * MB  # this much disk space holds the default MAX_HELD_REQUESTS


class Persistent(Protocol):
    """This is state that survives a restart. It is written in one transaction with the events."""

    async def restore(self, bus: RedisBus) -> None: ...

    def save(self, bus: RedisBus, write: Pipeline, *, everything: bool) -> None:
        """Add the changes to `write`, or the whole state if Redis may have lost it."""


class _EncodedBatch(NamedTuple):
    """This is a batch of events that is ready to be written. An "end" is a closed entry."""

    sequence: int
    ends_before: int
    ends: int
    encoded: bytes
    # These commands add what the append-only stores gained since the last batch.
    additions: Commands


def _epoch_after(entry_id: bytes) -> int:
    """Return an epoch later than this entry's, even if the clock has been set back."""
    return max(time.time_ns() // 1_000_000, int(entry_id.split(b"-")[0]) + 1)


def _count_in(entry: Any, name: bytes) -> int | None:
    """Return a counter of a stream entry, or None for a foreign entry, which has none."""
    count = entry[1].get(name, b"") if entry else b""
    return int(count) if count.isdigit() else None


def _sessions_ended_in(records: list[Commands]) -> set[int]:
    commands = itertools.chain.from_iterable(records)
    encoded = (each[each.index("batch") + 1] for each in commands if "batch" in each)
    batches = filter(None, (decode_batch(each)[0] for each in encoded))
    return {end.id for batch in batches for end in batch.closed if end.kind is Kind.SESSION}


class Outbox:
    """The outbox queues the journal's batches, and retries each until Redis has it."""

    def __init__(
        self,
        bus: RedisBus,
        settings: Settings,
        journal: Journal,
        append_only_stores: Sequence[Persistent],
        sessions: Persistent,
        on_change: Callable[[], None],
    ) -> None:
        self.restored = False
        self.held_requests = 0  # ended, but not yet written to Redis
        self.backlog_requests = 0  # in Redis, but not yet reported to the control plane
        self._bus = bus
        self._writer = Writer(bus, settings.state_dir / "unwritten-proxy.v1", _RESERVE_BYTES)
        self._settings = settings
        self._journal = journal
        journal.on_first_event = self._enqueue_batch_soon
        journal.on_jobs_learned = lambda: self._enqueue_batch(complete=self.restored)
        # Additions to these stores travel with a batch. The sessions are always saved as a whole.
        self._append_only_stores = append_only_stores
        self._sessions = sessions
        self._on_change = on_change
        self._log_limiter = LogLimiter(log)
        self._wake = asyncio.Event()
        self._unwritten: deque[_EncodedBatch] = deque()
        self._sequence = itertools.count(1)
        self._epoch = 0
        self._last_sequence_sent = 0
        # Each stream entry stores a running count of ends, which shows how many the stream holds.
        self._ends_enqueued = 0
        self._ends_of_earlier_proxies = 0
        self._failing = False
        self._may_have_lost_data = False
        self._writes = 0
        self._batch_enqueued = asyncio.Event()
        self._file_lock = asyncio.Lock()
        # 0 means that the file is empty.
        self._last_sequence_in_file = 0

    @property
    def is_full(self) -> bool:
        return self.backlog_requests >= self._settings.max_backlog_requests or (
            self._failing and self.held_requests >= self._settings.max_held_requests
        )

    async def run(self) -> None:
        await run_until_first_ends(self._write_to_redis(), self._append_late_batches())

    async def _write_to_redis(self) -> NoReturn:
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
                    self._log_limiter.warn("redis", f"holding events until Redis is back: {error}")
                self._failing = True
                await asyncio.sleep(RETRY_S)
            self._on_change()
            if not self._unwritten and not self._failing:
                await wait_for_event(self._wake, 1)

    async def flush(self, seconds: float) -> None:
        """Write the last events at shutdown, and keep in the file what Redis does not take.

        `run` must still be running, because it does the writing.
        """
        self._enqueue_batch()
        deadline, enough_writes = time.monotonic() + seconds, self._writes + 1
        is_written = False
        while time.monotonic() < deadline and not self._writer.refused:
            if self._unwritten:  # only a further write shows that the last one reached the disk
                enough_writes = self._writes + 2
            elif is_written := self._writes >= enough_writes:
                break
            self._wake.set()
            await asyncio.sleep(0.01)
        # This lock is never released, so that nothing overwrites the file afterwards.
        await self._file_lock.acquire()
        if is_written:
            self._writer.forget()
        elif self.restored and self._writer.keep(
            self._transaction(self._unwritten, everything=True)
        ):
            log.warning("Redis takes no writes: %d requests wait on disk", self.held_requests)
        elif self.held_requests:
            log.error("Redis is away: %d requests go unreported", self.held_requests)

    async def _append_late_batches(self) -> NoReturn:
        writes = 0
        while True:
            if not (self._unwritten or self._last_sequence_in_file):
                self._batch_enqueued.clear()
                await self._batch_enqueued.wait()
            newest = self._unwritten[-1].sequence if self._unwritten else 0
            await asyncio.sleep(_LATE_S)
            async with self._file_lock:
                has_caught_up = self._writes > writes and len(self._unwritten) < _BATCHES_PER_WRITE
                if self._last_sequence_in_file and has_caught_up:
                    self._last_sequence_in_file = 0
                    await asyncio.to_thread(self._writer.forget)
                writes = self._writes
                if self.restored and self._unwritten and self._unwritten[0].sequence <= newest:
                    await self._append_new_batches()

    async def _append_new_batches(self) -> None:
        last = self._last_sequence_in_file
        new = [*itertools.takewhile(lambda each: each.sequence > last, reversed(self._unwritten))]
        if new:
            self._last_sequence_in_file = new[0].sequence
            write = self._bus.redis.pipeline()
            self._add_batches(write, new[::-1])
            await asyncio.to_thread(self._writer.append, write)

    def _enqueue_batch_soon(self) -> None:
        asyncio.get_running_loop().call_later(_BATCH_S, self._enqueue_batch)

    def _enqueue_batch(self, *, complete: bool = False) -> None:
        """Take the journal's current batch, encode it and queue it for writing."""
        batch = self._journal.take_batch(complete=complete)
        if batch.opened or batch.closed or complete:
            ends = len(batch.closed)
            encoded = msgspec.msgpack.encode(batch)
            added = self._bus.redis.pipeline()
            for each in self._append_only_stores:
                each.save(self._bus, added, everything=False)
            self._unwritten.append(
                _EncodedBatch(
                    next(self._sequence), self._ends_enqueued, ends, encoded, commands_of(added)
                )
            )
            self._ends_enqueued += ends
            self.held_requests += ends
            self._batch_enqueued.set()
            self._wake.set()

    async def _restore(self) -> None:
        """Write what an earlier proxy left in the file, and then load the state from Redis."""
        await self._bus.migrate_keys()
        self._journal.sessions_ended_earlier |= _sessions_ended_in(self._writer.left_over)
        await self._writer.replay_unwritten()
        read = self._bus.redis.pipeline()
        read.xinfo_stream(self._bus.keys.events)  # this fails if there is no stream yet
        (stream,) = await read.execute(raise_on_error=False)
        has_stream = isinstance(stream, dict)
        self._epoch = _epoch_after(stream["last-generated-id"] if has_stream else b"0-0")
        if has_stream and stream["length"]:
            self._ends_of_earlier_proxies = _count_in(stream["last-entry"], b"ends_after") or 0
        for each in (*self._append_only_stores, self._sessions):
            await each.restore(self._bus)
        self.restored = True
        self._enqueue_batch(complete=True)

    def _transaction(self, batches: Collection[_EncodedBatch], *, everything: bool) -> Pipeline:
        write = self._bus.redis.pipeline()
        write.setnx(self._bus.keys.not_empty, 1)
        self._add_batches(write, batches)
        # While batches are waiting, newly used tickets and response owners are not saved here.
        # They go with the next batch instead, so that they also reach the file on disk.
        for each in self._append_only_stores if everything or not batches else ():
            each.save(self._bus, write, everything=everything)
        self._sessions.save(self._bus, write, everything=everything)
        return write

    def _add_batches(self, write: Pipeline, batches: Collection[_EncodedBatch]) -> None:
        for batch in batches:
            before = self._ends_of_earlier_proxies + batch.ends_before
            fields: dict[Any, Any] = {
                "batch": batch.encoded,
                "ends_before": before,
                "ends_after": before + batch.ends,
            }
            write.xadd(self._bus.keys.events, fields, id=f"{self._epoch}-{batch.sequence}")
        for batch in batches:
            for command in batch.additions:
                write.execute_command(*command)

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
                await self._overtake_newer_epoch(sent_before)
                return
            self._unwritten.popleft()
            self.held_requests -= batch.ends
        if was_empty or self._failing:
            self._failing, self._may_have_lost_data = False, True
            self._enqueue_batch(complete=True)

    async def _overtake_newer_epoch(self, last_sequence_stored: int) -> None:
        """Move to a later epoch, after Redis has refused a batch that it cannot have had before.

        Such a refusal means that the stream holds an entry from a newer epoch than ours.
        """
        self._log_limiter.warn(
            "epoch", "the stream of events has a newer entry; continuing after it"
        )
        self._last_sequence_sent, self._failing = last_sequence_stored, True
        stream = await self._bus.redis.xinfo_stream(self._bus.keys.events)
        self._epoch = _epoch_after(stream["last-generated-id"])

    async def _count_backlog(self) -> None:
        """Add the backlog that the reporter has counted to the ends that it has not read yet."""
        read = self._bus.redis.pipeline()
        read.get(self._bus.keys.backlog)
        read.xrange(self._bus.keys.events, count=1)
        written = self._ends_of_earlier_proxies + self._ends_enqueued - self.held_requests
        counted, oldest = await read.execute()
        read_up_to = _count_in(oldest and oldest[0], b"ends_before")
        unread = 0 if read_up_to is None else written - read_up_to
        self.backlog_requests = int(counted or 0) + max(unread, 0)
