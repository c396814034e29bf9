"""These pure rules turn a benchmark's steps into admission limits for requests of full length."""

import math
from collections.abc import Sequence

from workergate.bus.signals import Limits
from workergate_bencher.measure.report import Step
from workergate_bencher.measure.search import knee, last_on_target


def choose_step(steps: Sequence[Step], slo_ttft_s: float | None) -> Step:
    if slo_ttft_s is None:
        return knee(steps)
    return last_on_target(steps, slo_ttft_s) or steps[0]


def calibrate(steps: Sequence[Step], slo_ttft_s: float | None, full_workload: float) -> Limits:
    """Return the admission limits that the chosen step supports.

    `full_workload` is the workload of a request of full length. The steps may have used shorter
    ones. A running request takes one slot whatever its length, but a waiting one delays the others
    by its length. So the slots carry over as a count, and the queue as an amount of work.
    """
    step = choose_step(steps, slo_ttft_s)
    scale = step.load / step.concurrency / full_workload
    running = _running(step, steps[0])
    queued = (step.concurrency - running) * scale
    if slo_ttft_s and step is steps[-1] and step.ttft_s:
        # The sweep ended before the target was missed, so the spare seconds can be spent queueing.
        queued += max(slo_ttft_s - step.ttft_s.p95, 0) * step.throughput / full_workload
    # Slots that come free together serve the queue in rounds. A partial round waits as long as a
    # whole one, so the queue is rounded down to whole rounds.
    queued = math.floor(round(queued, 3))
    queued = queued - queued % running if queued > running else queued
    waiting = (
        None if step.waiting is None else max(queued, _waiting_despite_free_slots(step, running))
    )
    return Limits(
        load=float(round((running + queued) * full_workload, 3)),
        waiting=None if waiting is None else float(waiting),
        kv_usage=min(math.ceil(100 * step.kv_usage / scale) / 100, 1.0) if step.kv_usage else None,
        slots=max(step.running or 0 for step in steps),
    )


def _running(step: Step, alone: Step) -> int:
    """Return how many requests ran at once, from the metrics or else from their time queued."""
    if step.running:
        return max(min(round(step.running), step.concurrency), 1)
    if not (step.ttft_s and step.duration_s and alone.ttft_s):
        return step.concurrency
    queued_share = max(step.ttft_s.p50 - alone.ttft_s.p50, 0) / step.duration_s.p50
    return max(round(step.concurrency * (1 - queued_share)), 1)


def _waiting_despite_free_slots(step: Step, running: int) -> int:
    """Return how many requests were listed as waiting although there were free slots.

    A batching engine lists new requests as waiting until their prompts are prefilled.
    """
    return round(step.waiting or 0) if running == step.concurrency else 0
