"""Sharing the engine's time among the requests that hold its slots. Pure: `now` is passed in.

An engine runs its oldest requests, and the others wait. So only those get time, and the shares of
all requests add up to the time for which the engine had work.
"""

import bisect
from collections import OrderedDict
from collections.abc import Sequence

from workergate.bus.signals import Costs, CurvePoint
from workergate_proxy.metering.request_cost import RequestCost


class EngineClock:
    def __init__(self) -> None:
        self.slots = 1
        self.running = 0  # slots that are held
        self.reading = 0.0  # the cost of the prompts of the requests that hold them
        self.rate = 1.0  # the cost that a full engine gets through in a second
        self.engine_queues = False  # then it has nothing to spare, however few it runs
        self._token_s = 1.0  # of a full engine, in the benchmark
        self._spare_s = [0.0]
        self._queued: OrderedDict[int, RequestCost] = OrderedDict()
        self._at = 0.0
        # For one slot, since the start. A tab holds the difference between two readings.
        self._share_s = self._tokens = 0.0

    def calibrate(self, costs: Costs, curve: Sequence[CurvePoint]) -> None:
        self._token_s = 1 / costs.score
        self._spare_s = [0.0, *_spare_s_by_concurrency(costs, curve)]

    def advance(self, now: float) -> None:
        if (running := self.running) and now > self._at:
            share_s = (now - self._at) / running
            has_spare = running < len(self._spare_s) and not self.engine_queues
            self._share_s += share_s
            self._tokens += share_s / (self._token_s + (self._spare_s[running] if has_spare else 0))
        self._at = now

    def start(self, request_cost: RequestCost, now: float) -> None:
        request_cost.is_sent = True
        if self.running < self.slots and not self._queued:
            self.advance(now)
            self._run(request_cost)
        else:
            self._queued[id(request_cost)] = request_cost

    def stop(self, request_cost: RequestCost, now: float) -> None:
        self.advance(now)
        request_cost.share_s, request_cost.usual_tokens = self._read(request_cost)
        if request_cost.slots:
            self.running -= request_cost.slots
            self.reading = self.reading - request_cost.reading if self.running else 0.0
            request_cost.slots = 0
        if self._queued:
            self._queued.pop(id(request_cost), None)
            self._fill_slots()

    def set_slots(self, slots: int, now: float) -> None:
        self.advance(now)
        self.slots = slots
        self._fill_slots()

    def writable(self, request_cost: RequestCost) -> float:
        """Return what a request can have written so far, in the time that its prompt has left."""
        share_s, tokens = self._read(request_cost)
        writing_s = share_s - request_cost.reading / self.rate
        if writing_s <= 0 or not tokens:
            return 0
        return writing_s / (share_s / tokens - self._token_s + 1 / self.rate)

    def took_s(self, request_cost: RequestCost, written: float) -> float:
        """Return a stopped request's share of the time, without what empty slots left unused."""
        spare_s = (
            request_cost.share_s / request_cost.usual_tokens - self._token_s
            if request_cost.usual_tokens
            else 0
        )
        return request_cost.share_s - written * spare_s

    def _read(self, request_cost: RequestCost) -> tuple[float, float]:
        return (
            request_cost.share_s + request_cost.slots * self._share_s,
            request_cost.usual_tokens + request_cost.slots * self._tokens,
        )

    def _fill_slots(self) -> None:
        while self._queued and self.running < self.slots:
            self._run(self._queued.popitem(last=False)[1])

    def _run(self, request_cost: RequestCost) -> None:
        answers = request_cost.size.answers if request_cost.size else 1
        request_cost.slots = slots = int(min(answers, self.slots)) if answers > 1 else 1
        request_cost.share_s, request_cost.usual_tokens = (
            -slots * self._share_s,
            -slots * self._tokens,
        )
        self.running += slots
        self.reading += request_cost.reading


def _spare_s_by_concurrency(costs: Costs, curve: Sequence[CurvePoint]) -> list[float]:
    """Return how much longer a token takes than on a full engine, from one request at once on.

    Between the benchmark's steps, a round of tokens is taken to grow evenly with the requests.
    """
    rounds_s = {p.concurrency: p.concurrency * p.spare_s for p in curve if p.spare_s is not None}
    if len(rounds_s) < 2:  # then the slots are taken to be independent
        rounds_s = {1: (costs.saturating - 1) / costs.score, costs.saturating: 0}
    steps, spare_s = sorted(rounds_s), []
    for running in range(1, costs.saturating):
        place = min(max(bisect.bisect_right(steps, running), 1), len(steps) - 1)
        low, high = steps[place - 1], steps[place]
        along = (running - low) / (high - low)
        spare_s.append(max((1 - along) * rounds_s[low] + along * rounds_s[high], 0) / running)
    return spare_s
