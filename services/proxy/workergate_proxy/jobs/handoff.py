"""The proxy starts the job service if jobs are stored, and tells it of a failure or a stop."""

import asyncio
import contextlib
import logging
import math
import time
from typing import NoReturn

from workergate.bus.signals import Phase
from workergate.jobs.link import JobLink
from workergate.jobs.places import has_files, worker_config
from workergate.runtime.service import run_until_first_ends
from workergate.settings import Settings
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.backends.job_requests import JobRequests
from workergate_proxy.jobs.accounts import JobAccounts
from workergate_proxy.jobs.runs import JobRuns

log = logging.getLogger(__name__)

_TICK_S = 0.5
# A running job fails once the engine has been failed for this long. No client disconnects from a
# job, so a hung engine would keep it for ever.
_FAILED_ENGINE_TIMEOUT_S = 60
_INTERRUPT_S = 5
# Even on a slow disk, a stop can fail this many jobs a second and call their webhooks.
_WEBHOOKS_PER_S = 100
_TIME_TO_FETCH_S = 3  # a drain waits this long after a job's end, for its client to fetch it


class JobHandoff:
    def __init__(
        self,
        settings: Settings,
        accounts: JobAccounts,
        runs: JobRuns,
        requests: JobRequests,
        readiness: Readiness,
        journal: Journal,
    ) -> None:
        self.link = JobLink(worker_config(settings), runs.serve, accounts.on_report)
        runs.start = self.link.start
        self.stops_at = math.inf  # the drain sets this
        self._accounts = accounts
        self._runs = runs
        self._requests = requests
        self._readiness = readiness
        # Kubernetes stops a pod to remove it, with its disk. But a hosted file's first proxy is
        # stopped only to start one that knows the file's routes.
        self._stop_is_final = settings.in_a_pod and not settings.hosts_a_file
        if has_files(self.link.config):
            journal.lacks_jobs = True
            self.link.want()

    @property
    def blocked(self) -> int:
        """Count the queued jobs if none can run at present, and otherwise return 0."""
        jobs = () if self._runs.may_run else self._accounts.open.values()
        return sum(not job.is_busy for job in jobs)

    @property
    def has_pending_fetches(self) -> bool:
        """Return whether a result is being fetched, or may be in a moment."""
        is_fresh = time.monotonic() - self._accounts.last_ended_at < _TIME_TO_FETCH_S
        return is_fresh or self.link.downloads > 0

    async def run(self) -> None:
        await run_until_first_ends(self.link.run(), self._watch())

    async def stop(self, seconds: float) -> None:
        """Interrupt the running jobs. The queued ones stay stored for the next start."""

        async def tell_service() -> None:
            await self.link.stop_starting()
            await self._shed(0)
            await self.link.tell("interrupt", "the worker stopped while the job was running")

        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(tell_service(), seconds)
        if queued := sum(not job.final_state for job in self._accounts.open.values()):
            log.warning("%d queued jobs stay stored for the next start", queued)

    async def _watch(self) -> NoReturn:
        failed_s = 0.0
        while True:
            await asyncio.sleep(_TICK_S)
            engine = self._readiness.engine
            failed_s = failed_s + _TICK_S if engine and engine.phase is Phase.FAILED else 0
            if failed_s >= _FAILED_ENGINE_TIMEOUT_S and self._requests.at_engine:
                cause = "the engine failed while the job was running"
                await self.link.tell("interrupt", cause, timeout_s=_INTERRUPT_S)
                self._requests.cut_all()  # those of the fleet's jobs
            if self.stops_at < math.inf:
                await self._shed(self.stops_at - time.monotonic())

    async def _shed(self, seconds_left: float) -> None:
        """Fail queued jobs early enough to call their webhooks, if the worker will not restart."""
        kept = max(int(seconds_left * _WEBHOOKS_PER_S), 0) if self._runs.may_run else 0
        if self._stop_is_final and len(self._accounts.open) > kept:
            await self.link.tell("shed", kept)
