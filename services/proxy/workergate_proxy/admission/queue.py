"""Admitted requests wait in these queues for a slot at the engine.

Teams take turns, and each team's requests are served oldest first. Spare requests come last.
"""

import asyncio
import math
import time
from collections.abc import Callable
from functools import partial

from workergate.profiles.schema import Route
from workergate_proxy.admission.spare import EngineSlots, SpareRequest, SpareSlots
from workergate_proxy.admission.turns import Shares, Turns


class RequestQueue:
    """The queue is a fair semaphore over the engine's slots."""

    def __init__(self, max_concurrency: int | None, shares: Shares = dict) -> None:
        self.at_engine = 0
        self.busy_since = 0.0  # when an idle engine was last given work
        self.max_concurrency = max_concurrency
        self._max_concurrency = self._limit_for_teams = max_concurrency or math.inf
        self._shares = shares
        self._is_held = False
        self._turns: Turns[asyncio.Future[None]] = Turns(shares)
        self._waiting_since = self._turns.waiting_since
        self.spare = SpareSlots(self._count_spare)
        self.set_spare_slots(EngineSlots())

    @property
    def waiting(self) -> int:
        return len(self._waiting_since)

    def longest_wait_s(self) -> float:
        now = time.monotonic()
        return now - min(self._waiting_since.values(), default=now)

    def waiting_before(self, moment: float) -> int:
        return sum(since < moment for since in self._waiting_since.values())

    async def acquire(
        self,
        team: str = "",
        since: float | None = None,
        *,
        from_gateway: bool = False,
        is_probe: bool = False,
    ) -> Callable[[], None]:
        """Take a slot, and wait for one if none is free. Return the function that releases it.

        A job passes its arrival time as `since`, which puts it ahead of requests that came later.
        Requests without a team, such as those of Vast's own client, count as one more team. A probe
        goes past the teams, because it has to reach an engine that hangs.
        """
        if not self._shares():  # the team is alone, or no router has vouched for it
            team, from_gateway = "", False
        self.spare.make_room(self._live + 1)  # with no batch too, for one may come after this peak
        if self._has_room(self._max_concurrency if is_probe else self._limit_for_teams):
            self._count(team, 1)
        else:
            await self._wait(team, since, from_gateway)
        return partial(self._release, team)

    async def acquire_spare(self, request: SpareRequest) -> Callable[[], None]:
        """Like `acquire`, but raise HttpError if no slot is left over for a while."""
        release = partial(self._release_spare, request)
        try:
            await self.spare.wait(request, self._fill_slots)
        except BaseException:
            release()
            raise
        return release

    def set_spare_slots(self, slots: EngineSlots) -> None:
        self.spare.slots = EngineSlots(*(min(each, self._max_concurrency) for each in slots))
        self.spare.age_peak(self._live)
        self._fill_slots()

    def hold(self, is_held: bool) -> None:
        """Pause the queue while the bencher uses the engine's limited slots, or resume it."""
        self._is_held = is_held and self._max_concurrency < math.inf
        self._fill_slots()

    def set_engine_slots(self, slots: int | None) -> None:
        """Keep teams' requests out of the engine's own queue, where they could take no turns."""
        limit = slots if slots and self._shares() else math.inf
        self._limit_for_teams = min(limit, self._max_concurrency)
        self._fill_slots()

    def refuse_all(self, error: Callable[[], Exception]) -> None:
        self.spare.refuse_waiting(error)
        while self._waiting_since:
            waiter, _ = self._turns.pop(time.monotonic())
            if not waiter.cancelled():
                waiter.set_exception(error())

    async def _wait(self, team: str, since: float | None, from_gateway: bool) -> None:
        waiter, now = asyncio.get_running_loop().create_future(), time.monotonic()
        self._turns.add(waiter, team, since or now, now, from_gateway=from_gateway)
        try:
            await waiter
        except asyncio.CancelledError:
            self._turns.discard(waiter, team)
            # The slot was granted just as the client left.
            if not waiter.cancelled() and not waiter.exception():
                self._release(team)
            raise

    def _release(self, team: str) -> None:
        """Hand the slot straight to the next waiter, so that no new request can jump ahead."""
        self._count(team, -1)
        if self._waiting_since and self.at_engine < self._limit_for_teams:
            self._grant_next()
        if self.spare.waiting:
            self._fill_slots()

    def _release_spare(self, request: SpareRequest) -> None:
        self.spare.release(request)
        self._fill_slots()

    def _fill_slots(self) -> None:
        while self._waiting_since and self._has_room(self._limit_for_teams):
            self._grant_next()
        if self.spare.waiting and not self._waiting_since and self._has_room(math.inf):
            self.spare.fill(self._live)

    @property
    def _live(self) -> int:
        return self.at_engine - len(self.spare.running) + self.waiting

    def _count_spare(self, change: int) -> None:
        self.at_engine += change

    def _grant_next(self) -> None:
        while self._waiting_since:
            waiter, team = self._turns.pop(time.monotonic())
            if not waiter.cancelled():
                self._count(team, 1)
                waiter.set_result(None)
                return

    def _has_room(self, limit: float) -> bool:
        if not self.at_engine:
            self.busy_since = time.monotonic()
        return self.at_engine < limit and not self._is_held

    def _count(self, team: str, change: int) -> None:
        self.at_engine += change
        self._turns.count_slots(team, change, time.monotonic())


class Queues:
    """This holds one queue for each concurrency limit. A route's `parallel` key chooses one."""

    def __init__(self, max_concurrency: int | None, shares: Shares) -> None:
        usual = RequestQueue(max_concurrency, shares)
        self._by_parallel = {
            None: usual,
            False: usual if max_concurrency == 1 else RequestQueue(1, shares),
            True: RequestQueue(None, shares),
        }
        self.all = tuple(dict.fromkeys(self._by_parallel.values()))
        self.set_engine_slots = usual.set_engine_slots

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

    def set_spare_slots(self, slots: EngineSlots) -> None:
        """Bound parallel routes too: a `worker.py` has its engine's work on those."""
        for queue in self.all:
            queue.set_spare_slots(slots)

    def stop_a_spare_request(self) -> bool:
        return any(queue.spare.stop_one() for queue in self.all)

    def refuse_all(self, error: Callable[[], Exception]) -> None:
        for queue in self.all:
            queue.refuse_all(error)
