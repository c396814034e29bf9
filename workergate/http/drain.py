"""A stopping service drains: it lets open requests finish, and cuts those that take too long."""

import asyncio
import logging
import time
from collections.abc import Callable

from workergate.http.listener import Listeners
from workergate.runtime.service import poll_until

log = logging.getLogger(__name__)

_POLL_S = 0.05


class Drain:
    def __init__(self, listeners: Listeners, *, grace_s: float, handover_s: float) -> None:
        """Start both periods. During the handover, others learn that this service is stopping."""
        now = time.monotonic()
        self._listeners = listeners
        self._deadline = now + grace_s
        self._handover_ends_at = now + handover_s

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def end_grace_period(self) -> None:
        self._deadline = time.monotonic()

    async def wait_until(self, is_done: Callable[[], bool]) -> None:
        """Wait until `is_done` and the handover is over, but no longer than the grace period."""
        while self.seconds_left > 0:
            if is_done() and time.monotonic() >= self._handover_ends_at:
                return
            await asyncio.sleep(_POLL_S)

    async def close_connections(self, open_requests: int, *, linger_s: float) -> None:
        """Cut the requests that are still open. Finished replies get `linger_s` to be sent."""
        self._listeners.stop_listening()
        if open_requests:
            log.warning("the grace period is over; cutting %d requests", open_requests)
        connections = self._listeners.connections
        for connection in list(connections):
            connection.close_or_abort()
        await poll_until(lambda: not connections, linger_s)
