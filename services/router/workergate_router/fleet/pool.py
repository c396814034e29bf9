"""A pool holds the workers with the same capabilities, ranked for the next request."""

import enum
from typing import NamedTuple

from workergate.runtime.ranking import Ranking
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
    FULL = 1  # it is working, and has no free slot
    COOLING_DOWN = 2
    UNREACHABLE = 3
    NOT_READY = 4


# After the availability come the wait, whether it runs a batch, the last pick and the worker's id.
Rank = tuple[Availability, float, bool, int, int]


class Pool(Ranking[int, Rank]):
    def __init__(self, capabilities: Capabilities) -> None:
        super().__init__()
        self.capabilities = capabilities

    def rank(self, worker: Worker, availability: Availability) -> None:
        wait_s = worker.wait_s if worker.ready else 0
        self.put((availability, wait_s, worker.slots.lent > 0, worker.last_picked, worker.id))
