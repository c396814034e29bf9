"""The ledger in Redis.

One transaction stores the ledger, queues the deletions that its newest events produced, and removes
those events from the stream. It is safe to repeat, so no crash loses or doubles anything. A stored
item that cannot be read is set aside in the same way.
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

_decode_ends = msgspec.msgpack.Decoder(list[Closed]).decode


class _Stored(msgspec.Struct):
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    saved_at: float = 0.0
    chunks_made: int = 0
    undeleted: int = 0


@dataclass
class _Changes:
    """What the next transaction does beside storing the ledger."""

    folded_entries: list[bytes] = field(default_factory=list)
    new_chunks: list[tuple[int, dict[Any, Any]]] = field(default_factory=list)
    finished_chunks: list[bytes] = field(default_factory=list)
    set_aside: list[tuple[str, bytes]] = field(default_factory=list)
    deleted_keys: list[str] = field(default_factory=list)

    def lists(self) -> list[list[Any]]:
        return [getattr(self, each.name) for each in fields(self)]


class LedgerStore:
    def __init__(
        self, bus: RedisBus, settings: Settings, on_change: Callable[[list[Closed]], None]
    ) -> None:
        self.loaded = False
        self.set_aside = 0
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

    async def load(self, starts: list[float]) -> None:
        """`starts` are when the running services began. It is a new boot if all are new."""
        await self._bus.adopt_unnamed_keys()
        await self._writer.write_left_overs()
        if stored := await self._redis.get(self._keys.ledger):
            await self._take_ledger(stored)
        if min(starts) > self._stored.saved_at:
            self.ledger.boot = Boot(began_at=min(starts))
        self._booted_at = time.monotonic() - max(time.time() - self.ledger.boot.began_at, 0)
        self.loaded = True
        self._on_change([])

    async def fold(self, wait_s: float) -> bool:
        """Fold and save the oldest events. True if that was all of them."""
        await self.save()  # so the stream holds only what is not folded yet
        streams: Any = await self._redis.xread(
            {self._keys.events: "0-0"}, count=ENTRIES_PER_READ, block=int(wait_s * 1000)
        )
        entries = streams[0][1] if streams else []
        settled = []
        for entry_id, entry in entries:
            batch, is_whole = decode_batch(entry.get(b"batch", b""))
            if not is_whole:
                self._put_aside("events", entry)
            if batch:
                epoch, sequence = map(int, entry_id.split(b"-"))
                settled += self.ledger.apply((epoch, sequence), batch, time.time())
            self._changes.folded_entries.append(entry_id)
        if entries:
            self._queue(settled)
            await self.save()
        self.set_aside = await self._redis.xlen(self._keys.dead_letters)
        return len(entries) < ENTRIES_PER_READ

    async def has_unread_events(self) -> bool:
        return bool(await self._redis.xlen(self._keys.events))

    def give_up(self, outcome: Outcome) -> int:
        """Settle all but jobs. A later proxy must not revive the sessions among it."""
        if settled := self.ledger.give_up(outcome, time.time()):
            self._changes.deleted_keys.append(self._keys.sessions)
            self._queue(settled)
        return len(settled)

    async def oldest_deletions(self) -> list[Chunk]:
        await self.save()
        async with self._saving:
            entries: Any = await self._redis.xrange(self._keys.deletions, count=ENTRIES_PER_READ)
            if not entries and not self._changes.new_chunks and self.undeleted:
                self._stored.undeleted, self._unsaved = 0, True  # lost with Redis's data
        chunks = []
        for chunk_id, entry in entries:
            if chunk := _as_chunk(chunk_id, entry):
                chunks.append(chunk)
            else:
                self._put_aside("deletions", entry)
                self._changes.finished_chunks.append(chunk_id)
        return chunks

    def note_delivered(self, post: list[Chunk]) -> None:
        self._changes.finished_chunks += [chunk.id for chunk in post]
        self._stored.undeleted -= sum(len(chunk.ends) for chunk in post)
        self._unsaved = True

    def note_refused(self, post: list[Chunk], again: list[Chunk]) -> None:
        """`again` takes the post's place, at the end of the queue. With none, it is given up."""
        self.note_delivered(post)
        for chunk in again:
            self._add_chunk(chunk.ends, chunk.refusals)
        if not again:
            self._put_aside("deletions", [end for chunk in post for end in chunk.ends])

    def note_ledger_changed(self) -> None:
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
                del each[:size]  # more may have come meanwhile

    async def close(self) -> None:
        """Raises one of REDIS_ERRORS, and `keep_unsaved` is then due."""
        await self.save()
        self._unsaved = True  # only a further write shows that the last one reached the disk
        await self.save()

    def keep_unsaved(self) -> None:
        if self.loaded:
            self._writer.keep(self._transaction())

    def _transaction(self) -> Pipeline:
        write, keys, changes = self._redis.pipeline(), self._keys, self._changes
        self._stored.saved_at = time.time()
        write.set(keys.ledger, msgspec.msgpack.encode(self._stored))
        write.set(keys.backlog, self.undeleted)
        for number, entry in changes.new_chunks:
            write.xadd(keys.deletions, entry, id=f"{number}-0")
        if changes.folded_entries:
            write.xdel(keys.events, *changes.folded_entries)
        if changes.finished_chunks:
            write.xdel(keys.deletions, *changes.finished_chunks)
        for what, content in changes.set_aside:
            self._bus.add_dead_letter(write, what, content)
        if changes.deleted_keys:
            write.delete(*changes.deleted_keys)
        return write

    async def _take_ledger(self, stored: Any) -> None:
        try:
            self._stored = msgspec.msgpack.decode(stored, type=_Stored)
        except ValueError:
            entries: Any = await self._redis.xrange(self._keys.deletions)
            chunks = filter(None, (_as_chunk(*entry) for entry in entries))
            # Above any number that a chunk has had, or Redis would take a new one for a repeat.
            self._stored.chunks_made = time.time_ns() // 1000
            self._stored.undeleted = sum(len(chunk.ends) for chunk in chunks)
            self._put_aside("ledger", stored)

    def _put_aside(self, what: str, item: Any) -> None:
        log.warning("setting aside %s that cannot be used, in %s", what, self._keys.dead_letters)
        self._changes.set_aside.append((what, msgspec.msgpack.encode(item)))
        self._unsaved = True

    def _add_chunk(self, ends: list[Closed], refusals: int | None = None) -> None:
        self._stored.chunks_made += 1
        self._stored.undeleted += len(ends)
        entry = {"ends": msgspec.msgpack.encode(ends)}
        marks = {} if refusals is None else {"refusals": refusals}
        self._changes.new_chunks.append((self._stored.chunks_made, {**entry, **marks}))

    def _queue(self, settled: list[Closed]) -> None:
        for ends in split_into_chunks(settled):
            self._add_chunk(ends)
        self._unsaved = True
        self._on_change(settled)


def _as_chunk(chunk_id: bytes, entry: dict[bytes, bytes]) -> Chunk | None:
    try:
        refusals = int(entry[b"refusals"]) if b"refusals" in entry else None
        ends = _decode_ends(entry[b"ends"])
    except (KeyError, ValueError):
        return None
    return Chunk(chunk_id, ends, refusals) if ends else None
