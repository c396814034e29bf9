"""These pure rules choose the sweep's next concurrency. Steps must be sorted by concurrency."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from workergate_bencher.measure.report import Step

MAX_CONCURRENCY = 2048
# Throughput has stopped growing if doubling the concurrency gains less than this.
_GROWTH = 1.05
# A first score is of no use while doubling the concurrency still gains more than this.
_STEEP_GROWTH = 1.25
_NEARLY_LINEAR = 0.7
_QUEUED = 0.75  # An engine has a queue if at most this share of the open streams get tokens.
_NEAR_ENOUGH = 1.2  # Two concurrencies within this ratio need no step between them.
_FAILURES_TOLERATED = 0.05
_ROUNDS_PER_STEP = 2.2  # A step takes one round to settle, one to measure, and a margin.
_WINDOW_SHARE = 1 / 60  # of the budget
_LONG_WINDOW_SHARE = 1 / 5
_ENOUGH_REQUESTS = 30
_AGREEMENT = 1.02
_ROUNDS_PER_CONFIRMATION = 2.6
# A confirmation is worthwhile if its requests can be this many times longer.
_WORTH_CONFIRMING = 2


def meets_target(step: Step, slo_ttft_s: float) -> bool:
    reliable = step.failures <= _FAILURES_TOLERATED * (step.successes + step.failures)
    return reliable and step.ttft_s is not None and step.ttft_s.p95 <= slo_ttft_s


def still_growing(steps: Sequence[Step]) -> bool:
    *earlier, last = steps
    queues = last.running and last.running <= min(last.waiting or 0, last.concurrency / 2)
    if queues and not _nearly_linear(steps):
        # The metrics show that half of the callers only wait, and the timings agree.
        return False
    return all(_grew(step, last, _GROWTH) for step in earlier)


def is_far_from_top(steps: Sequence[Step]) -> bool:
    return still_growing(steps) and (len(steps) < 2 or _grew(steps[-2], steps[-1], _STEEP_GROWTH))


def _grew(before: Step, after: Step, per_doubling: float) -> bool:
    doublings = math.log2(after.concurrency / before.concurrency)
    return bool(after.throughput > before.throughput * per_doubling**doublings)


def _slots_shown(step: Step) -> int:
    """Return how many of a stream timer's streams got tokens while others waited, or 0."""
    writing = step.writing or 0
    return writing if writing <= _QUEUED * step.concurrency else 0


def with_full_slots(steps: Sequence[Step]) -> list[Step]:
    """Add the step at the engine's slots, which a stream timer's step with a queue has timed."""
    last = steps[-1]
    if not (slots := _slots_shown(last)):
        return list(steps)
    full = replace(last, concurrency=slots, load=last.load * slots / last.concurrency)
    return [*(step for step in steps if step.concurrency < slots), full, last]


def next_stream_count(steps: Sequence[Step], max_concurrency: int) -> int | None:
    """Return how many streams a stream timer opens next, or None if it has reached the top.

    Its steps are brief, so one that is flat may be noise.
    """
    if not steps:
        return 1
    rising = still_growing(steps) or still_growing(steps[:-1])
    if not (rising and steps[-1].throughput) or _slots_shown(steps[-1]):
        return None
    return next(iter(_higher(steps, max_concurrency)), None)


def knee(steps: Sequence[Step]) -> Step:
    """Return the step with the lowest concurrency that has nearly the best throughput."""
    best = max(step.throughput for step in steps)
    return next(step for step in steps if step.throughput * _GROWTH >= best)


def known_slots(steps: Sequence[Step]) -> int:
    """Return how many requests the engine says that it ran while others waited, or 0."""
    return int(max((step.running or 0 for step in steps if step.waiting), default=0))


def filling_step(steps: Sequence[Step]) -> Step:
    """Return the first step that fills every known slot.

    It may be above the knee, because long requests gain more from batching than short ones.
    """
    least = min(max(known_slots(steps), knee(steps).concurrency), steps[-1].concurrency)
    return next(step for step in steps if step.concurrency >= least)


