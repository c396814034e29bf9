"""The queue holds the requests that no worker can take yet. The oldest goes first."""

import asyncio
import bisect
import contextlib
import heapq
import math
import time
from typing import NamedTuple

from workergate.http.errors import HttpError
from workergate_router.attempt import Attempt, Result
from workergate_router.fleet.fleet import Fleet
from workergate_router.request import GatewayRequest
from workergate_router.scheduling.scheduler import Scheduler


class QueueKey(NamedTuple):
    """Requests with the same key can go to the same workers, so only the oldest need be tried."""

    path: str
    model: str | None
    pinned_worker_id: int | None
    excluded: tuple[int, ...]


class Lease:
    """A lease is a request's claim on a worker. It is released when its `with` block ends.

    The block includes the wait, because a client may leave just after its worker was acquired.
    """

    __slots__ = ("_queue", "_scheduler", "attempt", "request", "result")

    def __init__(
        self, queue: "RequestQueue", scheduler: Scheduler, request: GatewayRequest
    ) -> None:
        self._queue = queue
        self._scheduler = scheduler
        self.request = request
        self.attempt: Attempt | None = None
        # The holder sets this before the block ends, so that a refusal starts a cooldown.
        self.result: Result | None = None

    def __enter__(self) -> "Lease":
        return self

    async def wait(self) -> Attempt:
        """Wait for a worker. Raise HttpError if none can have even a final attempt."""
        if not self._queue.try_acquire(self):
            await self._queue.wait(self)
        if self.attempt is None:
            self.attempt = self._scheduler.acquire_final(self.request, time.monotonic())
        return self.attempt

    def __exit__(self, *_: object) -> None:
        if self.attempt:
            self._scheduler.release(self.request, self.attempt, self.result, time.monotonic())
            self._queue.dispatch()


Waiter = tuple[int, Lease, asyncio.Future[None]]  # sorted by the first, the `request_idx`


class RequestQueue:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._loop = asyncio.get_running_loop()
        self._waiters: dict[QueueKey, list[Waiter]] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._closed = asyncio.Event()

    def __len__(self) -> int:
        return sum(map(len, self._waiters.values()))

    def models(self) -> list[str]:
        """Return the model of each waiting request."""
        models = []
        for waiters in self._waiters.values():
            models += [self._scheduler.model_for(waiters[0][1].request)] * len(waiters)
        return models

    def lease(self, request: GatewayRequest) -> Lease:
        return Lease(self, self._scheduler, request)

    def try_acquire(self, lease: Lease) -> bool:
        """Acquire a worker at once if nobody waits. Raise HttpError if waiting is useless."""
        now = time.monotonic()
        self._fleet.advance(now)
        if self._waiters:
            self._scheduler.check(lease.request)
        else:
            lease.attempt = self._scheduler.acquire(lease.request, now)
        return lease.attempt is not None

    async def wait(self, lease: Lease) -> None:
        """Wait until the lease has a worker, its request's deadline passes, or the queue closes."""
        if self._closed.is_set():
            return
        request = lease.request
        pinned = self._scheduler.pinned_worker_id(request)
        key = QueueKey(request.path, request.payload.model, pinned, request.retries.excluded)
        waiter = request.request_idx, lease, self._loop.create_future()
        bisect.insort(self._waiters.setdefault(key, []), waiter)
        expiry = self._loop.call_later(request.deadline - time.monotonic(), self._wake, key, waiter)
        try:
            self.dispatch()
            await waiter[2]
        finally:
            expiry.cancel()
            self._wake(key, waiter)

    async def back_off(self, seconds: float) -> None:
        """Keep a request out of the queue for a time, unless the queue closes."""
        if seconds:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closed.wait(), seconds)

    def dispatch(self) -> None:
        """Give workers to the waiting requests. Call this whenever a worker may have got room."""
        if not self._waiters:
            return
        now = time.monotonic()
        self._fleet.advance(now)
        oldest = [(waiters[0][0], key) for key, waiters in self._waiters.items()]
        heapq.heapify(oldest)
        while oldest:
            key = heapq.heappop(oldest)[1]
            _, lease, woken = waiter = self._waiters[key][0]
            if woken.cancelled() or self._acquire(lease, now):
                self._wake(key, waiter)
                if key in self._waiters:
                    heapq.heappush(oldest, (self._waiters[key][0][0], key))
        if self._timer:
            self._timer.cancel()
        if (wake_at := self._fleet.next_wake_at) < math.inf:
            self._timer = self._loop.call_later(wake_at - now + 0.001, self.dispatch)

    def close(self) -> None:
        """End every wait, now and in future, as if its deadline had passed."""
        self._closed.set()
        for key, waiters in list(self._waiters.items()):
            for waiter in waiters[::-1]:
                self._wake(key, waiter)

    def _acquire(self, lease: Lease, now: float) -> bool:
        with contextlib.suppress(HttpError):  # a worker with its model may still join
            lease.attempt = self._scheduler.acquire(lease.request, now)
        return lease.attempt is not None

    def _wake(self, key: QueueKey, waiter: Waiter) -> None:
        """Take a waiter out of the queue, if it is still there, and end its wait."""
        waiters = self._waiters.get(key, [])
        place = bisect.bisect_left(waiters, waiter[:1])
        if place < len(waiters) and waiters[place] is waiter:
            del waiters[place]
            if not waiters:
                del self._waiters[key]
        if not waiter[2].done():
            waiter[2].set_result(None)
