"""A run of a job takes the gateway's ordinary path, as a request of its team."""

import asyncio
import contextlib
import re
import time
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.drain import Drain
from workergate.http.errors import DO_NOT_REPEAT, Cause, HttpError
from workergate.http.tracing import Tracing
from workergate.jobs.link import JobLink
from workergate.jobs.messages import (
    Admission,
    Destination,
    NotStarted,
    Report,
    Run,
    ServiceConfig,
    Start,
    encode_error,
)
from workergate.jobs.places import has_files, in_use_key
from workergate.runtime.service import run_until_first_ends
from workergate.vast.extensions import STARTED_HEADER
from workergate_router import attempt as results
from workergate_router.attempt import Attempt, Reason, Result
from workergate_router.errors import render_error
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker
from workergate_router.gateway.handler import Gateway
from workergate_router.gateway.parsing import RequestParser, read_body
from workergate_router.jobs.demand import StoredDemand
from workergate_router.queueing.lease import Lease
from workergate_router.queueing.queue import RequestQueue
from workergate_router.queueing.spare import SpareQueue
from workergate_router.request import MOST_MOVES, GatewayRequest, Spare
from workergate_router.state.shared import SharedState
from workergate_router.targets.sender import Sender
from workergate_router.targets.worker_errors import WorkerError
from workergate_router.teams.key_file import Key
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.model_access import choose_for, no_access
from workergate_router.teams.registry import TeamRegistry
from workergate_router.teams.team import Team

STOP_STEP_S = 1

_LOOK_FOR_JOBS_S, _REDIS_RETRY_S = 5, 0.25
_NEW_KEY_S = 120  # another router may learn of a new key this much earlier
_LAST_DELIVERIES_S = 10
_PLAIN_PATH = re.compile(r"[^\x00-\x20\x7f?#]+")  # it goes into a request's first line
_USUAL_SLOTS = 32  # of a worker that does not say


