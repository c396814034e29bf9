"""One job's way from its file to the engine. It is tried again only if it surely did not start."""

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
from workergate.jobs.records import End, StoredReply
from workergate.payloads.bounded_json import split_object
from workergate.payloads.error_text import error_text
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.runtime.logs import LogLimiter
from workergate.runtime.tasks import Tasks
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.queue import RequestQueue
from workergate_proxy.engine.control import EngineControlClient
from workergate_proxy.engine.exchange import ExchangeResult, Onward, RelayedRequest
from workergate_proxy.jobs.result import ResultWriter
from workergate_proxy.jobs.shelf import Held, Shelf
from workergate_proxy.metering.meter import Meter
from workergate_proxy.metering.request_cost import RequestCost
from workergate_proxy.steps import Steps
from workergate_proxy.tickets.envelope import team_in
from workergate_proxy.tickets.permissions import Permissions

_log_limiter = LogLimiter(logging.getLogger(__name__))

_NOT_STARTED = {429, 503}
_MOST_REFUSALS = 30  # a second apart, which gives the health probes time to find the engine away
_LONGEST_ERROR = 500
_PROGRESS_IS_FRESH_S = 1
_PROGRESS_PATIENCE_S = 2


class Means(NamedTuple):
    """The parts of the proxy that jobs use."""

    shelf: Shelf
    body_budget: BodyBudget
    steps: Steps
    meter: Meter
    journal: Journal
    engine_control: EngineControlClient
    tasks: Tasks
    permissions: Permissions


def failure(error: str, reply: StoredReply | None = None) -> End:
    return End("failed", time.time(), error[:_LONGEST_ERROR], reply)


class Attempt:
    """Its `task` gives the job's end, or None if the job is to be queued again."""

    def __init__(
        self,
        means: Means,
        held: Held,
        route: LoadedRoute,
        queue: RequestQueue,
        *,
        may_run: Callable[[], bool],
        on_start: Callable[[], None],
        end_early: Callable[[End], object],
    ) -> None:
        self.held = held
        self.tab: RequestCost | None = None
        self.ending = ExchangeResult(Outcome.ERROR)
        self.started_at = 0.0  # monotonic
        self._means = means
        self._route = route
        self._queue = queue
        self._may_run = may_run
        self._on_start = on_start
        self._request: EngineRequest | None = None
        self._team = ""
        self._result = ResultWriter(
            means.shelf.folder.result_path(held.job.id),
            held.job.entry.request_idx,
            means.tasks,
            lambda size: not held.is_over and means.shelf.grow(held, size),
            lambda why: end_early(failure(why)),
        )
        self._progress: asyncio.Task[dict[str, Any] | None] | None = None
        self._progress_at = 0.0
        self.task = means.tasks.start(self._run())

    async def progress(self) -> dict[str, Any] | None:
        """However many clients ask, the engine is asked at most once a second."""
        if not (self._request and self._route.spec.progress):
            return {"events": self._result.events} if self._result.events else None
        now, last = time.monotonic(), self._progress
        if last is None or (last.done() and now - self._progress_at > _PROGRESS_IS_FRESH_S):
            last = self._progress = self._means.tasks.start(self._ask_progress(self._request))
            self._progress_at = now
        return await asyncio.shield(last)

    async def _ask_progress(self, request: EngineRequest) -> dict[str, Any] | None:
        asking = self._route.progress(request, self._means.engine_control.ask)
        try:
            return await asyncio.wait_for(asking, _PROGRESS_PATIENCE_S)
        except PayloadError:
            _log_limiter.warn("progress", f"{self._route.path}: the progress hook failed")
        except (UpstreamError, asyncio.TimeoutError):
            pass
        return None

    async def _run(self) -> End | None:
        with self._means.body_budget.reserve() as reservation:
            try:
                request = await self._prepare(reservation)
                if request is None or not await self._take_turn(request):
                    return None
                return await self._exchange(request)
            except HttpError as refusal:
                return failure(str(refusal))
            except OSError as error:
                return failure(f"the job's file cannot be used: {error.strerror}")
            finally:
                self._request = None

    async def _prepare(self, reservation: Reservation) -> EngineRequest | None:
        """Again, because what the hooks made of it at its submission cannot be stored."""
        means, size = self._means, self.held.size
        if not reservation.keep(size):
            return None
        stored = await asyncio.to_thread(means.shelf.folder.request_of, self.held.job.id)
        try:
            fields = split_object(stored)
            path, payload = msgspec.json.decode(fields["route"], type=str), fields["payload"]
            self._team = team_in(fields["auth_data"])
        except (ValueError, KeyError, RecursionError):
            raise OSError(0, "it is damaged") from None
        request = await means.steps.prepare(self._route, payload, stored, reservation, path)
        if isinstance(request, HttpError):
            return None
        return (
            request
            if reservation.keep(request.keeps_original * size + request.copied_bytes)
            else None
        )

    async def _take_turn(self, request: EngineRequest) -> bool:
        """True once it has its place at the engine, and is on disk as running."""
        means, job, queue = self._means, self.held.job, self._queue
        if tab := means.meter.weigh(self._route, request):
            self.tab = tab
            means.journal.reweigh(job.entry, tab.workload)
            means.meter.open(tab, job.entry, time.monotonic())
        try:
            if not queue.take_if_free():
                await queue.wait(self.held.arrived_at)
        except HttpError:  # the engine has failed, and may come back
            return False
        with contextlib.ExitStack() as unless_it_runs:
            unless_it_runs.callback(queue.release)
            if not self._may_run():
                return False
            await asyncio.to_thread(means.shelf.folder.mark_running, job.id)
            unless_it_runs.pop_all()
        return True

    async def _exchange(self, request: EngineRequest) -> End | None:
        means, job, result = self._means, self.held.job, self._result
        self._request, self.started_at, job.started_at = request, time.monotonic(), time.time()
        self._on_start()
        watch = means.permissions.reply_watcher(job.route, self._team)
        onward = Onward(self._route.engine_path, watch=watch)
        exchange = means.steps.exchange(self._route, request, self.tab, self._queue, result, onward)
        self.ending = ending = await exchange
        reply = result.reply
        # The user's code may refuse after the work is done. Behind a hosted file, nobody can tell.
        statuses = {ending.engine_status, reply and reply.status}
        is_refused = statuses <= _NOT_STARTED and not isinstance(request, RelayedRequest)
        self.held.refusals += is_refused
        if ending.unsent or (is_refused and self.held.refusals < _MOST_REFUSALS):
            await asyncio.to_thread(means.shelf.folder.mark_queued, job.id)
            means.shelf.grow(self.held, -reply.size if reply else 0)
            job.started_at = None
            return None
        if reply is None:
            return failure(str(ending.refusal or "the engine broke off its reply"))
        if ending.outcome is Outcome.SERVED:
            return End("succeeded", time.time(), None, reply)
        if reply.status < 300 and result.events:
            return failure("the engine's stream holds an error; see the result", reply)
        said = error_text(result.beginning)[0]
        return failure(f"the engine answered {reply.status}: {said}", reply)
