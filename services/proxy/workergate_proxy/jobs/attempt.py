"""An attempt takes one job from its file to the engine.

A job is tried again only if the engine certainly did not start it.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec

from workergate.bus.events import Outcome
from workergate.errors import PayloadError
from workergate.http.bodies import BodyBudget, Reservation
from workergate.http.errors import HttpError
from workergate.http.upstream import UpstreamError
from workergate.jobs.records import JobResult, StoredReply
from workergate.payloads.bounded_json import split_object
from workergate.payloads.error_text import error_text
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.runtime.logs import LogLimiter
from workergate.runtime.tasks import BackgroundTasks
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.queue import RequestQueue
from workergate_proxy.backends.engine import EngineBackend
from workergate_proxy.backends.exchange import ExchangeResult, Forwarding
from workergate_proxy.backends.host_client import RelayedRequest
from workergate_proxy.jobs.result import ResultWriter
from workergate_proxy.jobs.store import JobEntry, JobStore
from workergate_proxy.metering.billing import Billing
from workergate_proxy.metering.meter import Meter
from workergate_proxy.metering.tracking import TrackedRequest, Tracker
from workergate_proxy.tickets.envelope import team_of_ticket
from workergate_proxy.tickets.permissions import Permissions

_log_limiter = LogLimiter(logging.getLogger(__name__))

_NOT_STARTED_STATUSES = {429, 503}
# Tries are a second apart, so this gives the health probes time to notice a failed engine.
_MAX_REFUSALS = 30
_MAX_ERROR_CHARS = 500
_PROGRESS_CACHE_S = 1
_PROGRESS_TIMEOUT_S = 2


class Dependencies(NamedTuple):
    """These are the parts of the proxy that jobs use."""

    store: JobStore
    body_budget: BodyBudget
    backend: EngineBackend
    meter: Meter
    tracker: Tracker
    journal: Journal
    tasks: BackgroundTasks
    permissions: Permissions
    billing: Billing


def failure(error: str, reply: StoredReply | None = None) -> JobResult:
    return JobResult("failed", time.time(), error[:_MAX_ERROR_CHARS], reply)


class Attempt:
    """The attempt runs in `task`, which returns the job's end, or None to queue it again."""

    def __init__(
        self,
        deps: Dependencies,
        job_entry: JobEntry,
        route: LoadedRoute,
        queue: RequestQueue,
        *,
        may_run: Callable[[], bool],
        on_start: Callable[[], None],
        end_early: Callable[[JobResult], object],
    ) -> None:
        self.job_entry = job_entry
        self.tracked: TrackedRequest | None = None
        self.result = ExchangeResult(Outcome.ERROR)
        self._deps = deps
        self._route = route
        self._queue = queue
        self._may_run = may_run
        self._on_start = on_start
        self._request: EngineRequest | None = None
        self._team = ""
        self._writer = ResultWriter(
            deps.store.folder.result_path(job_entry.job.id),
            job_entry.job.entry.request_idx,
            deps.tasks,
            lambda size: not job_entry.is_over and deps.store.grow(job_entry, size),
            lambda why: end_early(failure(why)),
        )
        self._progress: asyncio.Task[dict[str, Any] | None] | None = None
        self._progress_at = 0.0
        self.task = deps.tasks.start(self._run())

    async def progress(self) -> dict[str, Any] | None:
        """Return the job's progress. The engine is asked at most once a second, for all clients."""
        if not (self._request and self._route.spec.progress):
            return {"events": self._writer.events} if self._writer.events else None
        now, last = time.monotonic(), self._progress
        if last is None or (last.done() and now - self._progress_at > _PROGRESS_CACHE_S):
            last = self._progress = self._deps.tasks.start(self._ask_progress(self._request))
            self._progress_at = now
        return await asyncio.shield(last)

    async def _ask_progress(self, request: EngineRequest) -> dict[str, Any] | None:
        asking = self._route.progress(request, self._deps.backend.control.ask)
        try:
            return await asyncio.wait_for(asking, _PROGRESS_TIMEOUT_S)
        except PayloadError:
            _log_limiter.warn("progress", f"{self._route.path}: the progress hook failed")
        except (UpstreamError, asyncio.TimeoutError):
            pass
        return None

    async def _run(self) -> JobResult | None:
        with self._deps.body_budget.reserve() as reservation:
            try:
                request = await self._prepare(reservation)
                if request is None or not await self._acquire_slot(request):
                    return None
                return await self._exchange(request)
            except HttpError as error:
                return failure(str(error))
            except OSError as error:
                return failure(f"the job's file cannot be used: {error.strerror}")
            finally:
                self._request = None

    async def _prepare(self, reservation: Reservation) -> EngineRequest | None:
        """Prepare the stored request, or return None if the worker has no capacity for it yet.

        The request was prepared at its submission too, but what the hooks return cannot be stored.
        """
        deps, size = self._deps, self.job_entry.size
        if not reservation.keep(size):
            return None
        stored = await asyncio.to_thread(deps.store.folder.request_of, self.job_entry.job.id)
        try:
            fields = split_object(stored)
            path, payload = msgspec.json.decode(fields["route"], type=str), fields["payload"]
            self._team = team_of_ticket(fields["auth_data"])
        except (ValueError, KeyError, RecursionError):
            raise OSError(0, "it is damaged") from None
        request = await deps.backend.prepare(self._route, payload, stored, reservation, path)
        if isinstance(request, HttpError):
            return None
        return (
            request
            if reservation.keep(request.refers_to_client_body * size + request.copied_bytes)
            else None
        )

    async def _acquire_slot(self, request: EngineRequest) -> bool:
        """Wait for a slot and mark the job as running on disk. Return False if it cannot run."""
        deps, job, queue = self._deps, self.job_entry.job, self._queue
        if cost := deps.meter.estimate(self._route, request):
            deps.journal.update_workload(job.entry, cost.workload)
        self.tracked = deps.tracker.track(job.route, job.entry, cost, self.job_entry.arrived_at)
        try:
            self._release_slot = await queue.acquire(self._team, self.job_entry.arrived_at)
        except HttpError:  # the engine has failed, and may come back
            return False
        with contextlib.ExitStack() as unless_it_runs:
            unless_it_runs.callback(self._release_slot)
            if not self._may_run():
                return False
            await asyncio.to_thread(deps.store.folder.mark_running, job.id)
            unless_it_runs.pop_all()
        return True

    async def _exchange(self, request: EngineRequest) -> JobResult | None:
        """Send the request, and return the job's end, or None if the engine did not start it."""
        deps, job, writer, tracked = self._deps, self.job_entry.job, self._writer, self.tracked
        assert tracked
        self._request, job.started_at = request, time.time()
        self._on_start()
        observe = deps.permissions.reply_observer(job.route, self._team)
        tracked.bill = deps.billing.open(self._team, self._route, request, tracked.cost)
        forwarding = Forwarding(
            self._route.engine_path, observe=observe, needs_usage=tracked.bill is not None
        )
        tracked.start(self._release_slot)
        self.result = result = await deps.backend.send(
            self._route,
            request,
            writer,
            forwarding,
            on_engine_free=tracked.stop,
            stats=tracked.reply_stats,
        )
        reply = writer.reply
        # Only the engine's own refusal proves that no work was done. A hook may refuse afterwards,
        # and when a hosted file answers, the two cannot be told apart.
        statuses = {result.engine_status, reply and reply.status}
        is_refused = statuses <= _NOT_STARTED_STATUSES and not isinstance(request, RelayedRequest)
        self.job_entry.refusals += is_refused
        if result.unsent or (is_refused and self.job_entry.refusals < _MAX_REFUSALS):
            await asyncio.to_thread(deps.store.folder.mark_queued, job.id)
            deps.store.grow(self.job_entry, -reply.size if reply else 0)
            job.started_at = None
            return None
        if reply is None:
            return failure(str(result.error or "the engine broke off its reply"))
        if result.outcome is Outcome.SERVED:
            return JobResult("succeeded", time.time(), None, reply)
        if reply.status < 300 and writer.events:
            return failure("the engine's stream holds an error; see the result", reply)
        message = error_text(writer.beginning)[0]
        return failure(f"the engine answered {reply.status}: {message}", reply)
