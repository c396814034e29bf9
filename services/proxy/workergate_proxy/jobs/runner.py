"""The runner decides when jobs start, and makes sure that each ends and is settled once."""

import asyncio
import collections
import itertools
import logging
import math
import time
from functools import partial
from typing import Any, NoReturn

from workergate.bus.events import Outcome
from workergate.bus.signals import JobCounts, JobSummary, Phase
from workergate.jobs.records import JobResult
from workergate.profiles.schema import Route
from workergate.runtime.service import run_until_first_ends
from workergate.settings import Settings
from workergate.vast.extensions import worker_of_job
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.backends.exchange import ExchangeResult
from workergate_proxy.jobs.attempt import Attempt, Dependencies, failure
from workergate_proxy.jobs.backlog import JobBacklog
from workergate_proxy.jobs.health_check import HealthCheck
from workergate_proxy.jobs.store import JobEntry

log = logging.getLogger(__name__)

_TICK_S = 1
# A queue runs up to 64 jobs at once, or two for each slot if that is more. An engine without a
# concurrency limit would otherwise get all jobs at once.
_MIN_CONCURRENCY, _CONCURRENCY_PER_SLOT = 64, 2
# A running job fails once the engine has been failed for this long. No client disconnects from a
# job, so a hung engine would keep it for ever.
_FAILED_ENGINE_TIMEOUT_S = 60
# Even on a slow disk, a stop can fail this many jobs a second and call their webhooks.
_WEBHOOKS_PER_S = 100
_ANY_ROUTE = Route()  # for a stored job whose route is no longer served
_MAX_LISTED = 8  # the status lists this many jobs in each state


