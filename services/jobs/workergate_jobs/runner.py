"""The runner keeps a few jobs of each lane waiting in the front, and recovers lost runs.

A **lane** holds one team's jobs for the same engines. The runner knows only its lanes and its runs,
so a queued job takes none of its memory.
"""

import asyncio
import contextlib
import math
import secrets
import time
from collections.abc import Awaitable
from typing import NoReturn

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.jobs.messages import NotStarted, Start
from workergate.runtime.service import poll_until, run_until_first_ends, wait_for_event
from workergate.runtime.tasks import BackgroundTasks
from workergate_jobs.attempt import JobRun, run_id
from workergate_jobs.files import JobFiles
from workergate_jobs.front import Front
from workergate_jobs.records import Job, failure
from workergate_jobs.store import Store
from workergate_jobs.verdicts import Interrupted, Refused, Verdict, pause_after_failures_s

LEASE_S = 10  # a runner that is silent for this long loses its jobs to another

_BEAT_S = 1
_WIDEST_WINDOW = 32
# A lane runs up to 64 jobs at once, or two for each slot if that is more. An engine without a
# concurrency limit would otherwise get all jobs at once.
_MIN_CONCURRENCY, _CONCURRENCY_PER_SLOT = 64, 2


class _Lane:
    def __init__(self) -> None:
        self.runs: set[JobRun] = set()
        self.slots = 1  # until a job starts. So a lane that cannot move holds only one
        self.is_empty = False
        self.paused_until = 0.0
        self.failures = 0  # in a row

    def room(self, now: float) -> int:
        """Return how many more jobs may go to the front. As many wait as could start at once."""
        if self.is_empty or now < self.paused_until:
            return 0
        window = min(self.slots or _WIDEST_WINDOW, _WIDEST_WINDOW)
        most = max(_MIN_CONCURRENCY, _CONCURRENCY_PER_SLOT * self.slots)
        return min(window - sum(not run.has_slot for run in self.runs), most - len(self.runs))


class Runner:
    def __init__(
        self, name: str, store: Store, files: JobFiles, front: Front, lost_cause: str
    ) -> None:
        """`name` is the same after a restart, which therefore need not wait for the lease."""
        self._name = name
        self._store = store
        self._files = files
        self._front = front
        self._lost_cause = lost_cause
        self._tasks = BackgroundTasks()
        self._lanes: dict[str, _Lane] = {}
        self._runs: dict[str, JobRun] = {}  # by the run's id
        self._is_claiming = True

    async def run(self) -> None:
        await run_until_first_ends(self._tasks.watch(), self._claim_forever())

    def run_of(self, job: Job) -> JobRun | None:
        return self._runs.get(run_id(job))

    async def start(self, start: Start) -> bool:
        if not (self._is_claiming and (run := self._runs.get(start.run))):
            return False
        self._lanes[run.job.lane].slots = start.slots
        return await run.start(start)

    async def take_back(self, not_started: NotStarted) -> None:
        if run := self._runs.get(not_started.run):
            await run.take_back(not_started)

    def interrupt(self, cause: str) -> None:
        """Interrupt all runs. A job that was merely waiting stays queued."""
        for run in self._runs.values():
            run.interrupt(Interrupted(failure(cause)))

    def stop_claiming(self) -> None:
        self._is_claiming = False
        for run in self._runs.values():
            if not run.has_slot:
                run.interrupt(Refused())

    async def until_idle(self, seconds: float) -> None:
        await poll_until(lambda: not self._runs, seconds)

    async def until_none_is_running(self, seconds: float) -> None:
        await poll_until(lambda: not any(run.is_started for run in self._runs.values()), seconds)

    async def _claim_forever(self) -> NoReturn:
        # One task claims and beats in turn, so a beat never sees a claim that has no run yet.
        beat_at = 0.0
        while True:
            with contextlib.suppress(*REDIS_ERRORS):
                if time.monotonic() >= beat_at:
                    beat_at = time.monotonic() + _BEAT_S
                    await self._beat()
                await self._claim()
            await wait_for_event(self._store.runner_is_due, beat_at - time.monotonic())

    async def _claim(self) -> None:
        while self._store.added_to:
            self._lane(self._store.added_to.pop()).is_empty = False
        now, claim = time.monotonic(), secrets.token_hex(8)

        async def fill(name: str, lane: _Lane, room: int) -> None:
            lane.is_empty = True  # whatever adds a job meanwhile resets this
            jobs = await self._store.claim(self._name, claim, name, room)
            lane.is_empty &= len(jobs) < room
            for job in jobs:
                run = self._new_run(job)
                if not self._is_claiming:
                    run.interrupt(Refused())
                self._tasks.start(self._follow(run, run.run()))

        rooms = ((name, lane, lane.room(now)) for name, lane in self._lanes.items())
        if self._is_claiming:
            await asyncio.gather(*(fill(*each) for each in rooms if each[2] > 0))

    async def _beat(self) -> None:
        """Renew the lease, and make the runs agree with the jobs that Redis gives this runner."""
        store, runs = self._store, list(self._runs.values())
        # After an outage of Redis, the other runners first get time to renew their leases.
        is_settled = time.monotonic() - store.script.failed_at > LEASE_S / 2
        owned, lanes = await store.beat(self._name, LEASE_S if is_settled else math.inf)
        for run in runs:
            if owned.get(run.job.id) == run.job.claim:
                del owned[run.job.id]
            else:  # it has been cancelled, has expired, or has gone to another runner
                run.abandon()
        for found in await asyncio.gather(*map(store.find, owned)):
            if (
                found
                and found.job.claim == owned[found.job.id]
                and run_id(found.job) not in self._runs
            ):
                run = self._new_run(found.job)
                self._tasks.start(self._follow(run, run.recover(self._lost_cause)))
        for name in lanes:
            self._lane(name).is_empty = False
        self._lanes = {
            name: lane for name, lane in self._lanes.items() if name in lanes or lane.runs
        }
        await asyncio.gather(*(store.count_events(run.job) for run in runs if run.job.events))

    def _lane(self, name: str) -> _Lane:
        return self._lanes.get(name) or self._lanes.setdefault(name, _Lane())

    def _new_run(self, job: Job) -> JobRun:
        run = JobRun(job, self._store, self._files, self._front, self._store.runner_is_due.set)
        self._runs[run.id] = run
        self._lane(job.lane).runs.add(run)
        return run

    async def _follow(self, run: JobRun, ending: Awaitable[Verdict]) -> None:
        verdict, lane = await ending, self._lanes[run.job.lane]
        del self._runs[run.id]
        lane.runs.remove(run)
        if isinstance(verdict, Refused):
            self._pause(lane, verdict.pause_s)
        elif isinstance(verdict, Interrupted):
            lane.failures += 1
            self._pause(lane, pause_after_failures_s(lane.failures))
        elif verdict.state == "succeeded":
            lane.failures = 0
        self._store.runner_is_due.set()

    def _pause(self, lane: _Lane, seconds: float) -> None:
        lane.is_empty = False
        lane.slots, lane.paused_until = 1, max(lane.paused_until, time.monotonic() + seconds)
        asyncio.get_running_loop().call_later(seconds + 0.01, self._store.runner_is_due.set)
