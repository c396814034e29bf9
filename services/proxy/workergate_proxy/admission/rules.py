"""These pure rules decide whether a ready worker has the capacity for one more request."""

import math

from workergate.bus.signals import EngineMetrics, Limits
from workergate.http.errors import Cause, HttpError, retry_after
from workergate.vast.patience import CLIENT_PATIENCE_S

MAX_SAMPLE_AGE_S = 3.0

_MUST_END_WITHIN_S = 0.8 * CLIENT_PATIENCE_S  # the rest is for errors in the estimates
# `queue_time_limit_s` always allows this wait, because its estimate of a request's end is gloomy:
# a stream keeps its client from timing out, and most answers end well before `max_tokens`.
_LEAST_ALLOWED_WAIT_S = 60
_USUAL_REQUEST_S = 30


def longest_wait_s(max_queue_s: float | None) -> float | None:
    """Return what `Admission.queue_time_limit_s` allows a request of a usual length."""
    if max_queue_s is None or max_queue_s > CLIENT_PATIENCE_S:
        return max_queue_s
    return min(max_queue_s, _MUST_END_WITHIN_S - _USUAL_REQUEST_S)


class Admission:
    """Admission compares the load and the engine's metrics with the configured limits."""

    def __init__(
        self,
        target_waiting: float | None = None,
        kv_ceiling: float | None = None,
    ) -> None:
        self._target_waiting = target_waiting
        self._kv_ceiling = kv_ceiling
        self._sample = EngineMetrics()
        self._sampled_at = -math.inf
        self._at_engine_when_sampled = 0
        self._slots = 0.0  # the most requests that the engine is known to run at once
        self.calibrate(Limits())

    def calibrate(self, limits: Limits) -> None:
        """Adopt the limits that the benchmark found, except where a setting overrides them."""
        self._max_load = _first_set(limits.load)
        self._max_waiting = _first_set(self._target_waiting, limits.waiting)
        self._max_kv_usage = _first_set(self._kv_ceiling, limits.kv_usage)
        self._slots = max(self._slots, limits.slots)

    def on_metrics(self, sample: EngineMetrics, at_engine: int, now: float) -> None:
        self._sample, self._sampled_at, self._at_engine_when_sampled = sample, now, at_engine
        self._slots = max(self._slots, sample.running or 0)

    def queue_time_limit_s(
        self, max_queue_s: float | None, workload: float, in_flight: int, score: float
    ) -> float | None:
        """Lower `max_queue_s` so that a queued request can end before its client times out.

        A client that times out sends the request again. A limit above the usual client timeout, or
        no limit, means that these clients wait longer, so it is returned unchanged.
        """
        slots = max(self._slots, 1)
        if max_queue_s is None or max_queue_s > CLIENT_PATIENCE_S or in_flight < slots:
            return max_queue_s
        wait_s = max(_MUST_END_WITHIN_S - workload * slots / score, _LEAST_ALLOWED_WAIT_S)
        # `refusal` compares the limit with the time for all open requests. This request waits for
        # only `in_flight - slots + 1` of them, so its allowed wait is scaled up by that ratio.
        return min(max_queue_s, wait_s * in_flight / (in_flight - slots + 1))

    def refusal(
        self,
        workload: float,
        in_flight: int,
        load: float,
        score: float,
        now: float,
        late_by_s: float = 0,
        max_queue_s: float | None = None,
        part: float = 1,
    ) -> HttpError | None:
        """Return the error with which to refuse the request, or None to admit it.

        `in_flight` is the number of admitted requests that have not ended, and `load` is the sum of
        their workloads. Where teams take turns, both count only what comes before this request,
        which is this `part` of the worker's load.
        """
        if not in_flight:
            return None
        queued_s = load / score
        if max_queue_s is not None and queued_s > max_queue_s:
            message = f"{queued_s:.1f} s of work is queued, over the limit of {max_queue_s:.4g} s"
            return HttpError(Cause.QUEUE_TIME, message, retry_after(queued_s - max_queue_s))
        if late_by_s > 0:
            message = f"the first token would come {late_by_s:.1f} s too late for the target"
            return HttpError(Cause.LATENCY_TARGET, message, retry_after(late_by_s))
        if load + workload > self._max_load:
            message = f"a load of {load + workload:g} would miss the latency target"
            excess = min(load + workload - self._max_load, load)
            return HttpError(Cause.LATENCY_TARGET, message, retry_after(excess / score))
        if now - self._sampled_at > MAX_SAMPLE_AGE_S:
            return None
        request_s = queued_s / in_flight
        if (waiting := self._waiting_now(in_flight)) > self._max_waiting:
            message = f"{waiting:g} requests wait, over the limit of {self._max_waiting:g}"
            return HttpError(
                Cause.ENGINE_QUEUE, message, retry_after((waiting - self._max_waiting) * request_s)
            )
        if (kv_usage := self._sample.kv_usage or 0) * part > self._max_kv_usage:
            message = f"the KV cache is {kv_usage:.0%} full, over {self._max_kv_usage:.0%}"
            return HttpError(
                Cause.KV_CACHE, message, retry_after(queued_s * (1 - self._max_kv_usage / kv_usage))
            )
        return None

    def _waiting_now(self, in_flight: int) -> float:
        """Estimate the engine's queue: the last sample, plus later arrivals that found no slot."""
        waiting, running = self._sample.waiting, self._sample.running
        if waiting is None:
            return 0
        free_slots = 0 if waiting or running is None else self._slots - running
        return waiting + in_flight - self._at_engine_when_sampled - free_slots


def _first_set(*limits: float | None) -> float:
    return next((limit for limit in limits if limit is not None), math.inf)
