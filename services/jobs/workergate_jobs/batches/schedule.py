"""These pure rules say how fast a batch must go to meet its deadline, and when it will end."""

import collections
import math
from collections.abc import Iterator

from workergate.jobs.messages import BatchStatus
from workergate_jobs.records import Job

_MARGIN = 0.2  # a batch is to be done this share of its window before the deadline
_GRACE = 0.05  # for this share, spare time alone has its chance
_RATE_SPAN_S = 600


def lines_behind(job: Job, now: float) -> int:
    """Return how many more of a batch's lines should have started by now."""
    batch = job.batch
    assert batch
    elapsed = (now - job.created_at) / (job.deadline_at - job.created_at)
    due = batch.total * min((elapsed - _GRACE) / (1 - _MARGIN - _GRACE), 1)
    return max(math.ceil(due) - batch.completed - batch.failed - batch.running, 0)


def statuses_of(job: Job, now: float) -> Iterator[BatchStatus]:
    batch = job.batch
    if not batch or batch.status != "in_progress" or job.cancelled_at or now >= job.deadline_at:
        return
    window_s, left_s = job.deadline_at - job.created_at, job.deadline_at - now
    done = batch.completed + batch.failed
    by_model: collections.Counter[str] = collections.Counter()
    for target in batch.targets:
        by_model[target.model] += target.left
    for model, left in (+by_model).items():
        yield BatchStatus(
            id=job.id,
            team=job.team,
            model=model,
            left=min(left, batch.total - done),
            seconds_left=max(left_s - _MARGIN * window_s, left_s / 2),
            behind=math.ceil(lines_behind(job, now) * left / by_model.total()),
        )


class Pace:
    """This follows how many lines are done, from the time that the first one runs."""

    def __init__(self) -> None:
        self._samples: collections.deque[tuple[float, int]] = collections.deque()

    def expected_end_at(self, done: int, running: int, total: int, now: float) -> float | None:
        """Record the counts, and return the end at the last ten minutes' rate, if it is known."""
        samples = self._samples
        if done != samples[-1][1] if samples else running:
            samples.append((now, done))
        while len(samples) > 1 and samples[1][0] < now - _RATE_SPAN_S:
            samples.popleft()
        if not samples or done <= samples[0][1]:
            return None
        since, done_then = samples[0]
        return round(now + (total - done) * (now - since) / (done - done_then))
