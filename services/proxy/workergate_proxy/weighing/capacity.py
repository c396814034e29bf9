"""The score, corrected by the work that a saturated engine completes. Pure: `now` is passed in."""

import itertools
import math
from collections.abc import Iterable

from workergate.bus.signals import Costs

LOWEST, HIGHEST = 0.25, 2.0  # times the benchmark's score
_SHORTEST_STEP_S = 0.002  # of its clock, which spares work under heavy traffic
_FOLLOWS_IN_S = 20
_LARGEST_STEP = 0.5
_SHORTEST_WINDOW_S = 5
_FEWEST_REQUESTS = 4
_LEAST_KNOWN = 0.5  # the share of a window's time that must be accounted for to lower the score
_STRAGGLERS = 0.1  # the share of a round that a window does not wait for
_DRAINED = 0.7  # times the requests that were open when the window began
_SHORT_QUEUE = 2  # open requests for each slot
# Saturation counts once it has lasted a while, and as long as it holds four fifths of the time.
_SUSTAINED_S = 3
_COOLING = 4
# A score that is too low brings less traffic, so the engine might never be saturated again.
_RECOVERS_IN_S = 3600


class Capacity:
    """Call `advance` before any of the public attributes is changed or read."""

    def __init__(self) -> None:
        self.score = self.measured = 0.0
        self.open = self.at_engine = 0
        self.engine_queues = False  # by its own metrics
        # Runs at one request's share of the engine: slower, the more of them there are.
        self.share_s = 0.0
        self.reading_share_s = 0.0  # the same for a prompt, which also takes all that is spare
        self._saturating = 1
        self._at = self.next_step_at = 0.0
        self._heat_s = 0.0
        self.round: set[int] = set()  # ran when the window began, and still do
        self._in_window = False
        self._clear_window()

    def calibrate(self, costs: Costs) -> None:
        self.score = self.measured = costs.score
        self._saturating, self._in_window = costs.saturating, False

    def advance(self, now: float) -> None:
        if now < self.next_step_at:
            return
        passed_s, self._at, self.next_step_at = now - self._at, now, now + _SHORTEST_STEP_S
        at_engine, full = self.at_engine, self._saturating
        self.reading_share_s += passed_s / (at_engine or 1)
        if self.open > 1 and (self.open >= full or self.engine_queues):
            self.share_s += passed_s / (at_engine or 1)
            self._busy_s += passed_s
            self._heat_s = min(self._heat_s + passed_s, 2 * _SUSTAINED_S)
            return
        self.share_s += passed_s / full
        self._busy_s += passed_s * at_engine / full
        if self._heat_s:
            self._heat_s = max(self._heat_s - _COOLING * passed_s, 0)
        if self.score < self.measured:
            self.score += (self.measured - self.score) * min(passed_s / _RECOVERS_IN_S, 1)

    def note_end(
        self, work: float | None, share_s: float, slots: int, open_ids: Iterable[int]
    ) -> None:
        """None: nobody knows how much the engine did for that request. The ids are oldest first.

        Work is seen only when a request ends. So a window runs from one end until the whole round
        of requests that were running then has ended too, the long ones as well as the short.
        """
        if self._heat_s < _SUSTAINED_S:
            self._in_window = False
            return
        if self._in_window:
            if work is None:
                self._unknown += 1
                self._unknown_s += share_s
            else:
                self._work += work
            self._ended += 1
            self._ended_s += share_s
            if (
                len(self.round) > _STRAGGLERS * slots
                or self._ended < max(slots, _FEWEST_REQUESTS)
                or self._busy_s < _SHORTEST_WINDOW_S
            ):
                return
            self._follow(self._nearest_possible_rate(slots))
        self._in_window, self.round = True, set(itertools.islice(open_ids, slots - 1))
        self._clear_window()

    def _clear_window(self) -> None:
        self._open_before, self._work, self._busy_s = self.open, 0.0, 0.0
        self._ended = self._ended_s = self._unknown = self._unknown_s = 0.0

    def _nearest_possible_rate(self, slots: int) -> float:
        """Requests end in clumps, so a window may hold more or less than was done in it.

        The shares of those that ended are a second measure of their time, and the score moves only
        as far as both agree. In a long queue, requests hold shares that nobody has worked for.
        """
        busy_s = self._busy_s
        queue_is_short = max(self.open, self._open_before) <= _SHORT_QUEUE * slots
        ended_s = self._ended_s if queue_is_short and self._ended_s else busy_s
        lowest = self._work / max(busy_s, ended_s)
        # While a queue drains, the clock already flatters the engine.
        shortest_s = busy_s if self.open < _DRAINED * self._open_before else min(busy_s, ended_s)
        # The unknown requests may have had none of the engine's time, or all of their share.
        # By their number too: beside a long queue, a request gets far more than its share.
        known = 1 - max(self._unknown_s / busy_s, self._unknown / self._ended)
        highest = self._work / (known * shortest_s) if known > _LEAST_KNOWN else math.inf
        return min(max(self.score, lowest), highest)

    def _follow(self, rate: float) -> None:
        rate = min(max(rate, LOWEST * self.measured), HIGHEST * self.measured)
        self.score += (rate - self.score) * min(self._busy_s / _FOLLOWS_IN_S, _LARGEST_STEP)
