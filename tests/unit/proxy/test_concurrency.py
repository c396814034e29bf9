"""The estimate of how many requests the engine can start, alone and with a simulated gateway."""

import asyncio
import math
import random

import pytest

from tests.support.simulated_engine import SimulatedEngine, run_virtually
from workergate.bus.signals import Costs, CurvePoint, EngineMetrics, EngineState, Limits, Phase
from workergate.profiles.loader import load_profile
from workergate.profiles.schema import Profile, Route
from workergate.settings import read_settings
from workergate_proxy.metering.concurrency import ConcurrencyEstimator, configured_limit

SAMPLE_S = 2


def benchmarked(saturating=0, steps=(), slots=0, limit=None, has_costs=True):
    curve = tuple(
        CurvePoint(concurrency=step, throughput=1, ttft_p95_s=None, chosen=step == saturating)
        for step in steps
    )
    costs = Costs(score=100, saturating=saturating) if saturating and has_costs else None
    estimator = ConcurrencyEstimator(limit)
    estimator.calibrate(
        EngineState(
            started_at=0, phase=Phase.READY, costs=costs, curve=curve, limits=Limits(slots=slots)
        )
    )
    return estimator


def swept(slots, **more):
    return benchmarked(slots, (1, slots, 2 * slots), slots, **more)


def follow(estimator, *samples):
    """Return the estimate after each sample of running, waiting and any preparing requests."""
    estimates = []
    for number, (running, waiting, *preparing) in enumerate(samples):
        at_engine = running + waiting + preparing[0] if preparing else 0
        sample = EngineMetrics(running=running, waiting=waiting)
        estimator.on_metrics(sample, at_engine, number * SAMPLE_S)
        estimates.append(estimator.value(number * SAMPLE_S))
    return estimates


@pytest.mark.parametrize(
    ("parallel", "max_concurrency", "expected"),
    [([None], None, None), ([None], 8, 8), ([False, True], 8, 1), ([False, None], 8, 8)],
)
def test_the_profile_sets_the_upper_limit(parallel, max_concurrency, expected):
    routes = {f"/{number}": Route(parallel=each) for number, each in enumerate(parallel)}

    assert configured_limit(Profile(routes=routes, max_concurrency=max_concurrency)) == expected


@pytest.mark.parametrize("backend", ["llama", "sglang", "tgi", "vllm"])
def test_a_route_that_only_tokenises_takes_no_slot_and_leaves_the_limit_alone(backend):
    profile = load_profile(read_settings({"BACKEND": backend, "MAX_CONCURRENCY": "3"}))
    parallel = {path for path, route in profile.routes.items() if route.parallel}

    assert parallel == {path for path in profile.routes if "token" in path}
    assert configured_limit(profile) == profile.benchmark_concurrency == 3


@pytest.mark.parametrize(
    ("benchmark", "expected"),
    [
        ({}, None),
        ({"limit": 6}, 6),
        ({"saturating": 1}, None),  # the profile's own score
        ({"saturating": 10, "steps": (10,)}, None),  # a fixed benchmark
        ({"saturating": 4, "steps": (1, 2, 4)}, None),  # a sweep that ran out of time
        ({"saturating": 4, "steps": (1, 2, 4, 8)}, 8),
        ({"saturating": 4, "steps": (1, 2, 4, 8), "has_costs": False}, 8),
        ({"saturating": 4, "steps": (1, 2, 4, 8), "limit": 6}, 6),
    ],
)
def test_without_gauges_only_a_sweep_proves_a_limit(benchmark, expected):
    assert benchmarked(**benchmark).value(0) == expected


def test_a_queue_in_two_samples_lowers_the_estimate_and_idleness_restores_it():
    samples = (20, 44), (20, 44), (20, 22), (20, 60), (0, 0)

    assert follow(swept(64), *samples) == [64, 42, 31, 20, 64]


def test_a_bare_score_has_no_limit_until_the_engine_queues():
    assert follow(benchmarked(), (7, 0), (5, 30), (5, 30)) == [None, None, 7]


def test_the_estimate_grows_while_the_engine_runs_it_all_but_not_past_the_profile():
    assert follow(swept(8, limit=15), (7, 0), (8, 0), (9, 0), (13, 0)) == [8, 10, 13, 15]


def test_a_fixed_benchmark_sets_no_limit_even_with_gauges():
    assert follow(benchmarked(10, (10,), 7), (7, 0), (5, 30), (5, 30)) == [None, None, 7]


def test_the_estimate_doubles_until_the_engine_first_queues():
    never_queued = benchmarked(4, (1, 4, 8), slots=8)
    samples = (8, 0), (16, 0), (20, 12), (19, 13), (25, 0)

    assert follow(never_queued, *samples) == [16, 32, 32, 25, 32]


