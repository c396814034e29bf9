"""Batches' lines wait here for spare time, which teams share fairly. No live request waits here.

Vast rents workers for the requests that ask it for a ticket. So a line asks only if its deadline
needs that, or now and then to keep one worker. The others go to workers that are already known.
"""

import asyncio
import collections
import time
from typing import TYPE_CHECKING, NoReturn

from workergate.http.errors import HttpError
from workergate_router.attempt import Attempt, Completed, NotStarted
from workergate_router.fleet.endpoint import Endpoint
from workergate_router.fleet.fleet import Fleet
from workergate_router.queueing.fair_share import Lane
from workergate_router.queueing.lanes import Lanes
from workergate_router.queueing.lease import Lease
from workergate_router.request import Backlog, GatewayRequest
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.scheduling.spare import SpareScheduler, gave_way, lenders_at

if TYPE_CHECKING:
    from workergate_router.queueing.overflow import VastEndpoints

_LOOK_S = 0.05  # looking this often spares each live request's end a call
_PATIENCE_S = 30  # then a line without any worker goes back, for another router may have one
_REMEMBERED_LINES = 200
_ASK_AGAIN_S = 1  # after a refusal
_TICKET_S = 2  # a line that asks Vast waits this long for its ticket, before it takes any worker
# A batch keeps its worker on Vast with one ticket, and a pause that is so long, or so many times
# the line's own time.
_KEEPING_PAUSE_S, _KEEPING_PAUSE_FACTOR = 10, 10


class _Waiter:
    __slots__ = ("asked_at", "lease", "since", "spare", "woken")

    def __init__(self, lease: Lease) -> None:
        assert lease.request.spare
        self.lease, self.spare, self.since = lease, lease.request.spare, time.monotonic()
        self.woken: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.asked_at: float | None = None  # for a ticket


class SpareQueue:
    def __init__(self, fleet: Fleet, scheduler: Scheduler, vast: "VastEndpoints | None") -> None:
        self._fleet = fleet
        self._scheduler = scheduler
        self._spare = SpareScheduler(fleet, scheduler)
        self._vast = vast
        self._lanes: Lanes[_Waiter] = Lanes(fleet.catalog)
        self._has_waiters = asyncio.Event()
        self._asking: dict[Lease, Endpoint] = {}  # until the line's attempt ends
        self._keep_at: dict[Endpoint, float] = {}
        self._sent_at: dict[Lease, float] = {}  # of the lines with a ticket

    async def run(self) -> NoReturn:
        while True:
            await self._has_waiters.wait()
            await asyncio.sleep(_LOOK_S)
            self._dispatch()
            self._mark_due(time.monotonic())
            if not self._lanes:
                self._has_waiters.clear()

    def lease(self, request: GatewayRequest) -> Lease:
        return Lease(self, request)

    def try_acquire(self, lease: Lease) -> bool:
        self._scheduler.model_and_pools(lease.request)  # only so that it can raise
        return False

    async def wait(self, lease: Lease) -> None:
        waiter, request = _Waiter(lease), lease.request
        waiter.spare.is_due, waiter.spare.has_ticket = False, True  # unless `_start` serves it
        self._lanes.add(waiter, request)
        self._has_waiters.set()
        try:
            self._dispatch()
            while not waiter.woken.done():
                await asyncio.wait([waiter.woken], timeout=_PATIENCE_S)
                is_hopeless = not (request.overflow or self._scheduler.has_working_worker(request))
                if is_hopeless and not waiter.woken.done():
                    raise self._scheduler.why_unavailable(request, time.monotonic())
            waiter.woken.result()
        finally:
            self._lanes.discard(waiter)
            if self._vast and waiter.asked_at is not None:
                self._vast.queue_of(request).discard(lease)
                if lease.attempt and waiter.spare.has_ticket:
                    self._sent_at[lease] = time.monotonic()
                else:
                    del self._asking[lease]

    def release(self, lease: Lease, attempt: Attempt) -> None:
        request, result, now = lease.request, lease.result, time.monotonic()
        assert request.spare
        if request.spare.has_ticket:
            is_refusal = isinstance(result, NotStarted)  # which must start no cooldown
            self._scheduler.release(request, attempt, None if is_refusal else result, now)
            pause_s = _KEEPING_PAUSE_FACTOR * (now - self._sent_at.pop(lease))
            self._keep_at[self._asking.pop(lease)] = now + max(pause_s, _KEEPING_PAUSE_S)
        else:
            self._spare.release(attempt, result, now)
        lease.flow.settle(lease.charge, lease.engine_s, request.team.share)
        backlog = request.spare.backlog
        kept = 0.5 if backlog.served > _REMEMBERED_LINES else 1
        slot_s = attempt.worker.slots.engine_s_per_slot(now) - attempt.engine_s_per_slot
        backlog.engine_s = kept * backlog.engine_s + (
            slot_s if gave_way(result) else lease.engine_s
        )
        backlog.served = kept * backlog.served + isinstance(result, Completed)
        self._dispatch()

    def _dispatch(self) -> None:
        now = time.monotonic()
        self._fleet.advance(now)
        self._lanes.follow(self._fleet.catalog)
        lanes = self._lanes.all()
        while lanes:
            lane = min(lanes, key=Lane.first_rank)
            waiter = lane.first()
            if was_served := waiter.woken.done() or self._start(waiter, now):
                self._lanes.discard(waiter)
            if not (was_served and lane):
                lanes.remove(lane)

    def _start(self, waiter: _Waiter, now: float) -> bool:
        awaits_ticket = waiter.asked_at is not None and now < waiter.asked_at + _TICKET_S
        try:
            attempt = self._spare.acquire(waiter.lease.request, now, rented=not awaits_ticket)
        except HttpError:  # a worker with its model may still join
            return False
        if attempt:
            waiter.spare.has_ticket = False
            waiter.lease.grant(attempt, self._lanes.flow_of(waiter))
            waiter.woken.set_result(None)
        return attempt is not None

    def _mark_due(self, now: float) -> None:
        """Mark as many lines as each batch is behind, and have those ask Vast that are to."""
        marked: collections.Counter[Backlog] = collections.Counter()
        for waiter, _ in self._lanes.items():
            request, spare = waiter.lease.request, waiter.spare
            if waiter.woken.done():
                continue
            marked[spare.backlog] += 1
            spare.is_due = marked[spare.backlog] <= spare.backlog.behind
            if not (self._vast and request.overflow) or waiter.asked_at is not None:
                continue
            if request.retries.refused_by and now < waiter.since + _ASK_AGAIN_S:
                continue
            if spare.is_due or self._must_keep_a_worker(request, request.overflow.endpoint, now):
                waiter.asked_at, self._asking[waiter.lease] = now, request.overflow.endpoint
                self._vast.queue_of(request).add(waiter.lease, waiter.woken)

    def _must_keep_a_worker(self, request: GatewayRequest, endpoint: Endpoint, now: float) -> bool:
        if endpoint in self._asking.values() or self._scheduler.has_working_worker(request):
            return False
        return now >= self._keep_at.get(endpoint, now) or not lenders_at(endpoint, now)
