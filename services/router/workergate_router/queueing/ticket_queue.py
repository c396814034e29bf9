"""Requests wait here for a ticket from one of Vast's endpoints.

Vast rents workers for the requests that ask it, so each waiting request has a query that is
repeated. But a ticket goes to the request whose turn it is, whichever query has won it. The two
then swap their queries, so Vast still sees one for each request.
"""

import asyncio
import contextlib
import itertools
import random
import time
from collections.abc import Iterable

from workergate.http.errors import HttpError
from workergate.runtime.tasks import BackgroundTasks
from workergate.vast.client import ControlPlaneError
from workergate_router.errors import RETRY_SOON
from workergate_router.queueing.fair_share import Clock, Flow, Lane
from workergate_router.queueing.lease import Lease
from workergate_router.scheduling.estimate import ticket_cost
from workergate_router.scheduling.scheduler import Scheduler, rented_pin
from workergate_router.targets.vast import Grant, Query, TicketSource, WrongSetupError

_FIRST_PAUSE_S, _USUAL_PAUSE_S = 0.05, 1.6
# A long queue asks less often, but before Vast forgets a request, which takes a minute.
_QUERIES_PER_S, _LONGEST_PAUSE_S = 20, 25
_OTHER_WORKER_S = 1  # a request waits this long for another worker than the one that has failed it


class _Waiter:
    __slots__ = ("flow", "lease", "poll", "since", "woken")
    poll: "_Poll"

    def __init__(self, lease: Lease, woken: "asyncio.Future[None]", flow: Flow) -> None:
        self.lease, self.woken, self.flow, self.since = lease, woken, flow, time.monotonic()

    def takes(self, grant: Grant) -> bool:
        if self.woken.done():  # it stays in the lane until its own task runs
            return False
        now, retries = time.monotonic(), self.lease.request.retries
        pinned = rented_pin(self.lease.request)  # it goes there, whichever worker a ticket names
        if pinned and not (pinned.takes_requests(now) or pinned.is_unreachable):
            return False
        has_failed_it = grant.worker.id in (retries.avoided, *retries.excluded)
        return not has_failed_it or now - self.since > _OTHER_WORKER_S


class _Poll:
    """A poll repeats one query, on behalf of the waiter that has it now."""

    __slots__ = ("query", "task", "waiter")
    task: "asyncio.Task[None]"

    def __init__(self, query: Query, waiter: _Waiter) -> None:
        self.query, self.waiter = query, waiter


class TicketQueue:
    def __init__(
        self, source: TicketSource, scheduler: Scheduler, tasks: BackgroundTasks, patience_s: float
    ) -> None:
        """`patience_s` is how long a request waits while Vast itself does not answer."""
        self.source = source
        self._scheduler = scheduler
        self._tasks = tasks
        self._patience_s = patience_s
        self._clock = Clock()
        self._flows: dict[str, Flow] = {}
        self._lane: Lane[_Waiter] = Lane()
        self._waiters: dict[Lease, _Waiter] = {}
        self._pauses: dict[asyncio.Event, None] = {}  # of the polls, the oldest first

    def __len__(self) -> int:
        return len(self._waiters)

    def flows(self) -> Iterable[Flow]:
        return self._flows.values()

    def add(self, lease: Lease, woken: "asyncio.Future[None]") -> None:
        """Ask until `discard`. `woken` gets its result when the lease has a worker."""
        request = lease.request
        assert request.overflow
        if (flow := self._flows.get(team := request.team.name)) is None:
            flow = self._flows[team] = Flow(team, self._clock)
        waiter = self._waiters[lease] = _Waiter(lease, woken, flow)
        self._lane.add(flow, request.request_idx, waiter)
        cost = ticket_cost(request.path, request.payload, self.source.endpoint.latest)
        waiter.poll = _Poll(Query(cost, request.overflow.request_idx), waiter)
        waiter.poll.task = self._tasks.start(self._repeat(waiter.poll))

    def discard(self, lease: Lease) -> None:
        if waiter := self._waiters.pop(lease, None):
            assert lease.request.overflow
            lease.request.overflow.request_idx = waiter.poll.query.request_idx
            self._lane.remove(waiter.flow, lease.request.request_idx)
            waiter.poll.task.cancel()

    async def _repeat(self, poll: _Poll) -> None:
        answered_at = time.monotonic()
        for tries in itertools.count():
            if not self._is_wanted(poll):  # before Python 3.12, `wait_for` can lose a cancellation
                return
            try:
                grant = await self.source.ask(poll.query)
                if grant and self._is_wanted(poll) and self._hand_over(poll, grant):
                    return
                answered_at = time.monotonic()
            except WrongSetupError:
                self._give_up(poll.waiter)
            except ControlPlaneError as error:
                if error.status in (200, 429):  # Vast is there, and may yet have a worker
                    answered_at = time.monotonic()
                elif time.monotonic() - answered_at > self._patience_s:
                    self._give_up(poll.waiter)
            await self._pause(tries)

    def _is_wanted(self, poll: _Poll) -> bool:
        return self._waiters.get(poll.waiter.lease) is poll.waiter

    async def _pause(self, tries: int) -> None:
        longest_s = min(max(len(self) / _QUERIES_PER_S, _USUAL_PAUSE_S), _LONGEST_PAUSE_S)
        pause_s = min(_FIRST_PAUSE_S * 2 ** min(tries, 10), longest_s) * random.uniform(0.5, 1)
        self._pauses[ended := asyncio.Event()] = None
        try:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(ended.wait(), pause_s)
        finally:
            self._pauses.pop(ended, None)

    def _hand_over(self, poll: _Poll, grant: Grant) -> bool:
        """Give a ticket to the first request that takes it, and return whether one has."""
        own = poll.waiter
        served = next((each for each in (self._lane.first(), own) if each.takes(grant)), None)
        if served is None:
            return False
        own.poll, served.poll = served.poll, poll
        own.poll.waiter, poll.waiter = own, served
        lease = served.lease
        lease.grant(self._scheduler.begin_rented(lease.request, *grant), served.flow)
        served.woken.set_result(None)
        self.discard(lease)
        # Vast has room again, so each ticket ends two pauses.
        for ended in list(itertools.islice(self._pauses, 2)):
            ended.set()
            del self._pauses[ended]
        return True

    def _give_up(self, waiter: _Waiter) -> None:
        """Fail a request that Vast cannot be asked for, unless an own worker may yet take it."""
        request = waiter.lease.request
        if not (waiter.woken.done() or self._scheduler.has_working_worker(request)):
            endpoint = self.source.endpoint
            hidden = f"Vast cannot be asked for {endpoint.model}; the router's log has the cause"
            message = endpoint.problem if request.key.is_operator else hidden
            waiter.woken.set_exception(HttpError(503, message, RETRY_SOON))
