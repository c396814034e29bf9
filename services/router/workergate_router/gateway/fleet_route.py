"""GET /fleet shows the operator all workers, models, queues and teams."""

import collections
import time
from typing import TYPE_CHECKING

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.dispatch import RouteTable
from workergate.http.errors import HttpError
from workergate.jobs.link import JobLink
from workergate.runtime.http_server import json_response
from workergate.vast.fleet_status import (
    EndpointState,
    FleetStatus,
    JobTotals,
    ModelState,
    TeamState,
    WorkerState,
)
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker
from workergate_router.queueing.queue import RequestQueue
from workergate_router.state.shared import SharedState
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.registry import TeamRegistry
from workergate_router.teams.usage import Usage

if TYPE_CHECKING:
    from workergate_router.queueing.overflow import VastEndpoints


class FleetRoute:
    def __init__(
        self,
        *,
        fleet: Fleet,
        queue: RequestQueue,
        keys: KeyRegistry,
        teams: TeamRegistry,
        usage: Usage,
        shared: SharedState,
        jobs: JobLink,
        vast: "VastEndpoints | None",
    ) -> None:
        self._fleet = fleet
        self._queue = queue
        self._keys = keys
        self._teams = teams
        self._usage = usage
        self._shared = shared
        self._jobs = jobs
        self._ticket_queues = list(vast.queues()) if vast else []

    def routes(self) -> RouteTable:
        return {("GET", "/fleet"): self._show}

    async def _show(self, context: RequestContext) -> web.Response:
        if not self._keys.authenticate(context.request).is_operator:
            raise HttpError(403, "only the key named default may see the whole fleet")
        now = time.monotonic()
        workers = [self._worker_state(worker) for worker in self._fleet.workers(now)]
        problems = [self._shared.problem, *self._keys.problems, *self._teams.problems]
        problems += (queue.source.endpoint.problem for queue in self._ticket_queues)
        problems.append(self._jobs.status.problem)
        problems += (
            f"the jobs of {team} wait for room for their results; delete the results and files "
            "that have been fetched, or raise JOB_STORAGE_MB"
            for team in sorted({lane.team for lane in self._jobs.status.lanes if lane.lacks_room})
        )
        status = FleetStatus(
            workers=workers,
            models=self._model_states(workers, now),
            endpoints=self._endpoint_states(),
            teams=self._team_states(),
            jobs=self._job_totals(),
            problems=list(filter(None, problems)),
        )
        return json_response(status, headers={"Cache-Control": "no-store"})

    def _worker_state(self, worker: Worker) -> WorkerState:
        status = worker.status
        state = "failed" if status.error_msg else "loading"
        if worker.ready:
            state = "unreachable" if worker.is_unreachable else "ready"
        return WorkerState(
            id=worker.id,
            url=status.url,
            model=self._fleet.model_of(worker),
            state=state,
            error=status.error_msg,
            score=status.max_perf,
            load=status.cur_load,
            open_requests=status.num_requests_working,
            concurrency=worker.offer.concurrency,
        )

    def _model_states(self, workers: list[WorkerState], now: float) -> list[ModelState]:
        ready = collections.Counter(each.model for each in workers if each.state == "ready")
        arrivals = collections.defaultdict(list)
        for model, since in self._queue.waiting():
            arrivals[model].append(since)
        return [
            ModelState(
                name=name,
                ready_workers=ready[name],
                waiting=len(arrivals[name]),
                longest_wait_s=now - min(arrivals[name], default=now),
            )
            for name in sorted({*self._fleet.catalog.base_models.values(), *ready, *arrivals})
        ]

    def _endpoint_states(self) -> list[EndpointState]:
        return [
            EndpointState(
                name=queue.source.endpoint.name,
                model=queue.source.endpoint.model,
                waiting=len(queue),
                running=sum(flow.running for flow in queue.flows()),
                status=queue.source.endpoint.status,
            )
            for queue in self._ticket_queues
        ]

    def _job_totals(self) -> JobTotals | None:
        status = self._jobs.status
        if (counts := status.counts) is None:
            return None
        return JobTotals(
            queued=counts.queued,
            running=counts.running,
            ended=counts.ended,
            stored_bytes=counts.stored_bytes,
            deliveries=status.deliveries,
            batches=len({batch.id for batch in status.batches}),
            batch_lines=sum(batch.left for batch in status.batches),
        )

    def _team_states(self) -> list[TeamState]:
        totals, states, jobs = self._usage.own_totals(), {}, self._jobs.status
        for name in sorted({*self._keys.team_names, *self._teams.listed}):
            team, total = self._teams.named(name), totals.get(name)
            states[name] = TeamState(
                name=name,
                share=team.share,
                requests_per_minute=team.requests_per_minute,
                tokens_per_minute=team.tokens_per_minute,
                tokens_per_month=team.tokens_per_month,
                models=None if team.models is None else list(team.models),
                waiting=0,
                running=0,
                queued_jobs=sum(lane.queued for lane in jobs.lanes if lane.team == name),
                running_jobs=jobs.running.get(name, 0),
                requests=total.requests if total else 0,
                engine_seconds=total.engine_seconds if total else 0,
            )
        for flow in self._queue.flows():
            if state := states.get(flow.team):
                state.waiting += flow.waiting
                state.running += flow.running
        # A request that waits for Vast is in the router's own queue too.
        for flow in (flow for queue in self._ticket_queues for flow in queue.flows()):
            if state := states.get(flow.team):
                state.running += flow.running
        return list(states.values())
