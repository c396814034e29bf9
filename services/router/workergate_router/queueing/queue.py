"""The queue holds the requests that no worker can start yet, and gives out leases on workers."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from workergate.http.errors import Cause, HttpError
from workergate.settings import RouterSettings
from workergate_router.attempt import Attempt
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Pool
from workergate_router.queueing.fair_share import Flow, Lane
from workergate_router.queueing.lanes import Lanes
from workergate_router.queueing.lease import Lease
from workergate_router.queueing.room import WaitingRoom
from workergate_router.request import GatewayRequest
from workergate_router.scheduling.scheduler import Scheduler

if TYPE_CHECKING:
    from workergate_router.queueing.overflow import VastEndpoints

_SHORTEST_PATIENCE_S = 1
_LAST_TICKET_S = 3  # a stopping router gives Vast this long to take what no own worker can


class _Waiter:
    __slots__ = ("lease", "since", "timer", "waited_for_slot", "woken")
    timer: asyncio.TimerHandle
    waited_for_slot: bool  # at the last look, its workers were working and merely full

    def __init__(self, lease: Lease, woken: "asyncio.Future[None]") -> None:
        self.lease, self.woken, self.since = lease, woken, time.monotonic()


class RequestQueue:
    def __init__(
        self,
        settings: RouterSettings,
        fleet: Fleet,
        scheduler: Scheduler,
        has_several_teams: Callable[[], bool],
        vast: "VastEndpoints | None" = None,
    ) -> None:
        self._vast = vast
        self._patience_s = max(settings.gateway_retry_seconds, _SHORTEST_PATIENCE_S)
        self._fleet = fleet
        self._scheduler = scheduler
        self._has_several_teams = has_several_teams
        self._room = WaitingRoom(settings)
        self._loop = asyncio.get_running_loop()
        self._lanes: Lanes[_Waiter] = Lanes(fleet.catalog)
        self._wake_at = math.inf
        self._closed = asyncio.Event()

    def __len__(self) -> int:
        return len(self._lanes)

    def waiting(self) -> Iterator[tuple[str, float]]:
        """Yield each waiting request's base model and since when it waits."""
        return ((model, waiter.since) for waiter, model in self._lanes.items())

    def flows(self) -> Iterable[Flow]:
        return self._lanes.flows.values()

    def lease(self, request: GatewayRequest) -> Lease:
        return Lease(self, request)

    def try_acquire(self, lease: Lease) -> bool:
        """Acquire a worker at once if nobody waits. Raise HttpError if waiting is useless."""
        now = time.monotonic()
        self._fleet.advance(now)
        if self._lanes:
            self._scheduler.model_and_pools(lease.request)  # only so that it can raise
            return False
        return self._grant(lease, self._scheduler.acquire(lease.request, now))

    async def wait(self, lease: Lease) -> None:
        """Wait until the lease has a worker. At the deadline, it gets one for a final attempt."""
        # A stopping router asks Vast for no request that was refused, which might go on until cut.
        may_ask_vast = not lease.request.retries.refused_by and self._needs_vast(lease.request)
        if not self._closed.is_set() or may_ask_vast:
            await self._wait_in_lane(_Waiter(lease, self._loop.create_future()))
        if lease.attempt:
            return
        # A stopping router hands its requests to the workers' own queues, so that none is lost.
        if not self._closed.is_set() and self._scheduler.slot_deadline(lease.request) is not None:
            raise HttpError(Cause.QUEUE_TIME, "the workers are busy, and it has waited too long")
        self._grant(lease, self._scheduler.acquire_final(lease.request, time.monotonic()))

    def release(self, lease: Lease, attempt: Attempt) -> None:
        self._scheduler.release(lease.request, attempt, lease.result, time.monotonic())
        lease.flow.settle(lease.charge, lease.engine_s, lease.request.team.share)
        if self._lanes:
            self.dispatch(self._fleet.pools_of(attempt.worker.id))

    async def back_off(self, seconds: float) -> None:
        """Keep a request out of the queue for a time, unless the queue closes."""
        if seconds:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._closed.wait(), seconds)

    def dispatch(self, pools: Iterable[Pool] | None = None) -> None:
        """Give workers to waiting requests. Call this when these pools, or any, may have room."""
        if not self._lanes:
            return
        now = time.monotonic()
        self._fleet.advance(now)
        lanes = self._lanes.of(None if self._lanes.follow(self._fleet.catalog) else pools)
        while lanes:
            lane = min(lanes, key=Lane.first_rank)
            waiter = lane.first()
            is_first = not self._lanes.flow_of(waiter).running
            if was_served := waiter.woken.done() or self._acquire(waiter.lease, now, is_first):
                self._wake(waiter)
            if not (was_served and lane):
                lanes.remove(lane)
        if (wake_at := self._fleet.next_wake_at) < self._wake_at:
            self._wake_at = wake_at
            self._loop.call_later(wake_at - now + 0.001, self._on_cooldown_end)

    def close(self) -> None:
        """End every wait, now and in future, with a final attempt."""
        self._closed.set()
        for waiter, _ in list(self._lanes.items()):
            if self._needs_vast(waiter.lease.request):
                self._loop.call_later(_LAST_TICKET_S, self._wake, waiter)
            else:
                self._wake(waiter)

    def _needs_vast(self, request: GatewayRequest) -> bool:
        return bool(request.overflow) and not self._scheduler.has_working_worker(request)

    async def _wait_in_lane(self, waiter: _Waiter) -> None:
        request = waiter.lease.request
        team, body_bytes = request.team.name, len(request.payload.body)
        try:
            self.dispatch(self._lanes.add(waiter, request))
            if waiter.woken.done():
                return
            if self._has_several_teams():
                self._room.check(team, body_bytes)
            waiter.waited_for_slot = self._scheduler.slot_deadline(request) is not None
            last_call_at = waiter.since + _LAST_TICKET_S if self._closed.is_set() else math.inf
            self._look_again(waiter, min(request.deadline, last_call_at))
            self._room.count(team, body_bytes, 1)
            try:
                with self._asking_vast(waiter):
                    await waiter.woken
            finally:
                waiter.timer.cancel()
                self._room.count(team, body_bytes, -1)
        finally:
            self._wake(waiter)

    def _asking_vast(self, waiter: _Waiter) -> contextlib.AbstractContextManager[None]:
        request = waiter.lease.request
        if not (request.overflow and self._vast):
            return contextlib.nullcontext()
        own_wait_s = math.inf
        if self._scheduler.has_working_worker(request):
            # Other teams' requests may come first too, so this is the least that it waits.
            workers = sum(
                len(pool.ranks) for pool in self._scheduler.model_and_pools(request).pools
            )
            own_wait_s = self._lanes.flow_of(waiter).backlog_s / workers
        return self._vast.asking(waiter.lease, waiter.woken, own_wait_s)

    def _look_again(self, waiter: _Waiter, at: float) -> None:
        waiter.timer = self._loop.call_later(at - time.monotonic(), self._on_deadline, waiter)

    def _on_deadline(self, waiter: _Waiter) -> None:
        """Let a request wait on while its workers are merely full, until its `slot_deadline`.

        If they have been lost since the last look, it waits `_patience_s` once more for others.
        """
        now, until = time.monotonic(), self._scheduler.slot_deadline(waiter.lease.request)
        had_workers, waiter.waited_for_slot = waiter.waited_for_slot, until is not None
        if until is None:
            until = now + self._patience_s if had_workers else now
        if until > now:
            self._look_again(waiter, min(until, now + self._patience_s))
        else:
            self._wake(waiter)

    def _on_cooldown_end(self) -> None:
        self._wake_at = math.inf
        self.dispatch()

    def _acquire(self, lease: Lease, now: float, is_teams_first: bool) -> bool:
        try:
            attempt = self._scheduler.acquire(lease.request, now, is_teams_first=is_teams_first)
            return self._grant(lease, attempt)
        except HttpError:  # a worker with its model may still join
            return False

    def _grant(self, lease: Lease, attempt: Attempt | None) -> bool:
        if attempt is None:
            return False
        model = self._fleet.catalog.base_model(attempt.model)
        lease.grant(attempt, self._lanes.flow(model, lease.request.team.name))
        return True

    def _wake(self, waiter: _Waiter) -> None:
        """Take a waiter out of the queue, if it is still there, and end its wait."""
        self._lanes.discard(waiter)
        if not waiter.woken.done():
            waiter.woken.set_result(None)
