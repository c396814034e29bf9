"""A job keeps its hold on its team's limits for as long as its worker has it open."""

import asyncio
import time
from typing import NamedTuple, NoReturn

from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker
from workergate_router.teams.limiter import Limiter
from workergate_router.teams.limits import Hold

_REPORTED_WITHIN_S = 2  # a status that was sent sooner after the submission may not list the job


class _Kept(NamedTuple):
    hold: Hold
    since: float


class JobHolds:
    def __init__(self, fleet: Fleet, limiter: Limiter) -> None:
        self._fleet = fleet
        self._limiter = limiter
        self._by_worker: dict[Worker, dict[int, _Kept]] = {}  # and then by request_idx

    def keep(self, worker: Worker, request_idx: int, hold: Hold) -> None:
        self._by_worker.setdefault(worker, {})[request_idx] = _Kept(hold, time.monotonic())

    async def settle_ended(self) -> NoReturn:
        """Settle the jobs that have ended. The status that shows this also has their usage."""
        while True:
            await asyncio.sleep(1)
            self._fleet.advance(time.monotonic())
            for worker, held in list(self._by_worker.items()):
                ended = list(held)
                if self._fleet.has(worker):
                    closed = held.keys() - set(worker.status.working_request_idxs)
                    reported_until = worker.reported_at - _REPORTED_WITHIN_S
                    ended = [each for each in closed if held[each].since < reported_until]
                for request_idx in ended:
                    hold = held.pop(request_idx).hold
                    # The minute keeps this claim. The month gets the worker's own count from Redis.
                    self._limiter.settle(hold, hold.claim.likely)
                if not held:
                    del self._by_worker[worker]
