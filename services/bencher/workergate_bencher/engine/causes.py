"""What the model log says about a failure's cause. Pure, and `now` is passed in."""

import collections

from workergate_bencher.engine.log_reader import TRACEBACK_FRAME, Line, Mark


class Causes:
    """Clients' text reaches the log too, so nothing here may decide more than a wording."""

    def __init__(self) -> None:
        self._causes: collections.deque[tuple[float, Line]] = collections.deque(maxlen=100)

    def hear(self, line: Line, now: float) -> bool:
        """Whether the line names a cause."""
        names_cause = not TRACEBACK_FRAME.search(line.text)
        if names_cause:
            self._causes.append((now, line))
        return names_cause

    def forget(self) -> None:
        self._causes.clear()

    def summary(self, since: float) -> str:
        """The first cause, which the others tend to follow from, and the first and last marker."""
        recent = [line for at, line in self._causes if at >= since]
        if not recent:
            return ""
        marked = [line for line in recent if line.mark is not Mark.EXCEPTION] or recent
        texts = dict.fromkeys(line.text for line in (recent[0], marked[0], marked[-1]))
        return f"the model log says: {'; and then: '.join(texts)}"
