"""A request that continues a stored response must reach the worker that gave it, by any router."""

import contextlib
import hashlib
from collections.abc import Sequence
from typing import Any

from redis.asyncio.client import Pipeline

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.payloads.response_ids import response_id
from workergate_router.scheduling.affinity import AffinityMap
from workergate_router.state.shared import OnReplies, SharedState

_MOST_KEPT = 200_000
_MOST_A_ROUND = 1000

_ADD = """
for place = 2, #ARGV, 2 do
    if redis.call('HSET', KEYS[1], ARGV[place], ARGV[place + 1]) == 1
        and redis.call('RPUSH', KEYS[2], ARGV[place]) > tonumber(ARGV[1]) then
        redis.call('HDEL', KEYS[1], redis.call('LPOP', KEYS[2]))
    end
end
"""


class StoredResponses:
    def __init__(self, shared: SharedState) -> None:
        self._shared = shared
        self._keys = f"{shared.prefix}responses", f"{shared.prefix}responses-by-age"
        self._own = AffinityMap()  # those that passed this router need no round trip
        self._unwritten: list[tuple[int, int]] = []

    def record(self, team: str, worker_id: int, first_piece: bytes) -> None:
        if name := response_id(first_piece):
            self._own.put([digest := _digest(team, name)], worker_id)
            if len(self._unwritten) < _MOST_KEPT:
                self._unwritten.append((digest, worker_id))
                self._shared.sync_soon()

    async def worker_of(self, team: str, name: str) -> int | None:
        if (worker_id := self._own.get(digest := _digest(team, name))) is not None:
            return worker_id
        redis: Any = self._shared.redis
        async with self._shared.reading:
            with contextlib.suppress(*REDIS_ERRORS):
                if not self._shared.problem and (stored := await redis.hget(self._keys[0], digest)):
                    return int(stored)
        return None

    def add_to_round(self, transaction: Pipeline) -> OnReplies | None:
        if not (batch := self._unwritten[:_MOST_A_ROUND]):
            return None
        transaction.eval(_ADD, 2, *self._keys, _MOST_KEPT, *(n for pair in batch for n in pair))

        def on_replies(_: Sequence[Any]) -> None:
            del self._unwritten[: len(batch)]

        return on_replies


def _digest(team: str, name: str) -> int:
    text = f"{team} {name}".encode(errors="replace")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "big", signed=True)
