"""A worker gets the requests that its engine can start now, and just enough more to stay full."""

import math

# A freed slot stays empty for a round trip, unless the next request is already on its way. So a
# worker also gets as many requests as it ends in this time.
_ROUND_TRIP_S = 0.1
_FEW_SPARE = 8  # it may have this many more, or as many again as it has slots


class Slots:
    """This counts the slots that the gateway's requests take at one worker."""

    __slots__ = (
        *("_changed_at", "_engine_s_per_slot", "_limit", "concurrency", "lends_again_at", "lent"),
        *("others", "used", "worker_decides_turns"),
    )

    def __init__(self) -> None:
        self.concurrency = 0  # the engine's; 0 if it is not known
        self.used = self.others = 0
        # Batches' lines have these. They never make the worker full, because they give way.
        self.lent, self.lends_again_at = 0, 0.0
        self.worker_decides_turns = False
        self._limit = math.inf
        self._engine_s_per_slot = self._changed_at = 0.0

    @property
    def are_full(self) -> bool:
        # A team gets its turns at the worker only while one of its requests waits there.
        if self.worker_decides_turns and self.used <= self.concurrency:
            return False
        return self.used >= self._limit

    def resize(self, concurrency: int | None, others: int, ended_per_s: float) -> None:
        """`others` are the worker's open requests from other routers, tickets and jobs."""
        self.concurrency, self.others, self._limit = concurrency or 0, others, math.inf
        if concurrency:
            # Half is always ours, or a router that fills a worker first would keep all of it.
            own = max(concurrency - others, math.ceil(concurrency / 2))
            spare = min(round(ended_per_s * _ROUND_TRIP_S), max(concurrency, _FEW_SPARE))
            self._limit = own + spare

    def change(self, slots: int, now: float) -> None:
        self._engine_s_per_slot, self._changed_at = self.engine_s_per_slot(now), now
        self.used += slots

    def lend(self, slots: int, now: float) -> None:
        self.change(0, now)
        self.lent += slots

    def engine_s_per_slot(self, now: float) -> float:
        """Return a running total. Between two readings, it grows by one slot's engine time."""
        sharers = max(self.used + self.lent, self.concurrency) or 1
        return self._engine_s_per_slot + (now - self._changed_at) / sharers
