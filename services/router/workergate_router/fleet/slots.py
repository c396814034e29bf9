"""A worker gets the requests that its engine can start now, and just enough more to stay full."""

import math

# A freed slot stays empty for a round trip, unless the next request is already on its way. So a
# worker also gets as many requests as it ends in this time.
_ROUND_TRIP_S = 0.1
_FEW_SPARE = 8  # it may have this many more, or as many again as it has slots


class Slots:
    """This counts the slots that the gateway's requests take at one worker."""

    __slots__ = ("_clock_at", "_clock_s", "_limit", "concurrency", "used")

    def __init__(self) -> None:
        self.concurrency = 0  # the engine's; 0 if it is not known
        self.used = 0
        self._limit = math.inf
        self._clock_s = self._clock_at = 0.0

    @property
    def are_full(self) -> bool:
        return self.used >= self._limit

    def resize(self, concurrency: int | None, others: int, ended_per_s: float) -> None:
        """`others` are the worker's open requests from other routers, tickets and jobs."""
        self.concurrency, self._limit = concurrency or 0, math.inf
        if concurrency:
            # Half is always ours, or a router that fills a worker first would keep all of it.
            own = max(concurrency - others, math.ceil(concurrency / 2))
            spare = min(round(ended_per_s * _ROUND_TRIP_S), max(concurrency, _FEW_SPARE))
            self._limit = own + spare

    def change(self, slots: int, now: float) -> None:
        self._clock_s, self._clock_at = self.clock_s(now), now
        self.used += slots

    def clock_s(self, now: float) -> float:
        """Read a clock that advances by one slot's share of the engine's time."""
        return self._clock_s + (now - self._clock_at) / (max(self.used, self.concurrency) or 1)
