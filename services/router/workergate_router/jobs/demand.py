"""Stored work is demand for workers: all queued jobs, and what batches need to end in time."""

import collections
import time
from collections.abc import Iterable, Iterator

from workergate.jobs.messages import Run, ServiceStatus
from workergate_router.fleet.demand import BatchNeed
from workergate_router.fleet.fleet import Fleet
from workergate_router.request import Backlog

_LIMITED_FOR_S = 90


class StoredDemand:
    """More workers would not help a team that its limits or a lack of room hold back."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._status = ServiceStatus()
        self._backlogs: dict[tuple[str, str], Backlog] = collections.defaultdict(Backlog)
        self._limited_at: dict[str, float] = {}

    def on_status(self, status: ServiceStatus) -> None:
        self._status = status
        for key in self._backlogs.keys() - {(each.id, each.model) for each in status.batches}:
            self._backlogs.pop(key).behind = 0
        for batch in status.batches:
            self._backlogs[batch.id, batch.model].behind = batch.behind

    def backlog_of(self, run: Run) -> Backlog:
        return self._backlogs[run.batch, run.model]

    def record_limit(self, team: str) -> None:
        """Record that the team's limit has delayed a job or a line."""
        self._limited_at[team] = time.monotonic()

    def jobs(self, waiting: Iterable[Run]) -> Iterator[tuple[str, int]]:
        """Yield models, and how many of their queued jobs are not `waiting` in the gateway too."""
        in_gateway = collections.Counter((run.team, run.model) for run in waiting)
        queued: collections.Counter[tuple[str, str]] = collections.Counter()
        for lane in self._status.lanes:
            queued[lane.team, lane.model] += 0 if lane.lacks_room else lane.queued
        for (team, model), count in (queued - in_gateway).items():
            yield self.base_model(model), 1 if self._is_limited(team) else count

    def batches(self) -> Iterator[BatchNeed]:
        lack_room = {lane.team for lane in self._status.lanes if lane.lacks_room}
        for batch in (each for each in self._status.batches if each.team not in lack_room):
            backlog = self._backlogs[batch.id, batch.model]
            work_s = batch.left * backlog.engine_s / max(backlog.served, 1)
            busy_workers = 0 if self._is_limited(batch.team) else work_s / batch.seconds_left
            yield BatchNeed(self.base_model(batch.model), batch.left, busy_workers)

    def base_model(self, model: str) -> str:
        """A job has no model if none was known at its submission. It is then for the only one."""
        catalog = self._fleet.catalog
        bases = set(catalog.base_models.values())
        return bases.pop() if not model and len(bases) == 1 else catalog.base_model(model)

    def _is_limited(self, team: str) -> bool:
        return time.monotonic() < self._limited_at.get(team, -1e9) + _LIMITED_FOR_S
