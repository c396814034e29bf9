"""These tests run the benchmark against a simulated engine whose true capacity is known."""

import asyncio
import random

import pytest

from tests.support.simulated_engine import FULL_TOKENS, SimulatedEngine
from workergate.runtime.percentiles import percentiles
from workergate_bencher.measure.load_generator import now
from workergate_bencher.measure.steps import BenchmarkError, Call, rate_between

SLOTS = [1, 2, 3, 5, 8, 17, 33, 48, 64, 100, 129, 200, 256]
ENGINES = {
    "fast": {"token_s": 0.002},
    "batching": {"token_s": 0.015, "crowding": 0.01, "jitter": 0.1},
    "stops early": {"token_s": 0.02, "stops_early": 0.1, "jitter": 0.05},
}


@pytest.mark.parametrize("slots", SLOTS)
@pytest.mark.parametrize("kind", ENGINES)
def test_score_is_within_a_tenth_of_the_truth_and_within_the_budget(kind, slots):
    engine = SimulatedEngine(slots, **ENGINES[kind])

    report = engine.measure(metrics=slots % 2 == 0, seconds=60)

    assert report.score == pytest.approx(engine.capacity, rel=0.1)
    assert report.seconds <= (70 if report.full_length else 60.001)
    assert engine.open == 0


def test_failed_requests_are_counted_apart_and_earn_nothing():
    engine = SimulatedEngine(64, 0.002, fails=0.3)

    report = engine.measure()

    assert report.score == pytest.approx(0.7 * engine.capacity, rel=0.15)
    assert report.steps[-1].failures > 0
    assert report.steps[-1].first_failure == "out of memory"


def test_one_slow_step_does_not_end_the_sweep_of_a_wide_engine():
    engine = SimulatedEngine(64, 0.001)
    engine.slowdown = lambda running: 5 if running == 4 else 1

    assert engine.measure().score == pytest.approx(engine.capacity, rel=0.1)


def test_no_success_is_an_error_that_quotes_the_engine():
    with pytest.raises(BenchmarkError, match="no request succeeded: out of memory"):
        SimulatedEngine(4, 0.002, fails=1).measure()


@pytest.mark.parametrize("sweep", [True, False])
def test_max_concurrency_is_never_exceeded(sweep):
    engine = SimulatedEngine(64, 0.002)

    report = engine.measure(max_concurrency=6, sweep=sweep, concurrency=10)

    assert engine.most_open == 6
    assert report.score == pytest.approx(6 / 0.002, rel=0.01)


def test_serial_engine_takes_its_few_runs():
    report = SimulatedEngine(1, 0.006).measure(max_concurrency=1, runs=3)

    assert [(step.concurrency, step.successes, step.scale) for step in report.steps] == [(1, 3, 1)]


def test_job_that_cannot_be_shortened_is_timed_once_even_past_the_budget():
    engine = SimulatedEngine(1, token_s=1)
    engine.proportional_scale = lambda _: asyncio.sleep(0, 1.0)

    report = engine.measure(max_concurrency=1, runs=8, seconds=60)

    assert (report.score, engine.requests) == (1, 2)


def test_fixed_mode_scores_as_vasts_worker_does():
    report = SimulatedEngine(64, 0.008).measure(sweep=False, concurrency=10)

    assert (report.score, report.steps[0].scale, report.steps[0].successes) == (1250, 1, 30)


def test_fixed_mode_shortens_requests_to_keep_the_budget_on_a_slow_engine():
    engine = SimulatedEngine(1, 1 / 35)

    report = engine.measure(sweep=False, concurrency=10, seconds=60)

    assert report.seconds <= 60
    assert report.score == pytest.approx(35, rel=0.01)


def test_slow_engine_is_scored_on_longer_requests_than_the_search_used():
    engine = SimulatedEngine(4, 0.02)
    engine.full_size = None  # as on a route that writes no text

    report = engine.measure()

    assert report.confirmation.scale >= 2 * report.steps[0].scale
    assert report.score == pytest.approx(report.confirmation.throughput, rel=1e-5)


class Unsteady(SimulatedEngine):
    """This is a trivial model on a shared machine, whose speed changes twenty times a second."""

    def __init__(self, seed):
        super().__init__(1, 0.002 / FULL_TOKENS)
        self._seed = seed

    def slowdown(self, running):
        return random.Random(f"{self._seed} {int(20 * now())}").uniform(0.7, 1.3)


