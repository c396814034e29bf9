"""Keeping forged tickets to a small share of the proxy's time, without delaying valid ones.

Checking a signature takes as long as serving ten requests. So the answers to failed checks are
spaced out, each by some times as long as its check took. A sender that does not wait for its answer
has its address rest for that time instead.
"""

import asyncio
import time

_REST_PER_CHECK = 9
_MOST_ADDRESSES = 1000


class AuthFailureLimiter:
    def __init__(self) -> None:
        self._last_answer_at = 0.0
        self._rests_until: dict[str | None, float] = {}

    def rests(self, address: str | None) -> bool:
        return self._rests_until.get(address, 0) > time.monotonic()

    async def hold_answer(self, address: str | None, check_s: float) -> None:
        """Cancelled if the sender leaves."""
        now, rest_s = time.monotonic(), _REST_PER_CHECK * check_s
        self._last_answer_at = max(self._last_answer_at, now) + rest_s
        try:
            await asyncio.sleep(self._last_answer_at - now)
        except asyncio.CancelledError:
            self._last_answer_at -= rest_s
            if len(self._rests_until) >= _MOST_ADDRESSES:
                self._rests_until.clear()
            since = max(self._rests_until.get(address, 0), time.monotonic())
            self._rests_until[address] = since + rest_s
            raise
