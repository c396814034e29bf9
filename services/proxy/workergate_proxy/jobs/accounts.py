"""A job is load from its admission until the job service reports its end, and is settled once."""

import math
import time

from msgspec import Struct

from workergate.bus.events import Opened, Outcome
from workergate.jobs.messages import Report
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.backends.exchange import ExchangeResult
from workergate_proxy.metering.tracking import TrackedRequest, Tracker

_OUTCOMES = {"succeeded": Outcome.SERVED, "cancelled": Outcome.CANCELLED}


class OpenJob(Struct, eq=False):
    entry: Opened
    arrived_at: float  # on the monotonic clock
    is_busy: bool  # it is being stored, or has a run. Its settlement waits for that
    final_state: str = ""
    # These are of its latest run.
    tracked: TrackedRequest | None = None
    result: ExchangeResult | None = None


class JobAccounts:
    def __init__(self, journal: Journal, tracker: Tracker) -> None:
        self.open: dict[int, OpenJob] = {}  # by the entry's id
        self.last_ended_at = -math.inf  # on the monotonic clock
        self._journal = journal
        self._tracker = tracker

    def add(self, entry: Opened) -> OpenJob:
        """Add a job that has just been admitted. It is busy until it is stored."""
        job = self.open[entry.id] = OpenJob(entry, time.monotonic(), is_busy=True)
        return job

    def occupy(self, job: OpenJob) -> None:
        job.is_busy = True
        self._count_queued(job, -1)

    def release(self, job: OpenJob) -> None:
        job.is_busy = False
        self._count_queued(job, 1)
        if job.final_state:
            self._settle(job)

    def refuse(self, job: OpenJob, outcome: Outcome) -> None:
        """Settle a job that could not be stored."""
        job.final_state, job.result = "refused", ExchangeResult(outcome)

    def on_report(self, report: Report) -> None:
        ended = report.ended
        if report.unfinished is not None:
            # What the service does not list is a submission that its predecessor did not store.
            listed = {entry.id for entry in report.unfinished}
            idle = (each for each, job in self.open.items() if not job.is_busy)
            ended = {each: "failed" for each in idle if each not in listed} | ended
            for entry in report.unfinished:
                if entry.id not in self.open:
                    self._adopt(entry)
            self._journal.learn_jobs(
                {each: _OUTCOMES[state] for each, state in ended.items() if state in _OUTCOMES}
            )
        for entry_id, state in ended.items():
            if job := self.open.get(entry_id):
                job.final_state = state
                if not job.is_busy:
                    self._settle(job)

    def _adopt(self, entry: Opened) -> None:
        self._journal.adopt(entry)
        job = self.add(entry)
        job.arrived_at -= max(time.time() - entry.entered_at, 0)
        self.release(job)

    def _settle(self, job: OpenJob) -> None:
        result = job.result or ExchangeResult(Outcome.ERROR)
        if job.final_state in _OUTCOMES:
            result.outcome = _OUTCOMES[job.final_state]
        elif job.final_state == "failed" and result.outcome in (Outcome.SERVED, Outcome.CANCELLED):
            result.outcome = Outcome.ERROR  # the worker gave it up
        del self.open[job.entry.id]
        self._count_queued(job, -1)
        (job.tracked or self._tracker.track("a job", job.entry, None, job.arrived_at)).settle(
            result
        )
        self.last_ended_at = time.monotonic()

    def _count_queued(self, job: OpenJob, change: int) -> None:
        meter = self._tracker.meter
        meter.queued_workload = (
            meter.queued_workload + change * job.entry.workload if self.open else 0
        )
