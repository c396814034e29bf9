"""Which worker has a prompt's beginning in its cache, and which holds a stored response.

A prompt is remembered by marks: checksums of its first bytes, at lengths that grow by 9% each.
"""

import zlib
from collections.abc import Iterable

import msgspec

from workergate_router.fleet.worker import Worker

_LENGTHS = [round(128 * 2 ** (step / 8)) for step in range(97)]  # up to 512 KB
_GENERATION = 100_000
_USUAL_PROMPT_BYTE = 0.02  # the workload of reading one, for a worker that has not measured it


class Recent:
    """Workers' ids by a number. The older half is dropped when the newer is full."""

    def __init__(self) -> None:
        self._newer: dict[int, int] = {}
        self._older: dict[int, int] = {}

    def get(self, key: int) -> int | None:
        found = self._newer.get(key)
        return self._older.get(key) if found is None else found

    def note(self, keys: Iterable[int], worker_id: int) -> None:
        if len(self._newer) >= _GENERATION:
            self._older, self._newer = self._newer, {}
        self._newer.update(dict.fromkeys(keys, worker_id))


def marks_of(model: str, prompt: Iterable[msgspec.Raw]) -> list[int]:
    text = memoryview(b"".join(memoryview(part)[: _LENGTHS[-1]] for part in prompt))
    marks, checksum, start = [], zlib.crc32(model.encode()), 0
    for end in _LENGTHS:
        if end > len(text):
            break
        checksum, start = zlib.crc32(text[start:end], checksum), end
        marks.append(checksum)
    return marks


def last_seen(prompts: Recent, marks: list[int]) -> tuple[int, int] | None:
    """The worker that last saw the longest known beginning, and the bytes of that."""
    for place in reversed(range(len(marks))):
        if (worker_id := prompts.get(marks[place])) is not None:
            return worker_id, _LENGTHS[place]
    return None


def is_worth_waiting_for(cached: Worker, soonest: Worker, shared_bytes: int) -> bool:
    prompt_byte = soonest.offer.prompt_byte or _USUAL_PROMPT_BYTE
    saved_s = shared_bytes * prompt_byte / soonest.status.max_perf
    return _delay_s(cached) - _delay_s(soonest) <= saved_s


def _delay_s(worker: Worker) -> float:
    """With a slot free, a request starts at once, and only shares the engine with the others."""
    slots = worker.offer.slots
    return worker.wait_s / slots if len(worker.calls) < slots else worker.wait_s
