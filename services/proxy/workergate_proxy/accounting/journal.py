"""The journal holds the open requests, and the events that the outbox has not taken yet."""

import itertools
import time
from collections.abc import Callable

from workergate.bus.events import Batch, Closed, Kind, Opened, Outcome
from workergate.http.errors import Cause, HttpError
from workergate_proxy.accounting.team_loads import TeamLoads


class Journal:
    """Each request, job or session is one entry, with an id that counts up from `first_id`."""

    def __init__(self, first_id: int) -> None:
        self.on_first_event: Callable[[], None] = lambda: None  # called when a new batch begins
        # This callback may add the actual work to the batch's closed entries.
        self.before_batch: Callable[[], None] = lambda: None
        self.on_jobs_learned: Callable[[], None] = lambda: None
        self.lacks_jobs = False  # until the job service has listed those of an earlier proxy
        # These two leave out sessions, whose own cost must not lock their requests out.
        self.in_flight = 0
        self.load = 0.0
        self.spare: dict[int, Opened] = {}  # those two include these, which give way to others
        self.teams = TeamLoads()
        # Redis lists these sessions as open, but a killed proxy ended them during an outage.
        self.sessions_ended_earlier: set[int] = set()
        self._ids = itertools.count(first_id)
        self._open: dict[int, Opened] = {}
        self._newly_opened: dict[int, Opened] = {}
        self._closed: list[Closed] = []
        self._job_outcomes: dict[int, Outcome] = {}  # for the next complete batch
        self._batch_begun = False

    def open(self, kind: Kind, request_idx: int | None, workload: float, now: float) -> Opened:
        entry = Opened(next(self._ids), kind, request_idx, workload, now)
        self._open[entry.id] = self._newly_opened[entry.id] = entry
        if kind is not Kind.SESSION:
            self.in_flight += 1
            self.load += workload
        if not self._batch_begun:
            self._begin_batch()
        return entry

    def adopt(self, entry: Opened) -> None:
        """Take over a session or a job that an earlier proxy opened."""
        self._open[entry.id] = entry
        if entry.kind is not Kind.SESSION:
            self.in_flight += 1
            self.load += entry.workload

    def learn_jobs(self, ended: dict[int, Outcome]) -> None:
        """Record that every stored job has been adopted, or has ended with the given outcome."""
        if self.lacks_jobs:
            self.lacks_jobs, self._job_outcomes = False, ended
            self.on_jobs_learned()

    def update_workload(self, entry: Opened, workload: float) -> None:
        self.load += workload - entry.workload
        if entry.id in self.teams.entries:
            self.teams.update_workload(entry, workload)
        entry.workload = workload
        self._newly_opened[entry.id] = entry
        if not self._batch_begun:
            self._begin_batch()

    def close(
        self,
        entry: Opened,
        outcome: Outcome,
        started_at: float,
        first_byte_at: float,
        now: float,
    ) -> Closed:
        del self._open[entry.id]
        self._newly_opened.pop(entry.id, None)
        if self.spare:
            self.spare.pop(entry.id, None)
        if entry.id in self.teams.entries:
            self.teams.close(entry)
        if entry.kind is not Kind.SESSION:
            self.in_flight -= 1
            # An idle worker's load is exactly 0, whatever rounding errors have added up.
            self.load = self.load - entry.workload if self.in_flight else 0.0
        self._closed.append(end := entry.closed(outcome, started_at, first_byte_at, now))
        if not self._batch_begun:
            self._begin_batch()
        return end

    def record_refusal(
        self, refusal: HttpError, kind: Kind, request_idx: int | None, workload: float
    ) -> None:
        """Account a refused request as rejected load."""
        if refusal.cause is not Cause.BACKLOG_FULL:  # a full outbox has no space for the event
            entry = self.open(kind, request_idx, workload, time.time())
            self.close(entry, Outcome.REJECTED, 0.0, 0.0, 0.0)

    def take_batch(self, *, complete: bool = False) -> Batch:
        """Return the events since the last batch. A `complete` batch lists every open entry."""
        self.before_batch()
        opened = self._open if complete else self._newly_opened
        batch = Batch(list(opened.values()), self._closed, complete, self.lacks_jobs)
        if complete:
            batch.job_outcomes, self._job_outcomes = self._job_outcomes, {}
        self._newly_opened, self._closed, self._batch_begun = {}, [], False
        return batch

    def _begin_batch(self) -> None:
        self._batch_begun = True
        self.on_first_event()
