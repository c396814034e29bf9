"""A backlog holds the jobs that wait for one of the proxy's queues, oldest first.

Only the first job's request is loaded from disk, so any number of jobs take little memory.
"""

import bisect

from workergate_proxy.admission.queue import RequestQueue
from workergate_proxy.jobs.store import JobEntry


def _sort_key(job_entry: JobEntry) -> int:
    return job_entry.job.entry.id


class JobBacklog:
    def __init__(self, queue: RequestQueue) -> None:
        self.queue = queue
        self.queued: list[JobEntry] = []
        self.queued_load = 0.0
        self.first: JobEntry | None = None  # this job is being prepared, or waits in the queue
        self.attempts = 0

    def __len__(self) -> int:
        return len(self.queued) + (self.first is not None)

    def add(self, job_entry: JobEntry) -> None:
        bisect.insort(self.queued, job_entry, key=_sort_key)
        self.queued_load += job_entry.job.entry.workload

    def remove(self, job_entry: JobEntry) -> None:
        index = bisect.bisect_left(self.queued, _sort_key(job_entry), key=_sort_key)
        if self.queued[index : index + 1] == [job_entry]:
            del self.queued[index]
            self.queued_load = (
                self.queued_load - job_entry.job.entry.workload if self.queued else 0.0
            )
        elif self.first is job_entry:
            self.first = None

    def position(self, job_entry: JobEntry) -> int:
        """Return the job's position, where 1 is next. Earlier ordinary requests count too."""
        ahead = self.queue.waiting_before(job_entry.arrived_at)
        if job_entry is not self.first:
            ahead = max(ahead, self.first is not None)
            ahead += bisect.bisect_left(self.queued, _sort_key(job_entry), key=_sort_key)
        return ahead + 1