class JobRunner:
    def __init__(
        self,
        deps: Dependencies,
        queues: Queues,
        readiness: Readiness,
        health_check: HealthCheck,
        settings: Settings,
    ) -> None:
        self.last_ended_at = -math.inf  # on the monotonic clock
        self.former_worker_ids: tuple[int, ...] = ()  # the ids of stored jobs still name these
        self._worker_id = settings.container_id
        self._deps = deps
        self._routes = deps.backend.routes
        self._queues = queues
        self._readiness = readiness
        self._health_check = health_check
        self._backlogs = {queue: JobBacklog(queue) for queue in queues.all}
        self._attempts: dict[JobEntry, Attempt] = {}
        self._latest_ended: collections.deque[JobEntry] = collections.deque(maxlen=_MAX_LISTED)
        self._is_paused = self._has_stopped = False
        # Kubernetes stops a pod to remove it, with its disk. But a hosted file's first proxy is
        # stopped only to start one that knows the file's routes.
        self._stop_is_final = settings.in_a_pod and not settings.hosts_a_file

    @property
    def blocked(self) -> int:
        """Count the queued jobs if none can run at present, and otherwise return 0."""
        return 0 if self._may_run() else sum(map(len, self._backlogs.values()))

    def restore(self) -> None:
        """Load the jobs that an earlier proxy left on disk.

        This must come before the journal's first complete batch, or the reporter would close them.
        """
        ended = []
        for job_entry in self._deps.store.load():
            if job_entry.job.end:
                ended.append(job_entry)
                continue
            self._deps.journal.adopt(job_entry.job.entry)
            if job_entry.job.state == "running":
                self.end(job_entry, failure("the worker restarted while the job was running"))
            else:
                self.add(job_entry)
        self._latest_ended.extend(ended)
        named = set(filter(None, map(worker_of_job, self._deps.store.by_id)))
        self.former_worker_ids = tuple(named - {self._worker_id})

    async def run(self) -> None:
        await run_until_first_ends(
            self._tick(), self._expire(), self._health_check.run(self.start_ready_jobs)
        )

    def add(self, job_entry: JobEntry) -> None:
        self._backlog_of(job_entry).add(job_entry)
        self.start_ready_jobs()

    def start_ready_jobs(self) -> None:
        """Start the jobs that can start. Call this whenever that may have changed."""
        if self._may_start() and not self._is_paused:
            limit = max(_MIN_CONCURRENCY, _CONCURRENCY_PER_SLOT * self._deps.meter.slots)
            for backlog in self._backlogs.values():
                while backlog.queued and not backlog.first and backlog.attempts < limit:
                    self._start(backlog.queued[0], backlog)
        self._deps.meter.queued_workload = sum(
            backlog.queued_load for backlog in self._backlogs.values()
        )

    def end(self, job_entry: JobEntry, end: JobResult) -> None:
        """End the job, unless it has ended. It counts as load until the engine has let go of it."""
        if job_entry.is_over:
            return
        self._backlog_of(job_entry).remove(job_entry)
        job_entry.finishing = self._deps.tasks.start(self._deps.store.end(job_entry, end))
        if attempt := self._attempts.get(job_entry):
            attempt.task.cancel()
        self._deps.tasks.start(self._settle(job_entry, attempt))

    def prepare_to_stop(self, in_s: float) -> None:
        """Fail queued jobs early enough to call their webhooks, if the worker will not restart.

        `in_s` is the time left until the stop. The jobs at the back of the queue fail first.
        """
        if self._stop_is_final:
            kept = int(in_s * _WEBHOOKS_PER_S) if self._may_run() else 0
            for job_entry in [
                job_entry for job_entry in self._queued() if job_entry.job.has_webhook
            ][kept:]:
                self.end(job_entry, failure("the worker stopped before the job could run"))

    def stop(self) -> None:
        """Fail the running jobs. The queued ones stay on disk for the next start."""
        self._has_stopped = True
        for job_entry in self._running():
            self.end(job_entry, failure("the worker stopped while the job was running"))
        self.prepare_to_stop(0)
        if self.blocked:
            log.warning("%d queued jobs stay on disk for the next start", self.blocked)

    def position(self, job_entry: JobEntry) -> int | None:
        return (
            self._backlog_of(job_entry).position(job_entry)
            if job_entry.job.state == "queued"
            else None
        )

    async def progress(self, job_entry: JobEntry) -> dict[str, Any] | None:
        attempt = self._attempts.get(job_entry)
        return await attempt.progress() if attempt and job_entry.job.state == "running" else None

    def counts(self) -> JobCounts | None:
        store, now = self._deps.store, time.monotonic()
        if not store.by_id:
            return None
        running = self._running()
        ended = (
            job_entry
            for job_entry in reversed(self._latest_ended)
            if job_entry.job.id in store.by_id
        )
        listed = (*running[:_MAX_LISTED], *self._queued(_MAX_LISTED), *ended)
        return JobCounts(
            queued=sum(map(len, self._backlogs.values())),
            running=len(running),
            ended=store.ended,
            stored_bytes=store.stored_bytes,
            latest=tuple(_summary_of(job_entry, now) for job_entry in listed),
        )

    def _may_run(self) -> bool:
        return self._readiness.engine_is_ready and bool(self._routes) and not self._has_stopped

    def _may_start(self) -> bool:
        return self._may_run() and not self._health_check.is_pending

    def _backlog_of(self, job_entry: JobEntry) -> JobBacklog:
        route = self._routes.get(job_entry.job.route)
        return self._backlogs[self._queues.for_route(route.spec if route else _ANY_ROUTE)]

    def _running(self) -> list[JobEntry]:
        return [job_entry for job_entry in self._attempts if job_entry.job.state == "running"]

    def _queued(self, limit: int | None = None) -> list[JobEntry]:
        backlogs = (
            itertools.chain([backlog.first], backlog.queued) for backlog in self._backlogs.values()
        )
        return list(itertools.islice(filter(None, itertools.chain(*backlogs)), limit))

    def _start(self, job_entry: JobEntry, backlog: JobBacklog) -> None:
        if (route := self._routes.get(job_entry.job.route)) is None:
            self.end(job_entry, failure(f"the worker no longer serves {job_entry.job.route}"))
            return

        def on_start() -> None:
            backlog.remove(job_entry)
            self.start_ready_jobs()

        backlog.remove(job_entry)
        backlog.first = job_entry
        backlog.attempts += 1
        attempt = self._attempts[job_entry] = Attempt(
            self._deps,
            job_entry,
            route,
            backlog.queue,
            may_run=self._may_start,
            on_start=on_start,
            end_early=partial(self.end, job_entry),
        )
        attempt.task.add_done_callback(lambda _: self._on_attempt_done(attempt, backlog))

    def _on_attempt_done(self, attempt: Attempt, backlog: JobBacklog) -> None:
        job_entry, task = attempt.job_entry, attempt.task
        if not (job_entry.is_over or task.cancelled() or task.exception()):
            if end := task.result():
                self.end(job_entry, end)
                if attempt.result.outcome is Outcome.ERROR:
                    self._health_check.begin()
            else:
                self._queue_again(attempt, backlog)
        del self._attempts[job_entry]
        backlog.attempts -= 1
        self.start_ready_jobs()

    def _queue_again(self, attempt: Attempt, backlog: JobBacklog) -> None:
        if attempt.tracked:
            attempt.tracked.stop()
        backlog.remove(attempt.job_entry)
        backlog.add(attempt.job_entry)
        self._is_paused = True  # pause until the next tick: the next job would fare no better

    async def _settle(self, job_entry: JobEntry, attempt: Attempt | None) -> None:
        if awaited := [task for task in (job_entry.finishing, attempt and attempt.task) if task]:
            await asyncio.wait(awaited)
        job, result = job_entry.job, attempt.result if attempt else ExchangeResult(Outcome.ERROR)
        if job.state == "cancelled":
            result.outcome = Outcome.CANCELLED
        elif job.state == "failed" and result.outcome in (Outcome.SERVED, Outcome.CANCELLED):
            result.outcome = Outcome.ERROR  # the worker gave it up
        tracked = attempt.tracked if attempt else None
        (
            tracked or self._deps.tracker.track(job.route, job.entry, None, job_entry.arrived_at)
        ).settle(result)
        self._latest_ended.append(job_entry)
        self.last_ended_at = time.monotonic()
        self.start_ready_jobs()

    async def _tick(self) -> NoReturn:
        failed_s = 0.0
        while True:
            await asyncio.sleep(_TICK_S)
            engine = self._readiness.engine
            failed_s = failed_s + _TICK_S if engine and engine.phase is Phase.FAILED else 0
            for job_entry in self._running() if failed_s >= _FAILED_ENGINE_TIMEOUT_S else ():
                self.end(job_entry, failure("the engine failed while the job was running"))
            self._is_paused = False
            self.start_ready_jobs()

    async def _expire(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            await self._deps.store.expire()


def _summary_of(job_entry: JobEntry, now: float) -> JobSummary:
    job = job_entry.job
    error = (job.end and job.end.error) or ""
    age_s = round(now - job_entry.arrived_at, 1)
    return JobSummary(id=job.id, route=job.route, state=job.state, age_s=age_s, error=error)
