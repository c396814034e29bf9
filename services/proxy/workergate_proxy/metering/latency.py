"""Whether one more request would get its first token in time. Pure: `now` is passed in."""

import heapq
from collections.abc import Callable, Iterable

from workergate_proxy.metering.request_cost import RequestCost

# The share of the target that forecasts may fill. It settles where 3% of the requests are late.
_FIRST_SHARE, _LEAST_SHARE, _MOST_SHARE = 0.7, 0.2, 0.8
_AFTER_A_LATE_ONE, _AFTER_A_TIMELY_ONE = -0.03, 0.001
_MOST_RESERVED = 0.6
_RESERVE_HALVES_IN_S = 30
_LEAST_LEFT = 0.1  # of what a request has written, once it has outrun its estimate


class LatencyTarget:
    def __init__(self, seconds: float) -> None:
        self._target_s = seconds
        self._share = _FIRST_SHARE
        self._longest_reading_s = self._noted_at = 0.0

    def excess_s(self, wait_s: float, reading_s: float, now: float) -> float:
        """By how much the wait is too long.

        Every request leaves time for the longest recent prompt, not only for its own. Otherwise
        small ones would keep the queue just too long for a large one ever to get in.
        """
        faded = self._longest_reading_s * 0.5 ** ((now - self._noted_at) / _RESERVE_HALVES_IN_S)
        allowed_s = self._share * self._target_s
        self._longest_reading_s = min(max(faded, reading_s), _MOST_RESERVED * allowed_s)
        self._noted_at = now
        return wait_s + self._longest_reading_s - allowed_s

    def note_first_token(self, foreseen_s: float, took_s: float) -> None:
        if self._share / 2 <= foreseen_s / self._target_s <= 1:  # others say nothing of the limit
            step = _AFTER_A_LATE_ONE if took_s > self._target_s else _AFTER_A_TIMELY_ONE
            self._share = min(max(self._share + step, _LEAST_SHARE), _MOST_SHARE)


def work_ahead(
    open_requests: Iterable[RequestCost],
    written: Callable[[RequestCost], float],
    slots: int,
    rate: float,
    now: float,
) -> float:
    """Return the cost of what comes before a new prompt is read. `open_requests` are oldest first."""
    unread, being_read = 0.0, True
    free_after: list[float] = []  # for each slot, in tokens that every slot writes meanwhile
    for request_cost in open_requests:
        done = 0.0
        if request_cost.events or (not request_cost.streams and now >= request_cost.due_at):
            done = written(request_cost)
        elif request_cost.streams:
            unread += request_cost.reading / 2 if being_read else request_cost.reading
            being_read = False
        else:  # it will not say when its prompt has been read, so the forecast has to do
            unread += min(request_cost.reading, (request_cost.due_at - now) * rate)
        left = min(
            max(request_cost.writing - done, _LEAST_LEFT * done),
            max(request_cost.most_writing - done, 0),
        )
        if len(free_after) < slots:
            heapq.heappush(free_after, left)
        else:
            heapq.heapreplace(free_after, free_after[0] + left)
    return unread + (slots * free_after[0] if len(free_after) == slots else 0)
