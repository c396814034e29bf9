"""This module collects the log lines that may explain a failure. The caller passes in the time."""

import collections

from workergate_bencher.engine.log_reader import TRACEBACK_FRAME, LogLine, LogMarker


class FailureCauses:
    """This class keeps the recent log lines that name a cause of failure.

    Clients' text reaches the log too, so these lines may affect only the wording of an error.
    """

    def __init__(self) -> None:
        self._causes: collections.deque[tuple[float, LogLine]] = collections.deque(maxlen=100)

    def record(self, line: LogLine, now: float) -> bool:
        """Keep the line if it names a cause, and return whether it does."""
        names_cause = not TRACEBACK_FRAME.search(line.text)
        if names_cause:
            self._causes.append((now, line))
        return names_cause

    def clear(self) -> None:
        self._causes.clear()

    def summary(self, since: float) -> str:
        """Quote the first cause, which often leads to the rest, and the first and last markers."""
        recent = [line for at, line in self._causes if at >= since]
        if not recent:
            return ""
        marked = [line for line in recent if line.marker is not LogMarker.EXCEPTION] or recent
        texts = dict.fromkeys(line.text for line in (recent[0], marked[0], marked[-1]))
        return f"the model log says: {'; and then: '.join(texts)}"
