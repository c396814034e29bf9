"""The clock shares the engine's time among the requests that hold its slots.

An engine runs its oldest requests, and the others wait. So only those get time, and the shares of
all requests add up to the time for which the engine had work. The slots and the queue here are only
a model of the engine's own batch, for pricing: they hold up no request.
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
        self.prefill = 0.0  # the cost of the prompts of the requests that hold them
        self.rate = 1.0  # the cost that a full engine gets through in a second
        self.engine_queues = False  # then it has nothing to spare, however few it runs
        self._token_s = 1.0  # of a full engine, in the benchmark
        # An engine with empty slots is less efficient. For each number of running requests, this is
        # how much more of its time a token takes than when it is full.
        self._extra_token_s = [0.0]
        self._queued: OrderedDict[int, RequestCost] = OrderedDict()
        self._at = 0.0
        # These are running totals for one slot. A request's share is their growth while it ran.
        self._share_s = self._tokens = 0.0

    def calibrate(self, costs: Costs, curve: Sequence[CurvePoint]) -> None:
        self._token_s = 1 / costs.score
        self._extra_token_s = [0.0, *_extra_token_s_by_concurrency(costs, curve)]

    def advance(self, now: float) -> None:
        if (running := self.running) and now > self._at:
            share_s = (now - self._at) / running
            has_empty_slots = running < len(self._extra_token_s) and not self.engine_queues
            self._share_s += share_s
            self._tokens += share_s / (
                self._token_s + (self._extra_token_s[running] if has_empty_slots else 0)
            )
        self._at = now

    def start(self, request: RequestCost, now: float) -> None:
        request.is_sent = True
        if self.running < self.slots and not self._queued:
            self.advance(now)
            self._run(request)
        else:
            self._queued[id(request)] = request

    def stop(self, request: RequestCost, now: float) -> None:
        self.advance(now)
        request.share_s, request.benchmark_tokens = self._accrued(request)
        if request.slots:
            self.running -= request.slots
            self.prefill = self.prefill - request.prefill if self.running else 0.0
            request.slots = 0
        if self._queued:
            self._queued.pop(id(request), None)
            self._fill_slots()

    def set_slots(self, slots: int, now: float) -> None:
        self.advance(now)
        self.slots = slots
        self._fill_slots()

    def decodable(self, request: RequestCost) -> float:
        """Return how many tokens a request can have decoded in the time that its prefill left."""
        share_s, tokens = self._accrued(request)
        decode_s = share_s - request.prefill / self.rate
        if decode_s <= 0 or not tokens:
            return 0
        # A token takes its benchmark time at this concurrency, with the full engine's part of that
        # replaced by what it takes at the current speed.
        return decode_s / (share_s / tokens - self._token_s + 1 / self.rate)

    def took_s(self, request: RequestCost, decoded: float) -> float:
        """Return a stopped request's share of the time, without what empty slots left unused."""
        spare_s = (
            request.share_s / request.benchmark_tokens - self._token_s
            if request.benchmark_tokens
            else 0
        )
        return request.share_s - decoded * spare_s

    def _accrued(self, request: RequestCost) -> tuple[float, float]:
        return (
            request.share_s + request.slots * self._share_s,
            request.benchmark_tokens + request.slots * self._tokens,
        )

    def _fill_slots(self) -> None:
        while self._queued and self.running < self.slots:
            self._run(self._queued.popitem(last=False)[1])

    def _run(self, request: RequestCost) -> None:
        answers = request.size.answers if request.size else 1
        request.slots = slots = int(min(answers, self.slots)) if answers > 1 else 1
        request.share_s, request.benchmark_tokens = (
            -slots * self._share_s,
            -slots * self._tokens,
        )
        self.running += slots
        self.prefill += request.prefill


def _extra_token_s_by_concurrency(costs: Costs, curve: Sequence[CurvePoint]) -> list[float]:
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
