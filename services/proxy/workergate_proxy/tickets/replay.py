"""Which fully signed tickets have been used."""

import hashlib
import heapq
from typing import Any

from redis.asyncio.client import Pipeline

from workergate.bus.redis_bus import RedisBus

WINDOW = 100_000
_MARK_BYTES = 12


def ticket_nonce(reqnum: int, message: bytes) -> int:
    """Ordered by `reqnum`. The digest tells apart two control planes that use the same one."""
    return reqnum << 32 | int.from_bytes(hashlib.blake2s(message, digest_size=4).digest(), "big")


class ReplayCache:
    """The newest `window` marks. Anything older than all of them counts as used."""

    def __init__(self, window: int = WINDOW) -> None:
        self.window = window
        self.marks: set[int] = set()
        self._unsaved: list[int] = []
        self._oldest_first: list[int] = []

    def use(self, nonce: int) -> bool:
        """False if it has been used before."""
        fresh = self._add(nonce)
        if fresh:
            self._unsaved.append(nonce)
        return fresh

    async def restore(self, bus: RedisBus) -> None:
        marks: Any = await bus.redis.zrange(bus.keys.used_tickets, 0, -1)
        for nonce in marks:
            self._add(int.from_bytes(nonce[:_MARK_BYTES], "big"))

    def save(self, bus: RedisBus, write: Pipeline, *, everything: bool) -> None:
        marks, self._unsaved = self.marks if everything else self._unsaved, []
        if marks:
            # Equal scores sort by their bytes, which is by `reqnum`.
            key = bus.keys.used_tickets
            write.zadd(key, {nonce.to_bytes(_MARK_BYTES, "big"): 0 for nonce in marks})
            write.zremrangebyrank(key, 0, -self.window - 1)

    def _add(self, nonce: int) -> bool:
        if nonce in self.marks:
            return False
        if len(self.marks) < self.window:
            heapq.heappush(self._oldest_first, nonce)
        elif nonce > self._oldest_first[0]:
            self.marks.remove(heapq.heapreplace(self._oldest_first, nonce))
        else:
            return False
        self.marks.add(nonce)
        return True
