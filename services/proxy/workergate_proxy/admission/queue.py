"""Admitted requests wait in these queues for a slot at the engine, first come, first served."""

import asyncio
import math
import time
from collections import OrderedDict
from collections.abc import Callable

from workergate.profiles.schema import Route


class RequestQueue:
    """The queue is a fair semaphore over the engine's slots."""

    def __init__(self, max_concurrency: int | None) -> None:
        self.at_engine = 0
        self.busy_since = 0.0  # when an idle engine was last given work
        self._max_concurrency = max_concurrency or math.inf
        self._is_held = False
        self._waiting_since: OrderedDict[asyncio.Future[None], float] = OrderedDict()

    @property
    def waiting(self) -> int:
        return len(self._waiting_since)

    def longest_wait_s(self) -> float:
        now = time.monotonic()
        return now - next(iter(self._waiting_since.values()), now)

    async def acquire(self, since: float | None = None) -> None:
        """Take a slot, and wait for one if none is free. For `since`, see `wait`."""
        if not self.try_acquire():
            await self.wait(since)

    def try_acquire(self) -> bool:
        """Take a slot if one is free, and return whether one was."""
        if not self.at_engine:
            self.busy_since = time.monotonic()
        free = self.at_engine < self._max_concurrency and not self._is_held
        self.at_engine += free
        return free

    def hold(self, is_held: bool) -> None:
        """Pause the queue while the bencher uses the engine's limited slots, or resume it."""
        self._is_held = is_held and self._max_concurrency < math.inf
        while self._waiting_since and self.try_acquire():
            self.release()

    def waiting_before(self, moment: float) -> int:
        return sum(since < moment for since in self._waiting_since.values())

    async def wait(self, since: float | None = None) -> None:
        """Wait for a slot, after `try_acquire` has failed.

        A job passes its arrival time as `since`, which puts it ahead of requests that came later.
        """
        waiter = asyncio.get_running_loop().create_future()
        self._waiting_since[waiter] = time.monotonic() if since is None else since
        if since is not None:
            for later in [each for each, at in self._waiting_since.items() if at > since]:
                self._waiting_since.move_to_end(later)
        try:
            await waiter
        except asyncio.CancelledError:
            self._waiting_since.pop(waiter, None)
            # The slot was granted just as the client left.
            if not waiter.cancelled() and not waiter.exception():
                self.release()
            raise

    def refuse_all(self, error: Callable[[], Exception]) -> None:
        while self._waiting_since:
            waiter, _ = self._waiting_since.popitem(last=False)
            if not waiter.cancelled():
                waiter.set_exception(error())

    def release(self) -> None:
        """Hand the slot straight to the oldest waiter, so that no new request can jump ahead."""
        while self._waiting_since:
            waiter, _ = self._waiting_since.popitem(last=False)
            if not waiter.cancelled():
                waiter.set_result(None)
                return
        self.at_engine -= 1


class Queues:
    """This holds one queue for each concurrency limit. A route's `parallel` key chooses one."""

    def __init__(self, max_concurrency: int | None) -> None:
        by_limit = {limit: RequestQueue(limit) for limit in (max_concurrency, 1, None)}
        self._by_parallel = {
            None: by_limit[max_concurrency],
            False: by_limit[1],
            True: by_limit[None],
        }
        self.all = by_limit.values()

    def for_route(self, route: Route) -> RequestQueue:
        return self._by_parallel[route.parallel]

    @property
    def at_engine(self) -> int:
        return sum(queue.at_engine for queue in self.all)

    @property
    def waiting(self) -> int:
        return sum(queue.waiting for queue in self.all)

    @property
    def busy_since(self) -> float:
        busy = (queue.busy_since for queue in self.all if queue.at_engine)
        return min(busy, default=max(queue.busy_since for queue in self.all))

    def longest_wait_s(self) -> float:
        return max(queue.longest_wait_s() for queue in self.all)

    def hold(self, is_held: bool) -> None:
        for queue in self.all:
            queue.hold(is_held)

    def refuse_all(self, error: Callable[[], Exception]) -> None:
        for queue in self.all:
            queue.refuse_all(error)
