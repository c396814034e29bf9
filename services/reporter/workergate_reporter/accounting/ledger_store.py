"""This module keeps the ledger in Redis.

One transaction stores the ledger, queues the deletions that the newest events produced, and removes
those events from the stream. The transaction is safe to repeat, so a crash neither loses nor
doubles anything. It also moves stored items that cannot be read to the dead letters.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from typing import Any

import msgspec
from redis.asyncio.client import Pipeline

from workergate.bus.events import Closed, Outcome, decode_batch
from workergate.bus.redis_bus import RedisBus
from workergate.bus.writer import Writer
from workergate.settings import MB, Settings
from workergate_reporter.accounting.deletions import Chunk, split_into_chunks
from workergate_reporter.accounting.ledger import Boot, Ledger

log = logging.getLogger(__name__)

ENTRIES_PER_READ = 32

_decode_events = msgspec.msgpack.Decoder(list[Closed]).decode


class _Stored(msgspec.Struct):
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    saved_at: float = 0.0
    chunks_made: int = 0  # the id of the last chunk that was queued
    undeleted: int = 0  # the number of requests whose deletion is not acknowledged yet


@dataclass
class _Changes:
    """These are the writes that the next transaction makes besides storing the ledger."""

    applied_entries: list[bytes] = field(default_factory=list)
    new_chunks: list[tuple[int, dict[Any, Any]]] = field(default_factory=list)
    finished_chunks: list[bytes] = field(default_factory=list)
    dead_letters: list[tuple[str, bytes]] = field(default_factory=list)
    deleted_keys: list[str] = field(default_factory=list)

    def lists(self) -> list[list[Any]]:
        return [getattr(self, each.name) for each in fields(self)]


class LedgerStore:
    def __init__(
        self, bus: RedisBus, settings: Settings, on_change: Callable[[list[Closed]], None]
    ) -> None:
        self.loaded = False
        self.dead_letter_count = 0
        self._bus = bus
        self._redis, self._keys = bus.redis, bus.keys
        self._writer = Writer(bus, settings.state_dir / "unwritten-reporter.v1", MB)
        self._on_change = on_change
        self._stored = _Stored()
        self._saving = asyncio.Lock()
        self._unsaved = False
        self._changes = _Changes()
        self._booted_at = 0.0  # monotonic

    @property
    def ledger(self) -> Ledger:
        return self._stored.ledger

    @property
    def undeleted(self) -> int:
        return self._stored.undeleted

    @property
    def boot_age_s(self) -> float:
        return time.monotonic() - self._booted_at

    @property
    def redis_refuses_writes(self) -> bool:
        return self._writer.refused

    async def load(self, start_times: list[float]) -> None:
        """Load the ledger from Redis.

        `start_times` says when each running service started. If they all started after the ledger
        was last saved, the worker has booted anew.
        """
        await self._bus.migrate_keys()
        await self._writer.replay_unwritten()
        if stored := await self._redis.get(self._keys.ledger):
            await self._restore_ledger(stored)
        if min(start_times) > self._stored.saved_at:
            self.ledger.boot = Boot(began_at=min(start_times))
        self._booted_at = time.monotonic() - max(time.time() - self.ledger.boot.began_at, 0)
        self.loaded = True
        self._on_change([])

    async def consume_events(self, wait_s: float) -> bool:
        """Apply the oldest events and save the ledger. Return True if no more were waiting."""
        await self.save()  # After this, the stream holds only events that are not applied yet.
        streams: Any = await self._redis.xread(
            {self._keys.events: "0-0"}, count=ENTRIES_PER_READ, block=int(wait_s * 1000)
        )
        entries = streams[0][1] if streams else []
        settled = []
        for entry_id, entry in entries:
            batch, is_whole = decode_batch(entry.get(b"batch", b""))
            if not is_whole:
                self._add_dead_letter("events", entry)
            if batch:
                epoch, sequence = map(int, entry_id.split(b"-"))
                settled += self.ledger.apply((epoch, sequence), batch, time.time())
            self._changes.applied_entries.append(entry_id)
        if entries:
            self._queue(settled)
            await self.save()
        self.dead_letter_count = await self._redis.xlen(self._keys.dead_letters)
        return len(entries) < ENTRIES_PER_READ

    async def has_unread_events(self) -> bool:
        return bool(await self._redis.xlen(self._keys.events))

    def close_abandoned(self, outcome: Outcome) -> int:
        """Settle everything but jobs, and delete the sessions so no later proxy restores them."""
        if settled := self.ledger.close_abandoned(outcome, time.time()):
            self._changes.deleted_keys.append(self._keys.sessions)
            self._queue(settled)
        return len(settled)

    async def oldest_deletions(self) -> list[Chunk]:
        await self.save()
        async with self._saving:
            entries: Any = await self._redis.xrange(self._keys.deletions, count=ENTRIES_PER_READ)
            if not entries and not self._changes.new_chunks and self.undeleted:
                # Redis has lost its data, so there is nothing left to deliver.
                self._stored.undeleted, self._unsaved = 0, True
        chunks = []
        for chunk_id, entry in entries:
            if chunk := _as_chunk(chunk_id, entry):
                chunks.append(chunk)
            else:
                self._add_dead_letter("deletions", entry)
                self._changes.finished_chunks.append(chunk_id)
        return chunks

    def record_delivered(self, post: list[Chunk]) -> None:
        self._changes.finished_chunks += [chunk.id for chunk in post]
        self._stored.undeleted -= sum(len(chunk.events) for chunk in post)
        self._unsaved = True

    def record_refused(self, post: list[Chunk], retries: list[Chunk]) -> None:
        """Remove a refused post, and put `retries` at the end of the queue in its place.

        If there are no retries, the post's requests go to the dead letters.
        """
        self.record_delivered(post)
        for chunk in retries:
            self._add_chunk(chunk.events, chunk.refusals)
        if not retries:
            self._add_dead_letter("deletions", [event for chunk in post for event in chunk.events])

    def mark_unsaved(self) -> None:
        self._unsaved = True

    async def save(self) -> None:
        async with self._saving:
            if not (self._unsaved and self.loaded):
                return
            sizes = [len(each) for each in self._changes.lists()]
            self._unsaved = False
            try:
                await self._writer.run(self._transaction())
            except BaseException:
                self._unsaved = True
                raise
            for each, size in zip(self._changes.lists(), sizes, strict=True):
                del each[:size]  # More changes may have been added during the write.

    async def close(self) -> None:
        """Save the ledger. If this raises one of REDIS_ERRORS, call `keep_unsaved`."""
        await self.save()
        # Redis acknowledges the write that fills the disk and then loses it. Only a second write
        # shows that the first one was kept.
        self._unsaved = True
        await self.save()

    def keep_unsaved(self) -> None:
        """Write the unsaved changes to a file, from which the next start gives them to Redis."""
        if self.loaded:
            self._writer.keep(self._transaction())

    def _transaction(self) -> Pipeline:
        write, keys, changes = self._redis.pipeline(), self._keys, self._changes
        self._stored.saved_at = time.time()
        write.set(keys.ledger, msgspec.msgpack.encode(self._stored))
        write.set(keys.backlog, self.undeleted)
        for number, entry in changes.new_chunks:
            write.xadd(keys.deletions, entry, id=f"{number}-0")
        if changes.applied_entries:
            write.xdel(keys.events, *changes.applied_entries)
        if changes.finished_chunks:
            write.xdel(keys.deletions, *changes.finished_chunks)
        for what, content in changes.dead_letters:
            self._bus.add_dead_letter(write, what, content)
        if changes.deleted_keys:
            write.delete(*changes.deleted_keys)
        return write

    async def _restore_ledger(self, stored: Any) -> None:
        """Decode the stored ledger. If it is damaged, start anew but keep the queued deletions."""
        try:
            self._stored = msgspec.msgpack.decode(stored, type=_Stored)
        except ValueError:
            entries: Any = await self._redis.xrange(self._keys.deletions)
            chunks = filter(None, (_as_chunk(*entry) for entry in entries))
            # New chunk ids must be above all earlier ones, or Redis would drop them as repeats.
            self._stored.chunks_made = time.time_ns() // 1000
            self._stored.undeleted = sum(len(chunk.events) for chunk in chunks)
            self._add_dead_letter("ledger", stored)

    def _add_dead_letter(self, what: str, item: Any) -> None:
        log.warning("setting aside %s that cannot be used, in %s", what, self._keys.dead_letters)
        self._changes.dead_letters.append((what, msgspec.msgpack.encode(item)))
        self._unsaved = True

    def _add_chunk(self, events: list[Closed], refusals: int | None = None) -> None:
        self._stored.chunks_made += 1
        self._stored.undeleted += len(events)
        entry = {"ends": msgspec.msgpack.encode(events)}
        refusal_field = {} if refusals is None else {"refusals": refusals}
        self._changes.new_chunks.append((self._stored.chunks_made, {**entry, **refusal_field}))

    def _queue(self, settled: list[Closed]) -> None:
        for events in split_into_chunks(settled):
            self._add_chunk(events)
        self._unsaved = True
        self._on_change(settled)


def _as_chunk(chunk_id: bytes, entry: dict[bytes, bytes]) -> Chunk | None:
    try:
        refusals = int(entry[b"refusals"]) if b"refusals" in entry else None
        events = _decode_events(entry[b"ends"])
    except (KeyError, ValueError):
        return None
    return Chunk(chunk_id, events, refusals) if events else None
