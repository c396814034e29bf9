"""When jobs start, and how each of them ends and is settled once."""

import asyncio
import collections
import itertools
import logging
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import Any, NoReturn

from workergate.bus.events import Outcome
from workergate.bus.signals import JobCounts, JobLine, Phase
from workergate.jobs.records import End
from workergate.profiles.routes import LoadedRoute
from workergate.runtime.service import run_until_first_ends
from workergate.settings import Settings
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.engine.exchange import ExchangeResult
from workergate_proxy.jobs.attempt import Attempt, Means, failure
from workergate_proxy.jobs.doubt import Doubt
from workergate_proxy.jobs.line import Line
from workergate_proxy.jobs.shelf import Held

log = logging.getLogger(__name__)

_TICK_S = 1
# Of one queue's jobs. An engine that takes any number would otherwise get all of them at once.
_FEWEST_AT_ONCE, _AT_ONCE_A_SLOT = 64, 2
_FAILED_ENGINE_PATIENCE_S = 60  # no client will leave, so a hung engine would keep a job for ever
_TOLD_A_SECOND = 100  # jobs that a stop can fail on a slow disk, and tell their webhooks
_LISTED = 8  # of each state


class Runner:
    def __init__(
        self,
        means: Means,
        routes: Mapping[str, LoadedRoute],
        queues: Queues,
        readiness: Readiness,
        doubt: Doubt,
        settings: Settings,
    ) -> None:
        self.last_ended_at = -math.inf  # monotonic
        self._means = means
        self._routes = routes
        self._queues = queues.of
        self._readiness = readiness
        self._doubt = doubt
        self._lines = {queue: Line(queue) for queue in queues.of.values()}
        self._attempts: dict[Held, Attempt] = {}
        self._latest_ended: collections.deque[Held] = collections.deque(maxlen=_LISTED)
        self._is_resting = self._has_stopped = False
        # Kubernetes stops a pod to remove it, with its disk. But a hosted file's first proxy is
        # stopped only to start one that knows the file's routes.
        self._stop_is_final = settings.in_a_pod and not settings.hosts_a_file

    @property
    def held_up(self) -> int:
        """The queued jobs, if they cannot run now."""
        return 0 if self._may_run() else sum(map(len, self._lines.values()))

    def restore(self) -> None:
        """Before the journal says what is open, or the reporter would close these."""
        ended = []
        for held in self._means.shelf.load():
            if held.job.end:
                ended.append(held)
                continue
            self._means.journal.adopt(held.job.entry)
            if held.job.state == "running":
                self.end(held, failure("the worker restarted while the job was running"))
            else:
                self.add(held)
        self._latest_ended.extend(ended)

    async def run(self) -> None:
        await run_until_first_ends(self._tick(), self._expire(), self._doubt.run(self.move))

    def add(self, held: Held) -> None:
        self._line_of(held).add(held)
        self.move()

    def move(self) -> None:
        """To be called whenever a job may have become able to start."""
        if self._may_start() and not self._is_resting:
            most = max(_FEWEST_AT_ONCE, _AT_ONCE_A_SLOT * self._means.meter.slots)
            for line in self._lines.values():
                while line.parked and not line.first and line.attempts < most:
                    self._start(line.parked[0], line)
        self._means.meter.parked = sum(line.parked_load for line in self._lines.values())

    def end(self, held: Held, end: End) -> None:
        """The first call decides. A job that the engine has yet to let go of stays load."""
        if held.is_over:
            return
        self._line_of(held).remove(held)
        held.ending = self._means.tasks.start(self._means.shelf.end(held, end))
        if attempt := self._attempts.get(held):
            attempt.task.cancel()
        self._means.tasks.start(self._settle(held, attempt))

    def prepare_to_stop(self, in_s: float) -> None:
        """If no start will follow, fail the last queued jobs in time to tell their webhooks."""
        if self._stop_is_final:
            kept = int(in_s * _TOLD_A_SECOND) if self._may_run() else 0
            for held in [held for held in self._queued() if held.job.has_webhook][kept:]:
                self.end(held, failure("the worker stopped before the job could run"))

    def stop(self) -> None:
        """Fail the running jobs. The queued ones stay on disk for the next start."""
        self._has_stopped = True
        for held in self._running():
            self.end(held, failure("the worker stopped while the job was running"))
        self.prepare_to_stop(0)
        if self.held_up:
            log.warning("%d queued jobs stay on disk for the next start", self.held_up)

    def position(self, held: Held) -> int | None:
        return self._line_of(held).position(held) if held.job.state == "queued" else None

    async def progress(self, held: Held) -> dict[str, Any] | None:
        attempt = self._attempts.get(held)
        return await attempt.progress() if attempt and held.job.state == "running" else None

    def counts(self) -> JobCounts | None:
        shelf, now = self._means.shelf, time.monotonic()
        if not shelf.by_id:
            return None
        running = self._running()
        ended = (held for held in reversed(self._latest_ended) if held.job.id in shelf.by_id)
        listed = (*running[:_LISTED], *self._queued(_LISTED), *ended)
        return JobCounts(
            queued=sum(map(len, self._lines.values())),
            running=len(running),
            ended=shelf.ended,
            stored_bytes=shelf.stored_bytes,
            latest=tuple(_line_about(held, now) for held in listed),
        )

    def _may_run(self) -> bool:
        return self._readiness.engine_is_ready and bool(self._routes) and not self._has_stopped

    def _may_start(self) -> bool:
        return self._may_run() and not self._doubt.holds

    def _line_of(self, held: Held) -> Line:
        route = self._routes.get(held.job.route)
        return self._lines[self._queues[route.spec.parallel if route else None]]

    def _running(self) -> list[Held]:
        return [held for held in self._attempts if held.job.state == "running"]

    def _queued(self, most: int | None = None) -> list[Held]:
        lines = (itertools.chain([line.first], line.parked) for line in self._lines.values())
        return list(itertools.islice(filter(None, itertools.chain(*lines)), most))

    def _start(self, held: Held, line: Line) -> None:
        if (route := self._routes.get(held.job.route)) is None:
            self.end(held, failure(f"the worker no longer serves {held.job.route}"))
            return

        def on_start() -> None:
            line.remove(held)
            self.move()

        line.remove(held)
        line.first = held
        line.attempts += 1
        attempt = self._attempts[held] = Attempt(
            self._means,
            held,
            route,
            line.queue,
            may_run=self._may_start,
            on_start=on_start,
            end_early=partial(self.end, held),
        )
        attempt.task.add_done_callback(lambda _: self._after(attempt, line))

    def _after(self, attempt: Attempt, line: Line) -> None:
        held, task = attempt.held, attempt.task
        if not (held.is_over or task.cancelled() or task.exception()):
            if end := task.result():
                self.end(held, end)
                if attempt.ending.outcome is Outcome.ERROR:
                    self._doubt.begin()
            else:
                self._queue_again(attempt, line)
        del self._attempts[held]
        line.attempts -= 1
        self.move()

    def _queue_again(self, attempt: Attempt, line: Line) -> None:
        if attempt.tab:
            self._means.meter.stop(attempt.tab, time.monotonic())
        line.remove(attempt.held)
        line.add(attempt.held)
        self._is_resting = True  # until the next tick, since the next job would fare no better

    async def _settle(self, held: Held, attempt: Attempt | None) -> None:
        if awaited := [task for task in (held.ending, attempt and attempt.task) if task]:
            await asyncio.wait(awaited)
        job, ending = held.job, attempt.ending if attempt else ExchangeResult(Outcome.ERROR)
        if job.state == "cancelled":
            ending.outcome = Outcome.CANCELLED
        elif job.state == "failed" and ending.outcome in (Outcome.SERVED, Outcome.CANCELLED):
            ending.outcome = Outcome.ERROR  # the worker gave it up
        tab, started_at = (attempt.tab, attempt.started_at) if attempt else (None, 0.0)
        self._means.steps.settle(job.route, job.entry, tab, ending, held.arrived_at, started_at)
        self._latest_ended.append(held)
        self.last_ended_at = time.monotonic()
        self.move()

    async def _tick(self) -> NoReturn:
        failed_s = 0.0
        while True:
            await asyncio.sleep(_TICK_S)
            engine = self._readiness.engine
            failed_s = failed_s + _TICK_S if engine and engine.phase is Phase.FAILED else 0
            for held in self._running() if failed_s >= _FAILED_ENGINE_PATIENCE_S else ():
                self.end(held, failure("the engine failed while the job was running"))
            self._is_resting = False
            self.move()

    async def _expire(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            await self._means.shelf.expire()


def _line_about(held: Held, now: float) -> JobLine:
    job = held.job
    error = (job.end and job.end.error) or ""
    age_s = round(now - held.arrived_at, 1)
    return JobLine(id=job.id, route=job.route, state=job.state, age_s=age_s, error=error)
