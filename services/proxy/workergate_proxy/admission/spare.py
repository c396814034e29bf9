"""Spare requests fill the slots that live ones leave, and get out of their way.

One that can be stopped takes any free slot. One that cannot leaves room for live requests.
"""

import asyncio
import math
import time
from collections.abc import Callable
from typing import NamedTuple

from workergate.http.errors import Cause, HttpError
from workergate.vast.extensions import SpareTerms

_LONGEST_WAIT_S = 10  # after this, the request had better try another worker
# A peak is kept for up to twice this. A slow engine needs that long to see dozens of requests.
_PEAK_LASTS_S = 60
_SLOTS_FOR_ONE_KEPT_FREE = 10


class EngineSlots(NamedTuple):
    estimated: float = math.inf
    proven: float = math.inf  # a request within these is sure to start at once

    @property
    def offered(self) -> int:
        """Return how many slots the worker reports to the router.

        The router keeps one single-slot worker free, so it must not hear of an unproven second.
        """
        return int(self.estimated) if self.proven > 1 else 1


def leaves_room(slots: float, unstoppable: int, live: int, live_peak: int) -> bool:
    """Return whether one more request that cannot be stopped leaves enough for live ones."""
    kept_free = max(slots // _SLOTS_FOR_ONE_KEPT_FREE, 1) if 1 < slots < math.inf else 0
    return unstoppable + max(live + kept_free, live_peak) < slots


class SpareRequest:
    def __init__(self, terms: SpareTerms, has_begun_reply: Callable[[], bool]) -> None:
        """Create this in the request's own task, which is cancelled to stop it."""
        self.terms = terms
        self.gave_way = False
        self._has_begun_reply = has_begun_reply
        self._task = asyncio.current_task()

    def give_way(self) -> bool:
        """Stop the request if it may be stopped, and return whether it is."""
        if self.gave_way or not self.terms.stoppable or self._has_begun_reply():
            return False
        assert self._task
        self.gave_way = self._task.cancel()
        return self.gave_way


class SpareSlots:
    """This holds one queue's spare requests. Its methods take the number of live requests."""

    def __init__(self, count_slot: Callable[[int], None]) -> None:
        self.slots = EngineSlots()
        self.running: dict[SpareRequest, None] = {}  # the oldest first
        self.waiting: dict[SpareRequest, asyncio.Future[None]] = {}
        self._count_slot = count_slot
        self._peak = self._earlier_peak = 0  # of live requests, in this period and the one before
        self._period_began_at = time.monotonic()

    async def wait(self, request: SpareRequest, fill: Callable[[], None]) -> None:
        """Wait until the request is running, or raise HttpError. Call `release` in either case."""
        self.waiting[request] = granted = asyncio.get_running_loop().create_future()
        fill()
        if not granted.done():
            await asyncio.wait([granted], timeout=_LONGEST_WAIT_S)
        if not granted.done():
            raise HttpError(Cause.NO_SPARE_TIME, "the engine has no slot to spare")
        granted.result()

    def release(self, request: SpareRequest) -> None:
        self.waiting.pop(request, None)
        if request in self.running:
            del self.running[request]
            self._count_slot(-1)

    def refuse_waiting(self, error: Callable[[], Exception]) -> None:
        while self.waiting:
            self.waiting.popitem()[1].set_exception(error())

    def fill(self, live: int) -> None:
        """Start the waiting requests that fit."""
        peak = max(self._peak, self._earlier_peak)
        # An estimate is tested by going past what is proven, which only a quiet engine may do.
        slots = self.slots.proven if peak else self.slots.estimated
        for request in sorted(self.waiting, key=lambda each: not each.terms.due):
            if live + len(self.running) >= slots:
                return
            unstoppable = sum(not each.terms.stoppable for each in self.running)
            # Without this, live requests could keep a small engine from a batch for good.
            is_starved = request.terms.due and not self.running
            has_room = leaves_room(self.slots.proven, unstoppable, live, peak)
            if request.terms.stoppable or is_starved or has_room:
                self.running[request] = None
                self._count_slot(1)
                self.waiting.pop(request).set_result(None)

    def make_room(self, live: int) -> None:
        """Stop as many requests as are in the way of the live ones."""
        self._peak = max(self._peak, live)
        if not self.running:
            return
        excess = live + sum(not each.gave_way for each in self.running) - self.slots.proven
        while excess > 0 and self.stop_one():
            excess -= 1

    def stop_one(self) -> bool:
        """Stop the request that has done the least. Return False if none can be stopped."""
        return any(request.give_way() for request in reversed(self.running))

    def age_peak(self, live: int) -> None:
        """Forget old peaks, but not the requests that are still open. Call this often."""
        if (now := time.monotonic()) - self._period_began_at >= _PEAK_LASTS_S:
            self._earlier_peak, self._peak, self._period_began_at = self._peak, live, now