class JobRuns:
    def __init__(
        self,
        *,
        config: ServiceConfig,
        shared: SharedState,
        keys: KeyRegistry,
        teams: TeamRegistry,
        fleet: Fleet,
        body_budget: BodyBudget,
        parser: RequestParser,
        gateway: Gateway,
        queue: RequestQueue,
        spare_queue: SpareQueue,
        sender: Sender,
        tracing: Tracing,
    ) -> None:
        self.link = JobLink(config, self._serve, self._on_report, _render_error, self._admit_line)
        self.demand = StoredDemand(fleet)
        self._queue = queue
        self._spare_queue = spare_queue
        self._shared = shared
        self._keys = keys
        self._teams = teams
        self._fleet = fleet
        self._body_budget = body_budget
        self._parser = parser
        self._gateway = gateway
        self._sender = sender
        self._tracing = tracing
        self._open: dict[str, _Handshake] = {}  # by the run's id
        self._slots: dict[str, tuple[int, int]] = {}  # by model: the second, and the count then

    async def run(self) -> None:
        await run_until_first_ends(
            self.link.run(), self._spare_queue.run(), self._start_if_jobs_exist()
        )

    def queued_jobs(self) -> Iterator[tuple[str, int]]:
        waiting = (each.run for each in self._open.values() if each.worker is None)
        return self.demand.jobs(run for run in waiting if not run.batch)

    def admit(self, team: Team, route: str, model: str | None) -> Admission:
        """Return the lane for a job or a line, or raise HttpError if no worker would take it."""
        if not (_PLAIN_PATH.fullmatch(route) and self._gateway.handles(route)):
            raise HttpError(404, f"no worker serves {route:.100}")
        catalog = self._fleet.catalog
        # A route that no worker has named gets no lane of its own, or clients could invent many.
        group = route if route in catalog.paths else ""
        return Admission(group=group, model=choose_for(team, catalog, route, model).model)

    def lease(self, request: GatewayRequest) -> Lease:
        return (self._spare_queue if request.spare else self._queue).lease(request)

    async def stop(self, drain: Drain) -> None:
        """Store the last replies and deliver what time allows, once no run is open any more."""
        link, storing_s = self.link, max(drain.seconds_left, 0)
        await link.tell("finish-runs", storing_s, timeout_s=storing_s + STOP_STEP_S)
        # A job that is cut goes back to the queue, unless that was its last attempt.
        cause = "the job's router stopped while the job was running"
        await link.tell("interrupt", cause, timeout_s=STOP_STEP_S)
        deliveries_s = min(max(drain.seconds_left, 0), _LAST_DELIVERIES_S)
        await link.tell("finish-deliveries", deliveries_s, timeout_s=deliveries_s + STOP_STEP_S)

    async def progress(self, run_id: str, worker_id: int | None) -> dict[str, Any] | None:
        if worker_id is None:
            return None
        own = self._open.get(run_id)  # a worker on Vast is known only to the router that uses it
        worker = own.worker if own else self._fleet.find(worker_id, time.monotonic())
        return await self._sender.ask_progress(worker, run_id) if worker else None

    def key_of(self, run: Run) -> Key:
        """Return any key of the job's team. Raise HttpError to fail the job, or to let it wait."""
        if key := self._keys.by_team.get(run.team):
            return key
        if run.team not in self._keys.seen_teams and time.time() < run.created_at + _NEW_KEY_S:
            raise HttpError(Cause.NOT_READY, "this router does not know the job's team yet")
        raise HttpError(401, "the last API key of the job's team has been removed")

    def start_of(self, run: Run, request: GatewayRequest, attempt: Attempt) -> Start:
        """Check the job's permissions once more, because it may have waited for long."""
        if not (team := self._teams.of(self.key_of(run))).may_use(attempt.model):
            raise no_access(team)
        return Start(
            run=run.id,
            slots=self._count_slots(request, attempt),
            is_repeatable=request.is_repeatable(attempt.route),
            worker=attempt.worker.id if attempt.route.has_progress else None,
        )

    def _on_report(self, report: Report) -> None:
        if report.status:
            self.demand.on_status(report.status)

    def _admit_line(self, line: Destination) -> Admission:
        key = self._keys.by_team.get(line.team)
        team = self._teams.of(key) if key else self._teams.named(line.team)
        return self.admit(team, line.route, line.model)

    async def _start_if_jobs_exist(self) -> None:
        """Start the service if jobs are stored, which another router may have taken."""
        link, config = self.link, self.link.config
        # Only the service can look into a bucket, which may hold jobs that Redis has lost.
        if config.storage.startswith("s3://") or await asyncio.to_thread(has_files, config):
            link.want()
        while not link.is_wanted:
            pause_s = _REDIS_RETRY_S
            with contextlib.suppress(*REDIS_ERRORS):
                if not self._shared.problem and await self._shared.redis.exists(in_use_key(config)):
                    link.want()
                pause_s = _LOOK_FOR_JOBS_S
            await asyncio.sleep(pause_s)
        await asyncio.Future()

    async def _serve(self, run: Run, context: RequestContext) -> web.StreamResponse:
        key, path = self.key_of(run), context.request.path
        context.set_trace(self._tracing.of(context.request))
        record = self._gateway.record(context, key.name)
        handshake = self._open[run.id] = _Handshake(self, run, context)
        try:
            with record, self._body_budget.reserve() as memory:
                body = await read_body(context.request, memory)
                request = self._parser.request(key, self._teams.of(key), path, body)
                await self._gateway.forward(self._for_job(request, run), context, record, handshake)
        except HttpError as error:
            if handshake.has_started:  # the job's attempts say whether it may be repeated
                headers = (error.headers or {}).items()
                error.headers = {name: text for name, text in headers if name not in DO_NOT_REPEAT}
            elif self._teams.of(key).has_limit and _is_limit(error):
                self.demand.record_limit(key.name)
            raise
        finally:
            del self._open[run.id]
        return context.response

    def _for_job(self, request: GatewayRequest, run: Run) -> GatewayRequest:
        """Keep the job with the model that it was submitted for, and within its attempts."""
        payload, catalog = request.payload, self._fleet.catalog
        # A worker had the route when the job was submitted, but this router may never have seen it.
        is_awaited = run.model in catalog.awaited_models
        if run.group and run.group not in catalog.paths and not is_awaited:
            raise HttpError(Cause.NOT_READY, f"no worker serves {run.group} at present")
        if run.model in catalog.base_models:
            if payload.model not in catalog.base_models:  # the one that it names may have joined
                payload = replace(payload, model=run.model)
        elif run.model and run.model == payload.model:  # the only model left would take any name
            raise HttpError(Cause.NOT_READY, f"no worker has {run.model} at present")
        max_moves = min(run.attempts_left - 1, MOST_MOVES)
        spare = Spare(self.demand.backlog_of(run)) if run.batch else None
        return replace(request, payload=payload, max_moves=max_moves, spare=spare)

    def _count_slots(self, request: GatewayRequest, attempt: Attempt) -> int:
        fleet, now, model = self._fleet, time.monotonic(), self.demand.base_model(attempt.model)
        second, count = self._slots.get(model, (0, 0))
        if second != int(now):
            workers: list[Worker] = [
                each for each in fleet.workers(now) if each.ready and fleet.model_of(each) == model
            ]
            workers += request.overflow.endpoint.workers.values() if request.overflow else ()
            count = sum(map(_slots_of, workers))
            self._slots[model] = int(now), count
        return count


class _Handshake:
    """This tells the job service of each of the gateway's attempts, so that it counts them all."""

    def __init__(self, runs: JobRuns, run: Run, context: RequestContext) -> None:
        self.run = run
        self.worker: Worker | None = None  # while one has the request
        self.has_started = False
        self._runs = runs
        self._context = context

    def lease(self, request: GatewayRequest) -> Lease:
        return self._runs.lease(request)

    async def before_attempt(self, request: GatewayRequest, attempt: Attempt) -> None:
        await self._runs.link.start(self._runs.start_of(self.run, request, attempt))
        self.worker = attempt.worker

    async def after_attempt(self, result: Result) -> None:
        self.worker = None
        if isinstance(result, results.NotStarted):
            engine_refused = result.reason is Reason.ENGINE_REFUSED
            await self._runs.link.take_back(NotStarted(self.run.id, engine_refused))
        else:
            self.has_started, self._context.own_headers[STARTED_HEADER] = True, "1"


def _slots_of(worker: Worker) -> int:
    return worker.offer.concurrency or max(worker.offer.spare_slots, _USUAL_SLOTS)


def _is_limit(error: HttpError) -> bool:
    return error.status == 429 and not (error.cause or isinstance(error, WorkerError))


def _render_error(error: HttpError, context: RequestContext) -> web.Response:
    """An engine's error is the job's result. Any other is only the cause of its failure."""
    if isinstance(error, WorkerError) and error.is_from_engine:
        return render_error(error, context)
    return encode_error(error)
