"""A run of a job takes a request's steps: prepare, wait and send. It was admitted earlier."""

import asyncio
import contextlib
import time
import weakref
from collections.abc import Awaitable, Callable

from aiohttp import web
from msgspec import Raw

from workergate.bus.events import Outcome
from workergate.http.bodies import BodyBudget, Reservation, out_of_buffer
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError
from workergate.jobs.messages import Run, Start
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.queue import Queues, RequestQueue
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.backends.engine import EngineBackend
from workergate_proxy.backends.exchange import Forwarding
from workergate_proxy.jobs.accounts import JobAccounts, OpenJob
from workergate_proxy.jobs.health_check import HealthCheck
from workergate_proxy.metering.billing import Billing
from workergate_proxy.metering.tracking import Tracker
from workergate_proxy.tickets.permissions import Permissions

_WAIT_FOR_ENGINE_S = 30  # then the job service sends the job anew
_POLL_S, _BUSY_POLL_S = 0.1, 0.005
_USUAL_SLOTS = 32  # for an engine without a concurrency limit
_LARGE_SHARE = 1 / 256  # a payload is large if it takes more of the memory for bodies


class JobRuns:
    start: Callable[[Start], Awaitable[None]]  # the link's, which needs `serve` to be made

    def __init__(
        self,
        *,
        accounts: JobAccounts,
        body_budget: BodyBudget,
        backend: EngineBackend,
        readiness: Readiness,
        queues: Queues,
        journal: Journal,
        tracker: Tracker,
        billing: Billing,
        permissions: Permissions,
        health_check: HealthCheck,
        hosts_a_file: bool,
    ) -> None:
        self._accounts = accounts
        self._body_budget = body_budget
        self._backend = backend
        self._readiness = readiness
        self._queues = queues
        self._journal = journal
        self._tracker = tracker
        self._billing = billing
        self._permissions = permissions
        self._health_check = health_check
        self._hosts_a_file = hosts_a_file
        self._waiting: dict[OpenJob, RequestQueue] = {}
        self._large_turns: weakref.WeakValueDictionary[tuple[str, str], asyncio.Lock] = (
            weakref.WeakValueDictionary()
        )

    @property
    def may_run(self) -> bool:
        return self._readiness.engine_is_ready and bool(self._backend.routes)

    def group_of(self, route: LoadedRoute) -> str:
        """Name the route's queue, so that the jobs of one queue never wait for another's."""
        return str(list(self._queues.all).index(self._queues.for_route(route.spec)))

    def requests_before(self, route: LoadedRoute, created_at: float) -> int:
        """Count the ordinary requests that have waited since before a job was submitted."""
        queue, moment = (
            self._queues.for_route(route.spec),
            time.monotonic() - time.time() + created_at,
        )
        jobs = (job for job, its in self._waiting.items() if its is queue)
        return max(queue.waiting_before(moment) - sum(job.arrived_at < moment for job in jobs), 0)

    async def prepare(
        self, route: LoadedRoute, path: str, payload: Raw, ticket: bytes, reservation: Reservation
    ) -> EngineRequest | HttpError:
        """Prepare a job, at its submission or for a run. What the hooks return cannot be stored."""
        envelope = b""
        if self._hosts_a_file:
            envelope = b'{"auth_data":%b,"payload":%b}' % (ticket or b"null", payload)
        return await self._backend.prepare(route, payload, envelope, reservation, path)

    async def serve(self, run: Run, context: RequestContext) -> web.StreamResponse:
        with contextlib.ExitStack() as until_it_has_a_slot:
            # A team's large jobs wait in memory one at a time, or they would take all of it.
            if run.size > _LARGE_SHARE * self._body_budget.max_kept:
                turn = self._large_turns.setdefault(
                    (run.team, context.request.path), asyncio.Lock()
                )
                await turn.acquire()
                until_it_has_a_slot.callback(turn.release)
            job = await self._occupy(run)
            try:
                with self._body_budget.reserve() as reservation:
                    return await self._serve(
                        job, run, reservation, context, until_it_has_a_slot.close
                    )
            finally:
                self._accounts.release(job)

    async def _occupy(self, run: Run) -> OpenJob:
        """Wait until the run's job may start, and mark it as busy."""
        deadline = time.monotonic() + _WAIT_FOR_ENGINE_S
        while not self._may_start() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_POLL_S)
        if (job := self._accounts.open.get(run.entry_id or 0)) is None:
            raise HttpError(500, "the worker's accounts no longer have the job")
        # A run can overtake the service's answer to the job's submission.
        while job.is_busy and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(_BUSY_POLL_S)
        if job.is_busy or job.final_state or not self._may_start():
            raise _not_now()
        self._accounts.occupy(job)
        return job

    def _may_start(self) -> bool:
        return self.may_run and not self._health_check.is_pending

    async def _serve(
        self,
        job: OpenJob,
        run: Run,
        reservation: Reservation,
        context: RequestContext,
        on_slot: Callable[[], None],
    ) -> web.StreamResponse:
        path, context.request_idx = context.request.path, job.entry.request_idx
        if (route := self._backend.find_route(path)) is None:
            raise HttpError(Cause.UNKNOWN_ROUTE, f"the worker no longer serves {path}")
        body = memoryview(await reservation.read(context.request))
        ticket, payload = bytes(body[: run.ticket_bytes]), Raw(body[run.ticket_bytes :])
        request = await self.prepare(route, path, payload, ticket, reservation)
        if isinstance(request, HttpError):
            raise request
        if not reservation.keep(
            request.refers_to_client_body * len(payload) + request.copied_bytes
        ):
            raise out_of_buffer()
        del body, payload

        if cost := self._tracker.meter.estimate(route, request):
            self._journal.update_workload(job.entry, cost.workload)
        tracked = self._tracker.track(route.path, job.entry, cost, job.arrived_at)
        job.tracked, job.result = tracked, None
        try:
            release_slot = await self._acquire_slot(job, run, route, on_slot)
            tracked.bill = self._billing.open(run.team, route, request, cost)
            observe = self._permissions.reply_observer(route.path, run.team)
            forwarding = Forwarding(
                route.engine_path, observe=observe, needs_usage=tracked.bill is not None
            )
            tracked.start(release_slot)
            with self._backend.jobs.following(run.id, route, request, forwarding, context):
                result = job.result = await self._backend.send(
                    route, request, context, forwarding, tracked.stop, tracked.reply_stats
                )
        finally:
            tracked.stop()
        if result.outcome is Outcome.ERROR:
            self._health_check.begin()
        if result.disconnected:
            raise asyncio.CancelledError
        if result.error:
            raise result.error
        return context.response

    async def _acquire_slot(
        self, job: OpenJob, run: Run, route: LoadedRoute, on_slot: Callable[[], None]
    ) -> Callable[[], None]:
        """Wait for a slot, and have the start stored. Return the function that frees the slot."""
        queue = self._waiting[job] = self._queues.for_route(route.spec)
        try:
            release_slot = await queue.acquire(run.team, job.arrived_at)
        finally:
            del self._waiting[job]
        on_slot()
        with contextlib.ExitStack() as unless_it_runs:
            unless_it_runs.callback(release_slot)
            if not self._may_start():
                raise _not_now()
            slots = queue.max_concurrency or max(self._tracker.meter.slots, _USUAL_SLOTS)
            await self.start(Start(run=run.id, slots=int(slots)))
            unless_it_runs.pop_all()
        return release_slot


def _not_now() -> HttpError:
    return HttpError(Cause.NOT_READY, "the job cannot start now")