def last_on_target(steps: Sequence[Step], slo_ttft_s: float) -> Step | None:
    return next((step for step in reversed(steps) if meets_target(step, slo_ttft_s)), None)


class Trial(NamedTuple):
    concurrency: int
    scale: float
    shortest_s: float  # the least time for which it is measured


class Search:
    """The search climbs while throughput grows, returns to the knee or target, then confirms."""

    def __init__(
        self,
        budget_s: float,
        steady_s: float,
        scale: float,
        max_concurrency: int,
        slo_ttft_s: float | None,
    ) -> None:
        self.steps: list[Step] = []
        self.confirmation: Step | None = None
        self._scale = scale
        self._budget_s = budget_s
        self._steady_s = steady_s
        self._max_concurrency = max_concurrency
        self._slo_ttft_s = slo_ttft_s
        self._repeated: set[int] = set()
        self._went_back = self._confirms = False

    @property
    def best(self) -> Step:
        return max(self.steps, key=lambda step: step.throughput)

    def add(self, step: Step) -> None:
        if step.scale != self._scale or self._confirms:
            self.confirmation = step
            return
        others = [other for other in self.steps if other.concurrency != step.concurrency]
        if len(others) < len(self.steps):
            self._repeated.add(step.concurrency)
        self.steps = sorted([*others, step], key=lambda step: step.concurrency)
        self._went_back |= step is not self.steps[-1]

    def next_trial(self, left_s: float) -> Trial | None:
        """Return the next trial, or None if the curve is known or there is no time for one."""
        steps, target, window_s = self.steps, self._slo_ttft_s, self._budget_s * _WINDOW_SHARE
        if not steps:
            return Trial(1, self._scale, window_s)
        on_target = target is not None and meets_target(steps[-1], target)
        rising = on_target or still_growing(steps) or _may_be_warming_up(steps)
        wanted = _higher(steps, self._max_concurrency) if rising else []
        if target is not None:
            wanted += _at_the_target(steps, target)
        elif not self._went_back:
            wanted += _at_the_knee(steps)
        for concurrency in wanted:
            if _seconds_for(concurrency, steps) <= left_s:
                return Trial(concurrency, self._scale, window_s)
        return None

    def overtime_trial(self, left_s: float) -> Trial | None:
        """Return the next trial for a first score whose time is up, but which is of no use yet."""
        trial = self.next_trial(left_s)
        # Two requests show whether a slow engine can run several, in half the time that four take.
        return trial._replace(concurrency=2) if trial and len(self.steps) == 1 else trial

    def closing_trial(self, left_s: float) -> Trial | None:
        """Return a trial that repeats the best step, or None if it is needless or time is up."""
        if self.confirmation:
            return None
        # Any time beyond one budget is only for raising the concurrency.
        left_s = min(left_s, self._budget_s)
        trial = self._longer_requests(left_s) or self._longer_timing(left_s)
        self._confirms = trial is not None
        return trial or self._repeat_best(left_s)

    def closing_scale(self, left_s: float) -> float:
        """Return the scale that the requests of the closing trial would have."""
        trial = self._longer_requests(min(left_s, self._budget_s))
        return trial.scale if trial else self._scale

    def _longer_requests(self, left_s: float) -> Trial | None:
        """Return a trial with longer requests, if there is time for one.

        Short requests overstate the overhead of a request, and understate the cost of a long
        context.
        """
        top = filling_step(self.steps)
        if top.duration_s is None:
            return None
        growth = min(left_s / (_ROUNDS_PER_CONFIRMATION * top.duration_s.p95), 1 / self._scale)
        if growth < _WORTH_CONFIRMING:
            return None
        window_s = self._long_window_s(left_s, growth * top.duration_s.p95)
        return Trial(top.concurrency, min(self._scale * growth, 1.0), window_s)

    def _longer_timing(self, left_s: float) -> Trial | None:
        """Return a longer trial of the best step, if that was too brief to average out noise."""
        best = self.best
        if best.duration_s is None or best.seconds >= self._steady_s / 2:
            return None
        window_s = min(self._steady_s, left_s - _ROUNDS_PER_CONFIRMATION * best.duration_s.p95)
        return Trial(best.concurrency, self._scale, window_s) if window_s > best.seconds else None

    def _repeat_best(self, left_s: float) -> Trial | None:
        """Return a longer trial to replace the best step, if that may have been a lucky outlier."""
        best = self.best
        if best.successes >= _ENOUGH_REQUESTS or best.concurrency in self._repeated:
            return None
        agreeing = [step for step in self.steps if step.throughput * _AGREEMENT >= best.throughput]
        if len(agreeing) > 1 or best.duration_s is None:
            return None
        window_s = self._long_window_s(left_s, best.duration_s.p95)
        return (
            Trial(best.concurrency, self._scale, window_s)
            if window_s > best.duration_s.p50
            else None
        )

    def _long_window_s(self, left_s: float, round_s: float) -> float:
        spare_s = left_s - _ROUNDS_PER_CONFIRMATION * round_s
        return max(min(spare_s, self._budget_s * _LONG_WINDOW_SHARE), round_s / 4)


