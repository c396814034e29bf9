"""The replay cache remembers which single-use tickets have been used."""

import hashlib
import heapq
from typing import Any

from redis.asyncio.client import Pipeline

from workergate.bus.redis_bus import RedisBus

WINDOW = 100_000
_NONCE_BYTES = 12


def ticket_nonce(reqnum: int, message: bytes) -> int:
    """Return a number that identifies a ticket. Nonces sort by `reqnum`.

    The digest tells apart the tickets of two control planes that use the same `reqnum`.
    """
    return reqnum << 32 | int.from_bytes(hashlib.blake2s(message, digest_size=4).digest(), "big")


class ReplayCache:
    """The cache holds the newest `window` nonces. Once it is full, older ones count as used."""

    def __init__(self, window: int = WINDOW) -> None:
        self.window = window
        self.nonces: set[int] = set()
        self._unsaved: list[int] = []
        self._oldest_first: list[int] = []

    def use(self, nonce: int) -> bool:
        """Record the nonce as used. Return False if it was used before."""
        fresh = self._add(nonce)
        if fresh:
            self._unsaved.append(nonce)
        return fresh

    async def restore(self, bus: RedisBus) -> None:
        nonces: Any = await bus.redis.zrange(bus.keys.used_tickets, 0, -1)
        for nonce in nonces:
            self._add(int.from_bytes(nonce[:_NONCE_BYTES], "big"))

    def save(self, bus: RedisBus, write: Pipeline, *, everything: bool) -> None:
        nonces, self._unsaved = self.nonces if everything else self._unsaved, []
        if nonces:
            # Redis sorts members with equal scores by their bytes, and so by `reqnum`.
            key = bus.keys.used_tickets
            write.zadd(key, {nonce.to_bytes(_NONCE_BYTES, "big"): 0 for nonce in nonces})
            write.zremrangebyrank(key, 0, -self.window - 1)

    def _add(self, nonce: int) -> bool:
        if nonce in self.nonces:
            return False
        if len(self.nonces) < self.window:
            heapq.heappush(self._oldest_first, nonce)
        elif nonce > self._oldest_first[0]:
            self.nonces.remove(heapq.heapreplace(self._oldest_first, nonce))
        else:
            return False
        self.nonces.add(nonce)
        return True
