"""A pool holds the workers with the same capabilities, ranked for the next request."""

import enum
import heapq
from typing import NamedTuple

from workergate_router.fleet.worker import Worker


class Capabilities(NamedTuple):
    models: tuple[str, ...]
    paths: frozenset[str]

    @property
    def lacks_model_name(self) -> bool:
        """Return whether clients will name a model on these routes, but the worker has not."""
        return not self.models and any(path.startswith("/v1/") for path in self.paths)


class Availability(enum.IntEnum):
    """The states are ordered from best to worst."""

    AVAILABLE = 0
    COOLING_DOWN = 1
    UNREACHABLE = 2
    NOT_READY = 3


Rank = tuple[Availability, float, int, int]  # then the wait, the last pick and the worker's id


class Pool:
    """The ranks are in a heap. Old ones stay until they surface, which keeps each change cheap."""

    def __init__(self, capabilities: Capabilities) -> None:
        self.capabilities = capabilities
        self.ranks: dict[int, Rank] = {}
        self._heap: list[Rank] = []

    def rank(self, worker: Worker, availability: Availability) -> None:
        wait_s = worker.wait_s if worker.ready else 0
        self.ranks[worker.id] = rank = availability, wait_s, worker.last_picked, worker.id
        heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self.ranks) + 16:
            self._heap = sorted(self.ranks.values())

    def best(self) -> Rank:
        heap = self._heap
        while self.ranks.get(heap[0][-1]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0]
