"""The jobs that wait for one of the proxy's queues, oldest first.

Only the first has left the disk for that queue, so any number of them take little memory.
"""

import bisect

from workergate_proxy.admission.queue import RequestQueue
from workergate_proxy.jobs.store import JobEntry


def _order(job_entry: JobEntry) -> int:
    return job_entry.job.entry.id


class JobBacklog:
    def __init__(self, queue: RequestQueue) -> None:
        self.queue = queue
        self.queued: list[JobEntry] = []
        self.queued_load = 0.0
        self.first: JobEntry | None = None  # on its way to the queue, or in it
        self.attempts = 0

    def __len__(self) -> int:
        return len(self.queued) + (self.first is not None)

    def add(self, job_entry: JobEntry) -> None:
        bisect.insort(self.queued, job_entry, key=_order)
        self.queued_load += job_entry.job.entry.workload

    def remove(self, job_entry: JobEntry) -> None:
        place = bisect.bisect_left(self.queued, _order(job_entry), key=_order)
        if self.queued[place : place + 1] == [job_entry]:
            del self.queued[place]
            self.queued_load = (
                self.queued_load - job_entry.job.entry.workload if self.queued else 0.0
            )
        elif self.first is job_entry:
            self.first = None

    def position(self, job_entry: JobEntry) -> int:
        """1 is next. Ordinary requests that came earlier count too."""
        ahead = self.queue.waiting_before(job_entry.arrived_at)
        if job_entry is not self.first:
            ahead = max(ahead, self.first is not None)
            ahead += bisect.bisect_left(self.queued, _order(job_entry), key=_order)
        return ahead + 1
