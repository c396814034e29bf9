"""The jobs that wait for one of the proxy's queues, oldest first.

Only the first has left the disk for that queue, so any number of them take little memory.
"""

import bisect

from workergate_proxy.admission.queue import RequestQueue
from workergate_proxy.jobs.shelf import Held


def _order(held: Held) -> int:
    return held.job.entry.id


class Line:
    def __init__(self, queue: RequestQueue) -> None:
        self.queue = queue
        self.parked: list[Held] = []
        self.parked_load = 0.0
        self.first: Held | None = None  # on its way to the queue, or in it
        self.attempts = 0

    def __len__(self) -> int:
        return len(self.parked) + (self.first is not None)

    def add(self, held: Held) -> None:
        bisect.insort(self.parked, held, key=_order)
        self.parked_load += held.job.entry.workload

    def remove(self, held: Held) -> None:
        place = bisect.bisect_left(self.parked, _order(held), key=_order)
        if self.parked[place : place + 1] == [held]:
            del self.parked[place]
            self.parked_load = self.parked_load - held.job.entry.workload if self.parked else 0.0
        elif self.first is held:
            self.first = None

    def position(self, held: Held) -> int:
        """1 is next. Ordinary requests that came earlier count too."""
        ahead = self.queue.waiting_before(held.arrived_at)
        if held is not self.first:
            ahead = max(ahead, self.first is not None)
            ahead += bisect.bisect_left(self.parked, _order(held), key=_order)
        return ahead + 1
