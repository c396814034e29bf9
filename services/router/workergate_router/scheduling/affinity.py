"""Affinity sends a request to the worker that has its prompt's prefix in its cache.

A prompt is remembered by its prefix hashes: checksums of its first bytes, at lengths that grow by
9% each.
"""

import zlib
from collections.abc import Iterable

import msgspec

from workergate_router.fleet.worker import Worker

_LENGTHS = [round(128 * 2 ** (step / 8)) for step in range(97)]  # up to 512 KB
_GENERATION = 100_000  # the entries in each half of an AffinityMap
_USUAL_PROMPT_BYTE = 0.02  # the workload of reading one, for a worker that has no prices


class AffinityMap:
    """This maps hashes to worker ids. The older half is dropped when the newer is full."""

    def __init__(self) -> None:
        self._newer: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def get(self, key: int) -> int | None:
        found = self._newer.get(key)
        return self._older.get(key) if found is None else found

    def put(self, keys: Iterable[int], worker_id: int) -> None:
        if len(self._newer) >= _GENERATION:
            self._older, self._newer = self._newer, {}
        self._newer.update(dict.fromkeys(keys, worker_id))


def prefix_hashes(model: str, prompt: Iterable[msgspec.Raw]) -> list[int]:
    text = memoryview(b"".join(memoryview(part)[: _LENGTHS[-1]] for part in prompt))
    hashes, checksum, start = [], zlib.crc32(model.encode()), 0
    for end in _LENGTHS:
        if end > len(text):
            break
        checksum, start = zlib.crc32(text[start:end], checksum), end
        hashes.append(checksum)
    return hashes


def last_seen(prompts: AffinityMap, hashes: list[int]) -> tuple[int, int] | None:
    """Return the worker that last saw the longest known prefix, and that prefix's bytes."""
    for place in reversed(range(len(hashes))):
        if (worker_id := prompts.get(hashes[place])) is not None:
            return worker_id, _LENGTHS[place]
    return None


def is_worth_waiting_for(cached: Worker, soonest: Worker, shared_bytes: int) -> bool:
    """Return whether the cache saves more time than the longer wait for its worker costs."""
    offer, byte_s = soonest.offer, _USUAL_PROMPT_BYTE / soonest.status.max_perf
    if offer.prices:
        byte_s = offer.token_rates.per_byte * offer.prices.prompt_token_s
    return _delay_s(cached) - _delay_s(soonest) <= shared_bytes * byte_s


def _delay_s(worker: Worker) -> float:
    """Estimate how much later a request ends than on an idle worker.

    The requests beside it slow it by a share of their work. Without a free slot, it also waits for
    as many to end as are too many.
    """
    used, slots = worker.slots.used, worker.slots.concurrency or 1
    too_many = max(used + 1 - slots, 0)
    return worker.wait_s * min(1 / slots + too_many / max(used, 1), 1)
