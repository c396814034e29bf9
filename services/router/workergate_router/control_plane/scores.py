"""The score cache keeps the workers' benchmarks, for new workers that are like them.

It is only in memory, so a score is lost if every router restarts while its model has no worker.
"""

from workergate.vast.extensions import SharedScore

_MOST_KEPT = 256


class ScoreCache:
    def __init__(self) -> None:
        self._by_likeness: dict[str, SharedScore] = {}  # the longest unused first

    def exchange(self, offered: SharedScore) -> SharedScore:
        """Keep and return the newer of the worker's score and the cached one."""
        kept = self._by_likeness.pop(offered.likeness, offered)
        newest = max(kept, offered, key=lambda score: (bool(score.report), score.measured_at))
        self._by_likeness[offered.likeness] = newest
        if len(self._by_likeness) > _MOST_KEPT:
            del self._by_likeness[next(iter(self._by_likeness))]
        return newest