def _may_be_warming_up(steps: Sequence[Step]) -> bool:
    """Return whether one flat step with no queue may be a pause to compile for a batch size."""
    return len(steps) > 1 and steps[-1].waiting == 0 and still_growing(steps[:-1])


def _higher(steps: Sequence[Step], max_concurrency: int) -> list[int]:
    """Return the higher concurrencies to try, with the largest first.

    The stride is long while throughput grows almost linearly. The shorter strides take less time.
    """
    last = steps[-1]
    strides = (4, 2, 1.5) if _nearly_linear(steps) else (2, 1.5)
    wanted = (min(math.ceil(last.concurrency * stride), max_concurrency) for stride in strides)
    return [concurrency for concurrency in wanted if concurrency > last.concurrency]


def _at_the_knee(steps: Sequence[Step]) -> list[int]:
    """Return a guess at the knee, if a long stride may have passed it by far.

    The guess is where linear growth from the step below would reach the top throughput.
    """
    top = knee(steps)
    below = [step for step in steps if step.concurrency < top.concurrency and step.throughput]
    if not below:
        return []
    guess = round(top.throughput / _per_caller(below[-1]))
    useful = below[-1].concurrency < guess and guess * _NEAR_ENOUGH < top.concurrency
    return [guess] if useful and top.concurrency > 2 * below[-1].concurrency else []


def _at_the_target(steps: Sequence[Step], slo_ttft_s: float) -> list[int]:
    met = last_on_target(steps, slo_ttft_s)
    if met is None or met is steps[-1]:
        return []
    low, high = met.concurrency, steps[steps.index(met) + 1].concurrency
    return [(low + high) // 2] if high > max(low + 1, low * _NEAR_ENOUGH) else []


def _nearly_linear(steps: Sequence[Step]) -> bool:
    before = steps[max(len(steps) - 2, 0)]
    return _per_caller(steps[-1]) >= _NEARLY_LINEAR * _per_caller(before)


def _per_caller(step: Step) -> float:
    return step.throughput / step.concurrency


def _seconds_for(concurrency: int, steps: Sequence[Step]) -> float:
    """Estimate how long a step at this concurrency would take.

    Past the knee, added callers only wait, so the time grows in proportion. Before the knee the
    estimate is optimistic, which is safe because the deadline stops a step that runs over.
    """
    below = next(step for step in reversed(steps) if step.concurrency < concurrency)
    if below.duration_s is None:
        return math.inf
    slowdown = concurrency / below.concurrency
    if below is steps[-1] and still_growing(steps):
        slowdown = math.sqrt(slowdown)
    return _ROUNDS_PER_STEP * below.duration_s.p50 * slowdown
