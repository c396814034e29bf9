"""When a hosted worker.py counts as hanging. Pure, and `now` is passed in.

All its callbacks share one event loop, so one that blocks holds up every request, before that
request is weighed or counted.
"""

import math

from workergate.vast.patience import CLIENT_PATIENCE_S
from workergate_proxy.backends.hook_threads import HUNG_AFTER_S


class HangWatch:
    def __init__(self, stall_s: float | None) -> None:
        self.asked_at = math.inf  # when the loop was sent the question that it has yet to answer
        self.answered_at = -math.inf  # when the loop last answered any other call
        self._stall_s = stall_s
        self._serving_since = self._at_work_at = -math.inf

    @property
    def silent_since(self) -> float:
        return max(self.asked_at, self.answered_at)

    def verdict(self, now: float, *, serving: bool, at_work: bool) -> str:
        """Return the error, or nothing.

        `at_work`: the file is answering a counted request, and may block to compute the reply.
        A benchmark may block it too, so only time in which the engine is `serving` counts.
        """
        if not serving:
            self._serving_since = now
        if at_work:
            self._at_work_at = now
        silent_s = now - max(self.silent_since, self._serving_since)
        limit_s = self._stall_s or CLIENT_PATIENCE_S
        if not self._stall_s and min(silent_s, now - self._at_work_at) > HUNG_AFTER_S:
            limit_s = HUNG_AFTER_S
        if silent_s <= limit_s:
            return ""
        return f"a callback has blocked the worker's file for over {limit_s:g} s (STALL_SECONDS)"
