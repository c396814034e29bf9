"""The benchmarks that workers have measured, kept for new workers that are like them."""

from workergate.vast.additions import SharedScore

_MOST_KEPT = 256


class Scores:
    def __init__(self) -> None:
        self._by_likeness: dict[str, SharedScore] = {}  # the longest unused first

    def exchange(self, offered: SharedScore) -> SharedScore:
        """The newer of the worker's and the one that was kept."""
        kept = self._by_likeness.pop(offered.likeness, offered)
        newest = max(kept, offered, key=lambda score: (bool(score.report), score.measured_at))
        self._by_likeness[offered.likeness] = newest
        if len(self._by_likeness) > _MOST_KEPT:
            del self._by_likeness[next(iter(self._by_likeness))]
        return newest
