"""These pure rules decide when a hosted worker.py counts as hanging.

All of the file's callbacks share one event loop. One that blocks holds up every other request,
before that request has been estimated or accounted.
"""

import math

from workergate.vast.patience import CLIENT_PATIENCE_S
from workergate_proxy.backends.hook_threads import HUNG_AFTER_S


class HangWatch:
    """The watch measures how long the file's event loop has not answered."""

    def __init__(self, stall_s: float | None) -> None:
        self.pinged_at = math.inf  # when the unanswered ping was sent, if there is one
        self.answered_at = -math.inf  # when the loop last answered any other call
        self._stall_s = stall_s
        self._serving_since = self._last_working_at = -math.inf

    @property
    def silent_since(self) -> float:
        return max(self.pinged_at, self.answered_at)

    def hang_error(self, now: float, *, serving: bool, is_working: bool) -> str:
        """Return an error message if the file hangs, and otherwise an empty string.

        `is_working` says that the file is answering an accounted request, and so may block while it
        computes the reply. A benchmark may block it too, so only the time in which the engine is
        `serving` counts.
        """
        if not serving:
            self._serving_since = now
        if is_working:
            self._last_working_at = now
        silent_s = now - max(self.silent_since, self._serving_since)
        limit_s = self._stall_s or CLIENT_PATIENCE_S
        if not self._stall_s and min(silent_s, now - self._last_working_at) > HUNG_AFTER_S:
            limit_s = HUNG_AFTER_S
        if silent_s <= limit_s:
            return ""
        return f"a callback has blocked the worker's file for over {limit_s:g} s (STALL_SECONDS)"
