"""The ledger in Redis.

One transaction stores the ledger, queues the deletions that its newest events produced, and removes
those events from the stream. It is safe to repeat, so no crash loses or doubles anything.
"""

import asyncio
import time
from collections.abc import Callable
from typing import Any

import msgspec
from redis.asyncio import Redis

from workergate import store
from workergate.events import Batch, Closed, Outcome
from workergate_reporter.deletions import Chunk, split_into_chunks
from workergate_reporter.ledger import Boot, Ledger

_LEDGER = f"{store.PREFIX}:ledger"
_DELETIONS = f"{store.PREFIX}:deletions"
ENTRIES_PER_READ = 32

_decode_batch = msgspec.msgpack.Decoder(Batch).decode
_decode_ends = msgspec.msgpack.Decoder(list[Closed]).decode


class _Stored(msgspec.Struct):
    ledger: Ledger = msgspec.field(default_factory=Ledger)
    saved_at: float = 0.0
    chunks_made: int = 0
    undeleted: int = 0


class Books:
    def __init__(self, redis: Redis, on_change: Callable[[list[Closed]], None]) -> None:
        self.loaded = False
        self._redis = redis
        self._on_change = on_change
        self._stored = _Stored()
        self._saving = asyncio.Lock()
        self._unsaved = False
        self._folded_entries: list[bytes] = []
        self._new_chunks: list[tuple[int, bytes]] = []
        self._delivered_chunks: list[bytes] = []
        self._sessions_are_over = False

    @property
    def ledger(self) -> Ledger:
        return self._stored.ledger

    @property
    def undeleted(self) -> int:
        return self._stored.undeleted

    async def load(self, starts: list[float]) -> None:
        """`starts` are when the running services began. It is a new boot if all are new."""
        stored: Any = await self._redis.get(_LEDGER)
        if stored:
            self._stored = msgspec.msgpack.decode(stored, type=_Stored)
        if min(starts) > self._stored.saved_at:
            self.ledger.boot = Boot(began_at=min(starts))
        self.loaded = True
        self._on_change([])

    async def fold(self, wait_s: float) -> bool:
        """Fold and save the oldest events. True if that was all of them."""
        await self.save()  # so the stream holds only what is not folded yet
        streams: Any = await self._redis.xread(
            {store.EVENTS: "0-0"}, count=ENTRIES_PER_READ, block=int(wait_s * 1000)
        )
        entries = streams[0][1] if streams else []
        settled = []
        for entry_id, fields in entries:
            epoch, sequence = map(int, entry_id.split(b"-"))
            batch = _decode_batch(fields[b"batch"])
            settled += self.ledger.apply((epoch, sequence), batch, time.time())
            self._folded_entries.append(entry_id)
        if entries:
            self._queue(settled)
            await self.save()
        return len(entries) < ENTRIES_PER_READ

    async def has_unread_events(self) -> bool:
        return bool(await self._redis.xlen(store.EVENTS))

    def give_up(self, outcome: Outcome) -> int:
        """Settle all that is open. A later proxy must not revive the sessions among it."""
        if settled := self.ledger.give_up(outcome, time.time()):
            self._sessions_are_over = True
            self._queue(settled)
        return len(settled)

    async def oldest_deletions(self) -> list[Chunk]:
        await self.save()
        async with self._saving:
            entries: Any = await self._redis.xrange(_DELETIONS, count=ENTRIES_PER_READ)
            if not entries and not self._new_chunks and self.undeleted:  # Redis lost its data
                self._stored.undeleted, self._unsaved = 0, True
        return [Chunk(chunk_id, _decode_ends(fields[b"ends"])) for chunk_id, fields in entries]

    def note_delivered(self, post: list[Chunk]) -> None:
        self._delivered_chunks += [chunk.id for chunk in post]
        self._stored.undeleted -= sum(len(chunk.ends) for chunk in post)
        self._unsaved = True

    def note_ledger_changed(self) -> None:
        self._unsaved = True

    async def save(self) -> None:
        async with self._saving:
            if not (self._unsaved and self.loaded):
                return
            pending: list[list[Any]] = [
                self._folded_entries,
                self._new_chunks,
                self._delivered_chunks,
            ]
            sizes = [len(each) for each in pending]
            self._unsaved, self._stored.saved_at = False, time.time()
            write = self._redis.pipeline()
            write.set(_LEDGER, msgspec.msgpack.encode(self._stored))
            write.set(store.BACKLOG, self.undeleted)
            for number, ends in self._new_chunks:
                write.xadd(_DELETIONS, {"ends": ends}, id=f"{number}-0")
            if self._folded_entries:
                write.xdel(store.EVENTS, *self._folded_entries)
            if self._delivered_chunks:
                write.xdel(_DELETIONS, *self._delivered_chunks)
            if ends_sessions := self._sessions_are_over:
                write.delete(store.SESSIONS)
            try:
                await store.execute_once(write)
            except BaseException:
                self._unsaved = True
                raise
            self._sessions_are_over ^= ends_sessions
            for each, size in zip(pending, sizes, strict=True):
                del each[:size]  # more may have come meanwhile

    def _queue(self, settled: list[Closed]) -> None:
        for ends in split_into_chunks(settled):
            self._stored.chunks_made += 1
            self._stored.undeleted += len(ends)
            self._new_chunks.append((self._stored.chunks_made, msgspec.msgpack.encode(ends)))
        self._unsaved = True
        self._on_change(settled)
