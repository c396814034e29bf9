"""The workers that serve the same things, in the order in which they should get a request."""

import enum
import heapq
from typing import NamedTuple

from workergate_router.fleet.worker import Worker


class Service(NamedTuple):
    models: tuple[str, ...]
    paths: frozenset[str]

    @property
    def lacks_a_name(self) -> bool:
        """Its clients will name a model, but the worker has not."""
        return not self.models and any(path.startswith("/v1/") for path in self.paths)


class Obstacle(enum.IntEnum):
    NONE = 0
    RESTING = 1
    AWAY = 2
    NOT_READY = 3


Rank = tuple[Obstacle, float, int, int]  # then the wait, the last turn and the worker's id


class Pool:
    """A heap. A worker's old ranks stay in it until they surface, which keeps each change cheap."""

    def __init__(self, service: Service) -> None:
        self.service = service
        self.ranks: dict[int, Rank] = {}
        self._heap: list[Rank] = []

    def place(self, worker: Worker, obstacle: Obstacle) -> None:
        wait_s = worker.wait_s if worker.ready else 0
        self.ranks[worker.id] = rank = obstacle, wait_s, worker.last_turn, worker.id
        heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self.ranks) + 16:
            self._heap = sorted(self.ranks.values())

    def first(self) -> Rank:
        heap = self._heap
        while self.ranks.get(heap[0][-1]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0]
