"""A run of a job takes the gateway's ordinary path, as a request of its team."""

import asyncio
import collections
import contextlib
import time
from collections.abc import Iterator
from typing import Any

from aiohttp import web
from msgspec.structs import replace

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.errors import DO_NOT_REPEAT, Cause, HttpError
from workergate.http.tracing import Tracing
from workergate.jobs.link import JobLink
from workergate.jobs.messages import NotStarted, Run, ServiceConfig, Start, encode_error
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
from workergate_router.request import MOST_MOVES, GatewayRequest
from workergate_router.state.shared import SharedState
from workergate_router.targets.sender import Sender
from workergate_router.targets.worker_errors import WorkerError
from workergate_router.teams.key_file import Key
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.model_access import no_access
from workergate_router.teams.registry import TeamRegistry

_LOOK_FOR_JOBS_S, _REDIS_RETRY_S = 5, 0.25
_NEW_KEY_S = 120  # another router may learn of a new key this much earlier
_LIMITED_FOR_S = 90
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
        sender: Sender,
        tracing: Tracing,
    ) -> None:
        self.link = JobLink(config, self._serve, render_error=_render_error)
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
        self._limited_at: dict[str, float] = {}  # when a team's limit last delayed a job
        self._slots: dict[str, tuple[int, int]] = {}  # by model: the second, and the count then

    async def run(self) -> None:
        await run_until_first_ends(self.link.run(), self._start_if_jobs_exist())

    def demand(self) -> Iterator[tuple[str, int]]:
        """Yield models, and how many of their queued jobs do not wait in the gateway as well.

        More workers would not help a team that its limits or a lack of room hold back.
        """
        waiting = (each.run for each in self._open.values() if each.worker is None)
        in_gateway = collections.Counter((run.team, run.model) for run in waiting)
        queued: collections.Counter[tuple[str, str]] = collections.Counter()
        for lane in self.link.status.lanes:
            queued[lane.team, lane.model] += 0 if lane.lacks_room else lane.queued
        for (team, model), count in (queued - in_gateway).items():
            is_limited = time.monotonic() < self._limited_at.get(team, -1e9) + _LIMITED_FOR_S
            yield self.base_model(model), 1 if is_limited else count

    def base_model(self, model: str) -> str:
        """A job has no model if none was known at its submission. It is then for the only one."""
        catalog = self._fleet.catalog
        bases = set(catalog.base_models.values())
        return bases.pop() if not model and len(bases) == 1 else catalog.base_model(model)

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
                self._limited_at[key.name] = time.monotonic()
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
            payload = replace(payload, model=run.model)
        elif run.model and run.model == payload.model:  # the only model left would take any name
            raise HttpError(Cause.NOT_READY, f"no worker has {run.model} at present")
        return replace(request, payload=payload, max_moves=min(run.attempts_left - 1, MOST_MOVES))

    def _count_slots(self, request: GatewayRequest, attempt: Attempt) -> int:
        fleet, now, model = self._fleet, time.monotonic(), self.base_model(attempt.model)
        second, count = self._slots.get(model, (0, 0))
        if second != int(now):
            workers: list[Worker] = [
                each for each in fleet.workers(now) if each.ready and fleet.model_of(each) == model
            ]
            workers += request.overflow.endpoint.workers.values() if request.overflow else ()
            count = sum(each.offer.concurrency or _USUAL_SLOTS for each in workers)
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


def _is_limit(error: HttpError) -> bool:
    return error.status == 429 and not (error.cause or isinstance(error, WorkerError))


def _render_error(error: HttpError, context: RequestContext) -> web.Response:
    """An engine's error is the job's result. Any other is only the cause of its failure."""
    if isinstance(error, WorkerError) and error.is_from_engine:
        return render_error(error, context)
    return encode_error(error)
