"""These rules predict whether one more request would get its first token in time."""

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
        self._longest_prefill_s = self._updated_at = 0.0

    def excess_s(self, wait_s: float, prefill_s: float, now: float) -> float:
        """Return by how much the wait is too long for the target.

        Every request leaves time for the longest recent prompt, not only for its own. Otherwise
        small ones would keep the queue just too long for a large one ever to get in.
        """
        faded = self._longest_prefill_s * 0.5 ** ((now - self._updated_at) / _RESERVE_HALVES_IN_S)
        allowed_s = self._share * self._target_s
        self._longest_prefill_s = min(max(faded, prefill_s), _MOST_RESERVED * allowed_s)
        self._updated_at = now
        return wait_s + self._longest_prefill_s - allowed_s

    def record_first_token(self, predicted_s: float, took_s: float) -> None:
        if self._share / 2 <= predicted_s / self._target_s <= 1:  # others say nothing of the limit
            step = _AFTER_A_LATE_ONE if took_s > self._target_s else _AFTER_A_TIMELY_ONE
            self._share = min(max(self._share + step, _LEAST_SHARE), _MOST_SHARE)


def work_ahead(
    open_requests: Iterable[RequestCost],
    decoded: Callable[[RequestCost], float],
    slots: int,
    rate: float,
    now: float,
) -> float:
    """Return the cost of what comes before a new prefill. The oldest request is first."""
    prefill_left, is_prefilling = 0.0, True
    free_after: list[float] = []  # for each slot, in tokens that every slot writes meanwhile
    for request in open_requests:
        done = 0.0
        if request.events or (not request.streams and now >= request.due_at):
            done = decoded(request)
        elif request.streams:
            prefill_left += request.prefill / 2 if is_prefilling else request.prefill
            is_prefilling = False
        else:  # it will not say when its prompt has been read, so the forecast has to do
            prefill_left += min(request.prefill, (request.due_at - now) * rate)
        left = min(
            max(request.decode - done, _LEAST_LEFT * done),
            max(request.max_decode - done, 0),
        )
        if len(free_after) < slots:
            heapq.heappush(free_after, left)
        else:
            heapq.heapreplace(free_after, free_after[0] + left)
    return prefill_left + (slots * free_after[0] if len(free_after) == slots else 0)