@pytest.mark.parametrize("saturating", [2, 4], ids=["levelled off", "ran out of time"])
def test_a_doubled_estimate_proves_no_slots_for_spare_work(saturating):
    estimator = benchmarked(saturating, (1, 2, 4), slots=4)

    follow(estimator, (4, 0))
    assert estimator.for_spare_work(1) == (8, 4)

    follow(estimator, (6, 0))
    assert estimator.for_spare_work(1).proven == 6


@pytest.mark.parametrize(
    ("steps", "proven", "offered"), [((1,), 1, 1), ((1, 2, 4), 4, 8), ((1, 4, 16), 8, 8)]
)
def test_without_gauges_a_sweep_that_ran_out_of_time_proves_only_what_it_tried(
    steps, proven, offered
):
    slots = benchmarked(steps[-1], steps).for_spare_work(0)

    assert (slots.proven, slots.offered) == (proven, offered)


def test_a_limit_tells_the_slots_that_a_sweep_had_no_time_to_find():
    assert benchmarked(4, (1, 4), limit=32).for_spare_work(0) == (32, 32)


@pytest.mark.parametrize(("slots", "offered"), [(1, 1), (4, 5)])
def test_a_worker_with_one_slot_offers_no_second_that_it_means_to_try(slots, offered):
    estimator = swept(slots)

    follow(estimator, (slots, 0))

    assert estimator.for_spare_work(1).estimated == slots + 1
    assert estimator.for_spare_work(1).offered == offered


def test_requests_that_the_engine_is_preparing_count_as_started():
    assert follow(swept(8), (5, 0, 3), (6, 0, 4)) == [10, 13]
    assert follow(swept(8), (8, 20, 4), (8, 20, 4), (7, 0, 5)) == [8, 12, 13]
    assert follow(benchmarked(), (8, 20, 4), (8, 20, 4)) == [None, 12]


def test_a_fixed_number_of_slots_is_tried_again_after_a_minute():
    estimates = follow(swept(4), (4, 0), (4, 1), (4, 1), *[(4, 0)] * 30)

    assert estimates == [5, 5, *[4] * 30, 5]


def test_one_long_prefill_is_not_taken_for_a_single_slot():
    assert follow(benchmarked(), (1, 9), (1, 9), (1, 0), (2, 0)) == [None, 1, 2, 3]


@pytest.mark.parametrize("odd", [(0, 9), (None, 9), (2, None), (math.nan, 9), (2, math.inf)])
def test_odd_gauges_do_not_lower_the_estimate(odd):
    assert min(follow(swept(8), *[odd] * 5)) >= 8


def test_gauges_that_have_stopped_are_forgotten():
    estimator = swept(8)

    assert follow(estimator, (1, 20), (1, 20))[-1] == 1
    assert estimator.value(60) == 16


def closed_loop(estimator, phases, phase_s=240):
    """Flood each engine in turn through a gateway that learns the estimate a second late.

    Return, for each, the share of its slots that were busy and the mean number that waited.
    """
    rng, tasks = random.Random(1), set()
    allowed = estimator.value(0)

    def learn(estimate):
        nonlocal allowed
        allowed = estimate

    async def flood(slots):
        loop, engine, busy, queued = (
            asyncio.get_running_loop(),
            SimulatedEngine(slots, 0.02),
            [],
            [],
        )

        def fill(ended=None):
            tasks.discard(ended)
            while len(tasks) < (allowed or 100) and len(busy) < phase_s:
                tasks.add(task := loop.create_task(engine.generate(0, rng.randint(200, 900))))
                task.add_done_callback(fill)

        for second in range(phase_s):
            fill()
            await asyncio.sleep(1)
            busy.append(engine.running / slots)
            queued.append(len(tasks) - engine.running)
            if second % SAMPLE_S == 0:
                sample = EngineMetrics(running=engine.running, waiting=queued[-1])
                estimator.on_metrics(sample, len(tasks), loop.time())
            loop.call_later(0.99, learn, estimator.value(loop.time()))
        await asyncio.wait(tasks)
        return sum(busy) / phase_s, sum(queued[phase_s // 2 :]) / (phase_s // 2)

    async def run():
        return [await flood(slots) for slots in phases]

    return run_virtually(run())


@pytest.mark.parametrize(
    ("estimator", "phases"),
    [
        (swept(1), [1]),
        (swept(4), [4]),
        (benchmarked(), [16]),
        (benchmarked(10, (10,), 10), [48]),  # a fixed benchmark used few of its slots
        (swept(64), [64, 12, 64]),  # long prompts fill its KV cache for a while
    ],
)
def test_a_gateway_that_sends_the_estimate_keeps_the_engine_busy_and_its_queue_short(
    estimator, phases
):
    for slots, (busy, queued) in zip(phases, closed_loop(estimator, phases), strict=True):
        assert busy >= 0.95
        assert queued <= max(slots / 4, 1)


def test_the_slots_that_the_benchmark_saw_hold_before_the_first_sample():
    assert swept(8).value(0) == 8
