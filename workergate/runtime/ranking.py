"""A ranking finds the least of many ranks that keep changing."""

import heapq
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

K = TypeVar("K", bound=Hashable)
R = TypeVar("R", bound=tuple[Any, ...])


class Ranking(Generic[K, R]):
    """A rank is a tuple that ends in its key. To remove a key, delete it from `ranks`.

    The ranks are in a heap. Old ones stay until they surface, which keeps each change cheap.
    """

    def __init__(self) -> None:
        self.ranks: dict[K, R] = {}
        self._heap: list[R] = []

    def put(self, rank: R) -> None:
        self.ranks[rank[-1]] = rank
        heapq.heappush(self._heap, rank)
        if len(self._heap) > 2 * len(self.ranks) + 16:
            self._heap = sorted(self.ranks.values())

    def best(self) -> R:
        heap = self._heap
        while self.ranks.get(heap[0][-1]) is not heap[0]:
            heapq.heappop(heap)
        return heap[0]
