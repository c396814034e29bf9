"""These pure rules estimate how many requests the engine can start at once.

The gateway sends a worker about that many, and keeps the rest in its own fair queue. An estimate
that is too low leaves the engine idle, and one that is too high only costs fairness. So every doubt
is settled upwards.
"""

import math

from workergate.bus.signals import EngineMetrics, EngineState
from workergate.profiles.schema import Profile
from workergate_proxy.admission.spare import EngineSlots

_GAUGES_LAST_S = 10
_NEARLY_ALL = 0.9
_GROWTH = 1.25
_GROWTH_BEFORE_ANY_QUEUE = 2
_RETRY_LIMIT_AFTER_S = 60
_FIRST_GUESS = 8


def configured_limit(profile: Profile) -> int | None:
    """Return the most requests that the proxy lets through to the engine at once."""
    kinds = {route.parallel for route in profile.routes.values()} - {True}
    return 1 if kinds == {False} else profile.max_concurrency


class ConcurrencyEstimator:
    def __init__(self, limit: int | None) -> None:
        self._limit = limit
        self._benchmark: tuple[int, int, int] | None = None
        self._benchmark_had_gauges = False  # then they count even before their first sample
        self._sampled_at = -math.inf
        self._was_waiting = False
        self._most_running = 0
        self._start_from(0, 0, 0)

    def value(self, now: float) -> int | None:
        """Return the estimate, or None if no limit is known."""
        return min(filter(None, (self._estimate(now), self._limit)), default=None)

    def value_or_guess(self, now: float) -> int | None:
        """Return the estimate, or else a guess that doubles while the engine starts all of it.

        Without the guess, a first flood would be in the engine before its gauges showed a queue.
        """
        estimate = self._estimate(now)
        # Without gauges the guess cannot grow, so it then holds only if they have shown a limit.
        if not estimate and (self._has_gauges(now) or self._by_gauges):
            most = max(self._most_started, self._most_running)
            estimate = max(_GROWTH_BEFORE_ANY_QUEUE * most, _FIRST_GUESS)
        return min(filter(None, (estimate, self._limit)), default=None)

    def for_spare_work(self, now: float) -> EngineSlots:
        """Return the slots that spare requests may fill. Here, doubts are settled downwards.

        A live request would wait behind a spare one that is in the engine's own queue.
        """
        estimated = proven = self.value_or_guess(now) or _FIRST_GUESS
        if not self._has_gauges(now) and self._benchmarked:
            estimated = proven = min(estimated, self._benchmarked)
        elif self._has_queued:
            proven = min(estimated, self._most_running or 1)
        elif self._found_slots:
            proven = min(estimated, max(self._found_slots, self._most_running))
        return EngineSlots(estimated, proven)

    def calibrate(self, engine: EngineState) -> None:
        """Start again if the engine has a new benchmark. A score without a curve proves nothing."""
        self._benchmark_had_gauges = bool(engine.limits.slots) and not engine.metrics_problem
        chosen = next((point.concurrency for point in engine.curve if point.chosen), 0)
        saturating = engine.costs.saturating if engine.costs and engine.curve else chosen
        most_tried = max((point.concurrency for point in engine.curve), default=0)
        benchmark = int(engine.limits.slots), saturating, most_tried
        if benchmark != self._benchmark:
            self._benchmark = benchmark
            self._start_from(*benchmark)

    def on_metrics(self, sample: EngineMetrics, at_engine: int, now: float) -> None:
        """Follow the gauges. `at_engine` is how many requests the proxy has open at the engine."""
        if sample.running is None or sample.waiting is None:
            return
        if not 0 <= sample.running + sample.waiting < math.inf:
            return
        running, waiting = int(sample.running), int(sample.waiting)
        # Neither gauge counts a request while the engine fetches its images or tokenises it.
        preparing = max(at_engine - running - waiting, 0)
        if running > self._most_running:
            self._most_running, self._full_since, self._retry_at = running, math.inf, -math.inf
        if waiting <= 0:
            self._raise(running, preparing, now)
        # A batching engine lists each arrival as waiting briefly, so it takes two samples. An
        # engine that runs nothing is starting up, or its gauges are stale.
        elif self._was_waiting and running > 0:
            self._lower(running, preparing, waiting, now)
        self._was_waiting, self._sampled_at = waiting > 0, now

    def _estimate(self, now: float) -> int | None:
        return self._by_gauges if self._has_gauges(now) else self._by_sweep

    def _has_gauges(self, now: float) -> bool:
        if self._sampled_at == -math.inf:
            return self._benchmark_had_gauges
        return now - self._sampled_at < _GAUGES_LAST_S

    def _start_from(self, slots: int, saturating: int, most_tried: int) -> None:
        # A benchmark has found a limit only if it went further, which a fixed one never does.
        has_limit = saturating < most_tried
        self._benchmarked = max(slots, saturating) if has_limit else 0
        # The engine has these, if not more. The user's limit is taken at its word.
        self._found_slots = self._benchmarked or slots or self._limit or most_tried
        self._by_gauges = self._benchmarked or None
        # A sweep doubles its steps, so the true number is below twice the one that it found.
        self._by_sweep = max(2 * saturating, slots) if has_limit else None
        self._has_queued = has_limit and 0 < slots < most_tried
        self._most_running = slots
        self._most_started = 0  # the most that were running or being prepared while none waited
        self._full_since = -math.inf  # when the engine first queued while it ran `_most_running`
        self._retry_at = -math.inf

    def _lower(self, running: int, preparing: int, waiting: int, now: float) -> None:
        self._has_queued = True
        if self._by_gauges is None:
            self._by_gauges = self._most_running + preparing
        else:
            # Half steps are enough: vLLM's limit moves with its KV cache, and it also lists
            # requests as waiting during a long prefill.
            self._by_gauges = max(self._by_gauges - math.ceil(waiting / 2), running + preparing)
        if running == self._most_running:
            # This looks like a fixed number of slots. One long prefill looks the same, so a new
            # limit is believed only for as long as it has already held.
            self._full_since = min(self._full_since, now)
            self._retry_at = now + min(now - self._full_since, _RETRY_LIMIT_AFTER_S)

    def _raise(self, running: int, preparing: int, now: float) -> None:
        started = running + preparing
        self._most_started = max(self._most_started, started)
        if (estimate := self._by_gauges) is None:
            return
        if started < _NEARLY_ALL * estimate:  # whatever made the engine queue has passed
            self._by_gauges = max(estimate, self._benchmarked or self._most_running)
            return
        growth = _GROWTH if self._has_queued else _GROWTH_BEFORE_ANY_QUEUE
        higher = math.ceil(growth * max(estimate, started))
        is_at_limit = now < self._retry_at
        self._by_gauges = min(higher, self._most_running + preparing) if is_at_limit else higher