@pytest.mark.parametrize(
    "plan",
    [{"max_concurrency": 1}, {"sweep": False, "concurrency": 4, "runs": 1}, {"max_concurrency": 4}],
    ids=["one at a time", "fixed", "sweep"],
)
def test_the_score_of_a_fast_model_repeats_within_a_tenth(plan):
    reports = [Unsteady(seed).measure(metrics=False, **plan) for seed in range(3)]

    scores = [report.score for report in reports]
    assert max(scores) <= 1.1 * min(scores)
    assert max(report.seconds for report in reports) < 15


def test_a_run_that_only_fails_is_not_drawn_out():
    engine = SimulatedEngine(1, 1e-6, fails=1)

    with pytest.raises(BenchmarkError, match="no timed request succeeded"):
        engine.measure(max_concurrency=1, warm_up=False)

    assert engine.requests < 10


def test_sweep_cut_short_by_its_budget_says_so():
    report = SimulatedEngine(256, 0.2).measure(seconds=10)

    assert "still growing" in report.notes[0]
    assert report.ran_out_of_time


@pytest.mark.parametrize(
    ("plan", "prompt_s", "continues"),
    [
        ({"costs": True}, 0.00001, True),
        ({"costs": True}, 0.001, False),
        ({"costs": True, "repeatable": False}, 0.00001, False),
        ({"costs": False}, 0.001, False),  # Its prompts are not timed.
    ],
)
def test_a_sweep_goes_on_in_service_only_if_no_client_could_notice(plan, prompt_s, continues):
    report = SimulatedEngine(256, 0.2, prompt_s=prompt_s).measure(seconds=10, **plan)

    assert report.ran_out_of_time
    assert bool(report.further_budgets(10, 0)) == continues
    assert report.notes[0].endswith("further when idle" if continues else "`workergate bench`")


def test_more_budgets_let_a_sweep_that_ran_out_of_time_reach_the_top():
    engine = SimulatedEngine(256, 0.2)

    first, further = (engine.measure(seconds=10, budgets=budgets) for budgets in (1, 16))

    assert first.score < engine.capacity / 2
    assert further.score == pytest.approx(engine.capacity, rel=0.1)
    assert not further.ran_out_of_time


@pytest.mark.parametrize("metrics", [True, False])
@pytest.mark.parametrize(
    ("request_s", "target_s", "requests_admitted"),
    [
        (1, 0.5, 8),  # nobody may wait
        (1, 1.5, 16),  # one round may
        (4, 5, 16),  # the same, though measured with shortened requests
        (1, 60.5, 488),  # the sweep ends long before this target breaks
    ],
)
def test_limits_hold_for_requests_of_full_length(request_s, target_s, requests_admitted, metrics):
    engine = SimulatedEngine(8, request_s / FULL_TOKENS)

    limits = engine.measure(slo_ttft_s=target_s, metrics=metrics).limits

    assert limits.load == requests_admitted * FULL_TOKENS
    if metrics:
        assert (limits.waiting, limits.slots) == (requests_admitted - 8, 8)
        assert limits.kv_usage == pytest.approx(0.5, abs=0.011)
    else:
        assert (limits.waiting, limits.kv_usage) == (None, None)


def test_serial_engine_may_queue_as_many_jobs_as_the_target_allows():
    report = SimulatedEngine(1, 0.002).measure(max_concurrency=1, slo_ttft_s=3.5)

    assert report.limits.load == 4 * FULL_TOKENS


def test_target_that_no_step_meets_is_noted_and_does_not_lower_the_score():
    engine = SimulatedEngine(8, 0.002)

    report = engine.measure(slo_ttft_s=0.001)

    assert report.chosen == 1
    assert "no step met" in report.notes[0]
    assert report.score == pytest.approx(engine.capacity, rel=0.01)


def test_without_a_target_the_knee_is_chosen():
    assert SimulatedEngine(24, 0.002).measure().chosen == 24


def test_step_without_readings_has_no_numbers_and_says_why():
    step = SimulatedEngine(2, 0.002).measure(metrics=False).steps[0]

    assert (step.waiting, step.running, step.kv_usage) == (None, None, None)
    assert step.no_metrics


def test_work_counts_by_its_share_of_the_window():
    call = Call(began_at=0, ended_at=4, workload=500, delivered=400)

    assert rate_between([call], 3, 5) == 50


def test_percentiles_are_values_that_occurred():
    found = percentiles(range(100, 0, -1), 0.5, 0.95)

    assert (found, percentiles([], 0.5)) == ([50, 95], [])
