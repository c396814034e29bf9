"""The limiter keeps forged tickets to a small share of the CPU, without delaying valid ones.

Checking a signature takes as long as serving ten requests. So the replies to failed checks are
spaced out, each by nine times as long as its check took. If a sender disconnects instead of waiting
for its reply, its address is blocked for that time.
"""

import asyncio
import time

_DELAY_FACTOR = 9
_MAX_ADDRESSES = 1000


class AuthFailureLimiter:
    def __init__(self) -> None:
        self._last_reply_at = 0.0
        self._blocked_until: dict[str | None, float] = {}

    def is_blocked(self, address: str | None) -> bool:
        return self._blocked_until.get(address, 0) > time.monotonic()

    async def delay_reply(self, address: str | None, check_s: float) -> None:
        """Delay the reply to a failed check. If the sender disconnects, block its address."""
        now, delay_s = time.monotonic(), _DELAY_FACTOR * check_s
        self._last_reply_at = max(self._last_reply_at, now) + delay_s
        try:
            await asyncio.sleep(self._last_reply_at - now)
        except asyncio.CancelledError:
            self._last_reply_at -= delay_s
            if len(self._blocked_until) >= _MAX_ADDRESSES:
                self._blocked_until.clear()
            since = max(self._blocked_until.get(address, 0), time.monotonic())
            self._blocked_until[address] = since + delay_s
            raise
