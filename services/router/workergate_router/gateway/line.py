"""The calls that no worker can take yet, served in the order of their arrival."""

import asyncio
import bisect
import contextlib
import heapq
import math
import time

from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Obstacle
from workergate_router.gateway.call import Call
from workergate_router.gateway.placement import Placement
from workergate_router.inbound import RefusalError

# Calls that want the same can go to the same workers, so only the oldest need be tried.
Want = tuple[str, str | None, int | None, tuple[int, ...]]
Waiter = tuple[int, Call, asyncio.Future[None]]


class Line:
    def __init__(self, fleet: Fleet, placement: Placement) -> None:
        self._fleet = fleet
        self._placement = placement
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[Want, list[Waiter]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._closed = asyncio.Event()

    def __len__(self) -> int:
        return sum(map(len, self._waiters.values()))

    def models(self) -> list[str]:
        """Of each waiting call."""
        return [call.model for waiters in self._waiters.values() for _, call, _ in waiters]

    async def wait(self, call: Call) -> None:
        """Until a worker is charged with the call, or its deadline. Raises RefusalError."""
        now = time.monotonic()
        self._fleet.advance(now)
        worker, obstacle = self._placement.best(call)
        if worker and obstacle is Obstacle.NONE and not self._waiters:
            self._placement.charge(call, worker, now)
            return
        if self._closed.is_set():
            return
        want = call.path, call.name, self._placement.holder_of(call), call.passed_over
        waiter = call.request_idx, call, self._loop.create_future()
        bisect.insort(self._waiters.setdefault(want, []), waiter)
        deadline = self._loop.call_later(call.deadline - now, self._dismiss, want, waiter)
        try:
            self.move()
            await waiter[2]
        finally:
            deadline.cancel()
            self._dismiss(want, waiter)

    async def step_out(self, seconds: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._closed.wait(), max(seconds, 0))

    def move(self) -> None:
        """To be called whenever a worker may have got room."""
        if not self._waiters:
            return
        now = time.monotonic()
        self._fleet.advance(now)
        oldest = [(waiters[0][0], want) for want, waiters in self._waiters.items()]
        heapq.heapify(oldest)
        while oldest:
            want = heapq.heappop(oldest)[1]
            _, call, turn = waiter = self._waiters[want][0]
            if turn.cancelled() or self._place(call, now):
                self._dismiss(want, waiter)
                if want in self._waiters:
                    heapq.heappush(oldest, (self._waiters[want][0][0], want))
        if self._timer:
            self._timer.cancel()
        if (wake_at := self._fleet.next_wake_at) < math.inf:
            self._timer = self._loop.call_later(wake_at - now + 0.001, self.move)

    def close(self) -> None:
        self._closed.set()
        for want, waiters in list(self._waiters.items()):
            for waiter in waiters[::-1]:
                self._dismiss(want, waiter)

    def _place(self, call: Call, now: float) -> bool:
        with contextlib.suppress(RefusalError):  # a worker with its model may still join
            worker, obstacle = self._placement.best(call)
            if worker and obstacle is Obstacle.NONE:
                self._placement.charge(call, worker, now)
        return call.worker is not None

    def _dismiss(self, want: Want, waiter: Waiter) -> None:
        waiters = self._waiters.get(want, [])
        place = bisect.bisect_left(waiters, waiter[:1])
        if place < len(waiters) and waiters[place] is waiter:
            del waiters[place]
            if not waiters:
                del self._waiters[want]
        if not waiter[2].done():
            waiter[2].set_result(None)
