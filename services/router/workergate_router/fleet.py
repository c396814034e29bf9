"""The workers that the router has heard from, and which of them would start a request soonest."""

import itertools
from collections.abc import Container
from dataclasses import dataclass

from workergate.profiles.routes import MAX_WORKLOAD
from workergate.vast.wire import WorkerStatus

# A worker reports at least every 10 s, so this forgives one lost report and a late one.
SILENCE_S = 25.0


@dataclass(slots=True)
class Worker:
    status: WorkerStatus
    inner_url: str  # where the router itself reaches it
    heard_at: float
    routed_load: float = 0  # what `status` cannot know of yet
    last_turn: int = 0
    demand_s: float = 0  # all the load that it has reported, in seconds of its own work

    @property
    def ready(self) -> bool:
        return self.status.max_perf > 0 and not self.status.error_msg

    @property
    def wait_s(self) -> float:
        return (self.status.cur_load + self.routed_load) / self.status.max_perf


class Fleet:
    def __init__(self) -> None:
        self._workers: dict[int, Worker] = {}
        self._turns = itertools.count(1)

    def hear(self, status: WorkerStatus, inner_url: str, now: float) -> bool:
        """Record a status. True if the worker is new, or its readiness or error changed."""
        self._forget_silent(now)
        before = self._workers.get(status.id)
        worker = self._workers[status.id] = Worker(status, inner_url, now)
        if before is None:
            return True
        worker.last_turn, worker.demand_s = before.last_turn, before.demand_s
        if status.max_perf > 0:
            worker.demand_s += (status.new_load + status.rej_load) / status.max_perf
        return (before.ready, before.status.error_msg) != (worker.ready, status.error_msg)

    def workers(self, now: float) -> list[Worker]:
        self._forget_silent(now)
        return list(self._workers.values())

    def route(self, cost: float, now: float, avoid: Container[int] = ()) -> Worker | None:
        """Charge `cost` to the ready worker with the least wait. Equals take turns."""
        ready = [w for w in self.workers(now) if w.ready and w.status.id not in avoid]
        if not ready:
            return None
        worker = min(ready, key=lambda w: (w.wait_s, w.last_turn))
        worker.routed_load += min(cost, MAX_WORKLOAD)
        worker.last_turn = next(self._turns)
        return worker

    def why_not_ready(self, now: float) -> str:
        reasons = "; ".join(describe(worker.status) for worker in self.workers(now))
        return f"no worker is ready: {reasons or f'none has reported in the last {SILENCE_S:g} s'}"

    def _forget_silent(self, now: float) -> None:
        for silent in [i for i, w in self._workers.items() if now - w.heard_at > SILENCE_S]:
            del self._workers[silent]


def describe(status: WorkerStatus) -> str:
    if status.error_msg:
        return f"worker {status.id} failed: {status.error_msg}"
    if status.max_perf > 0:
        return f"worker {status.id} is ready at {status.url}"
    return f"worker {status.id} is loading, benchmarking or stopping"
