"""The engine's speed is estimated while it is full, because an idle engine proves nothing.

A first score is less certain than what a partly full engine shows, so that corrects it too.
"""

import math

from msgspec import Struct

from workergate.bus.signals import EngineMetrics
from workergate_proxy.metering.learned import Learned

_SLOWEST, _FASTEST = 0.25, 2.0  # times the speed in the benchmark
_GAUGES_LAST_S = 5
_NEARLY_FULL = 0.75  # of the requests at once that gave the benchmark its full throughput
# The engine counts as full after 3 s of it, and for as long as it is full four fifths of the time.
_SUSTAINED_S = 3
_COOLING = 4
_SHORTEST_WINDOW_S = 5
_FEWEST_REQUESTS = 4
_LEAST_ACCOUNTED = 0.8  # of a window's time; the rest belongs to requests that still run
# This share of a window carries over, because a request's time and work may fall in different ones.
_CARRIED = 0.75
_FOLLOWS_IN_S = 15
_LARGEST_STEP = 0.5
# A score that is too low brings less traffic, so the engine might never be full again.
_RECOVERS_IN_S = 3600
_FOLLOWS_FIRST_IN_S = 8
# A request may spend this long outside any slot, as while it is sent and tokenised.
_LATENCY_S = 0.1


class _Window(Struct):
    """A window sums up the requests that have ended in about one round of the engine's slots."""

    began_at: float
    least: float = 0.0
    most: float = 0.0
    took_s: float = 0.0
    share_s: float = 0.0  # This includes the time that empty slots left unused.
    ended: int = 0

    def speeds(self, work_s: float) -> tuple[float, float]:
        """Return the engine's speed, if this work would have taken the benchmark `work_s`.

        The time that empty slots leave unused may change with the speed, or it may not. There is a
        number for each case, and the emptier the engine, the further they are apart.
        """
        unused_s = self.share_s - self.took_s
        return (work_s + unused_s) / self.share_s, work_s / max(self.took_s, 1e-9)


class ThroughputEstimator:
    def __init__(self, learned: Learned, now: float) -> None:
        self.engine_queues = False
        self.has_first_score = False
        self._learned = learned
        self._gauges = self._gauges_before = EngineMetrics()
        self._gauges_at = -math.inf
        self._ticked_at = now
        self._full_s = 0.0
        self._window: _Window | None = None
        self._partly_full = _Window(now)
        self._sums = [0.0] * 4  # of the windows since the engine became full

    def on_metrics(self, gauges: EngineMetrics, now: float) -> None:
        self._gauges_before, self._gauges, self._gauges_at = self._gauges, gauges, now

    def tick(self, now: float, *, at_engine: int, downloading: int, held_back: int) -> None:
        """Decide whether the engine is full.

        `held_back` requests wait in the proxy. `downloading` ones may be waiting for a linked file,
        and so do not show that the engine is busy.
        """
        passed_s, self._ticked_at = now - self._ticked_at, now
        gauges = self._gauges if now - self._gauges_at < _GAUGES_LAST_S else EngineMetrics()
        learned = self._learned
        # It takes two readings, because a batching engine lists each arrival as waiting briefly.
        waiting = min(gauges.waiting or 0, self._gauges_before.waiting or 0)
        self.engine_queues = waiting > downloading and at_engine > 1
        if gauges.running is None:
            runs_enough = at_engine - downloading >= learned.costs.saturating
        else:
            runs_enough = min(gauges.running, at_engine) >= _NEARLY_FULL * learned.costs.saturating
        if at_engine + held_back > 1 and (self.engine_queues or runs_enough or held_back):
            self._full_s = min(self._full_s + passed_s, 2 * _SUSTAINED_S)
        else:
            self._full_s = max(self._full_s - _COOLING * passed_s, 0)
            learned.speed += max(1 - learned.speed, 0) * min(passed_s / _RECOVERS_IN_S, 1)
        if self._full_s < _SUSTAINED_S:
            self._window = None

    def record_request(
        self, least: float, most: float, took_s: float, slots: int, now: float
    ) -> None:
        """Record a request that cost between `least` and `most`.

        The speed moves away from the benchmark's only as far as these bounds demand.
        """
        if self._full_s < _SUSTAINED_S:
            return
        if (window := self._window) is None:  # until the first end, all work is in open requests
            self._window, self._sums = _Window(now), [0.0] * 4
            return
        window.least += least
        window.most += most
        window.took_s += took_s
        window.ended += 1
        passed_s = now - window.began_at
        has_a_round = window.ended >= max(slots, _FEWEST_REQUESTS)
        is_accounted = window.took_s >= _LEAST_ACCOUNTED * passed_s
        if has_a_round and is_accounted and passed_s >= _SHORTEST_WINDOW_S:
            self._update_speed(window, passed_s)
            self._window = _Window(now)

    def correct_first_score(
        self, least: float, most: float, took_s: float, share_s: float, lasted_s: float
    ) -> None:
        """Learn from a request that an engine with a first score served while it was not full.

        The speed moves only as far as the window's bounds demand.
        """
        if not self.has_first_score or self._full_s >= _SUSTAINED_S:
            return
        window, learned = self._partly_full, self._learned
        latency_s = share_s * _LATENCY_S / max(lasted_s, _LATENCY_S)
        window.least += least
        window.most += most + latency_s * learned.costs.score
        window.took_s += took_s
        window.share_s += share_s
        window.ended += 1
        if window.share_s < _SHORTEST_WINDOW_S or window.ended < _FEWEST_REQUESTS:
            return
        self._partly_full = _Window(self._ticked_at)
        lowest = min(window.speeds(window.least / learned.costs.score))
        highest = max(window.speeds(window.most / learned.costs.score))
        seen = min(max(learned.speed, lowest), highest)
        self._move_speed(seen, window.share_s / _FOLLOWS_FIRST_IN_S)

    def _move_speed(self, seen: float, step: float) -> None:
        wanted = min(max(seen, _SLOWEST), _FASTEST)
        self._learned.speed += (wanted - self._learned.speed) * min(step, _LARGEST_STEP)

    def _update_speed(self, window: _Window, passed_s: float) -> None:
        learned = self._learned
        sums = window.least, window.most, window.took_s, passed_s
        self._sums = [_CARRIED * old + new for old, new in zip(self._sums, sums, strict=True)]
        least, most, took_s, passed_s = self._sums
        least_s, most_s = least / learned.costs.score, most / learned.costs.score
        seen = min(max(1, least_s / took_s), most_s / took_s)
        # Time and work can belong to requests that are still open. So the wall clock has to agree.
        seen = max(seen, min(learned.speed, most_s / passed_s))
        seen = min(seen, max(learned.speed, 1, least_s / passed_s))
        self._move_speed(seen, window.took_s / _FOLLOWS_IN_S)
