"""These tests take a first score of a simulated engine whose true capacity is known."""

import asyncio
import itertools

import pytest
from msgspec.structs import replace

from tests.support.simulated_engine import SimulatedEngine
from tests.unit.bencher.test_context import score_over_truth
from workergate_bencher.measure.load_generator import now
from workergate_bencher.measure.report import OUT_OF_TIME, Report
from workergate_bencher.measure.steps import BenchmarkError, Call

ENGINES = {
    "fast": {"token_s": 0.001},
    "batching": {"token_s": 0.01, "crowding": 0.04, "prompt_s": 0.0002, "jitter": 0.05},
    "stops early": {"token_s": 0.02, "stops_early": 0.1, "prompt_s": 0.00002},
}


def first_score(engine, **plan):
    return engine.measure(first=True, costs=True, **plan)


def failed(failure):
    return Call(began_at=now(), ended_at=now(), workload=1, failure=failure)


@pytest.mark.parametrize("metrics", [True, False])
@pytest.mark.parametrize("slots", [1, 3, 8, 24, 64, 100])
@pytest.mark.parametrize("kind", ENGINES)
def test_a_few_seconds_find_the_speed_and_the_slots(kind, slots, metrics):
    engine = SimulatedEngine(slots, **ENGINES[kind])

    report = first_score(engine, metrics=metrics)

    assert score_over_truth(report, engine) == pytest.approx(1, abs=0.05)
    assert report.costs.saturating == slots < report.steps[-1].concurrency
    assert report.limits.slots == (slots if metrics else 0)
    assert report.seconds <= 7.2
    assert (report.is_first, report.notes, engine.open) == (True, (), 0)


@pytest.mark.parametrize("slots", [1, 8, 64])
@pytest.mark.parametrize("lacks", ["streams_tokens", "can_stop", "full_size"])
def test_an_engine_whose_streams_cannot_be_timed_gets_whole_requests(lacks, slots):
    engine = SimulatedEngine(slots, **ENGINES["batching"])
    setattr(engine, lacks, None)

    report = first_score(engine)

    assert score_over_truth(report, engine) == pytest.approx(1, abs=0.1)
    assert report.seconds <= 7.2
    assert all(step.duration_s for step in report.steps)
    assert bool(report.can_yield) == (lacks != "can_stop")


@pytest.mark.parametrize(("prompt_s", "can_yield"), [(0.0002, True), (0.01, False)])
def test_an_engine_with_slow_prefill_cannot_make_way_for_a_client(prompt_s, can_yield):
    assert first_score(SimulatedEngine(4, 0.05, prompt_s=prompt_s)).can_yield == can_yield


def test_a_route_that_may_have_effects_is_not_measured_in_service():
    assert not first_score(SimulatedEngine(4, 0.01), repeatable=False).can_yield


def test_a_slow_engine_is_measured_until_its_throughput_levels_off():
    engine = SimulatedEngine(64, 0.5)

    report = first_score(engine)

    assert report.costs.score == pytest.approx(engine.capacity, rel=0.05)
    assert 7 < report.seconds < 40


def test_a_first_score_never_takes_longer_than_the_full_benchmark_may():
    report = first_score(SimulatedEngine(2048, 1.5))

    assert report.seconds <= 12 + 60.001  # The warm-up has 8 tokens.
    assert "still growing" in report.notes[0]


@pytest.mark.parametrize(
    ("repeatable", "remedy"), [(True, "further when idle"), (False, "`workergate bench`")]
)
def test_a_low_score_promises_a_benchmark_only_if_one_follows(repeatable, remedy):
    report = first_score(SimulatedEngine(2048, 1.5), repeatable=repeatable)

    assert report.notes[0].endswith(remedy)


@pytest.mark.parametrize("loading_s", [8, 70])
def test_an_engine_that_loads_at_its_first_request_is_measured_as_well_as_any(loading_s):
    class Cold(SimulatedEngine):
        async def send(self, scale):
            await asyncio.sleep(0 if self.requests else loading_s)
            return await super().send(scale)

    engine = Cold(32, 0.015, crowding=0.02, prompt_s=0.0001, context=0.001)

    report = first_score(engine)

    assert score_over_truth(report, engine) == pytest.approx(1, abs=0.05)
    assert report.seconds <= loading_s + 7.5


class Stalling(SimulatedEngine):
    """It stalls once, as when it compiles, at the first prompt for which `stalls_at` holds."""

    delay_s = stall_s = 0  # The delay comes before each request has a slot, as behind a guard.

    def stalls_at(self, tokens):
        return True

    async def _call(self, *arguments, **options):
        began_at = now()
        await asyncio.sleep(self.delay_s)
        return replace(await super()._call(*arguments, **options), began_at=began_at)

    async def _read(self, tokens):
        if self.stalls_at(tokens):
            tokens, self.stall_s = tokens + self.stall_s / self.prompt_s, 0
        await super()._read(tokens)


@pytest.mark.parametrize("stall_s", [0.2, 0.4, 1])
@pytest.mark.parametrize("words", [32, 200, 900])
def test_one_stall_is_not_the_cost_of_prompts(words, stall_s):
    steady, engine = (Stalling(16, 0.01, prompt_s=0.00005) for _ in "12")
    engine.stall_s, engine.stalls_at = stall_s, lambda tokens: tokens >= words

    report = first_score(engine)

    assert report.score == pytest.approx(first_score(steady).score, rel=0.05)
    assert report.can_yield


@pytest.mark.parametrize("metrics", [True, False])
@pytest.mark.parametrize(
    ("delay_s", "stall_s", "running"), [(0.65, 0, 0), (1, 0, 0), (0.1, 1, 2), (0.06, 1, 17)]
)
def test_streams_that_begin_late_are_not_taken_for_a_queue(delay_s, stall_s, running, metrics):
    engine = Stalling(64, 0.01, prompt_s=0.00002)
    engine.delay_s, engine.stall_s = delay_s, stall_s
    engine.stalls_at = lambda _: engine.running >= running

    report = first_score(engine, metrics=metrics)

    assert report.costs.score == pytest.approx(engine.capacity, rel=0.05)
    assert report.costs.saturating == 64


@pytest.mark.parametrize(("refusal_s", "failing_s"), [(0, 1.5), (10, 5)])
def test_a_warm_up_that_fails_is_tried_as_patiently_as_in_a_full_benchmark(refusal_s, failing_s):
    class Late(SimulatedEngine):
        async def send(self, scale):
            if now() >= failing_s:
                return await super().send(scale)
            await asyncio.sleep(refusal_s)
            return failed("not yet")

    assert first_score(Late(4, 0.01)).costs.score == pytest.approx(400, rel=0.05)


@pytest.mark.parametrize("silent", [1, 3])
def test_the_tokens_without_text_that_open_an_answer_do_not_raise_the_score(silent):
    class Reasons(SimulatedEngine):
        async def send_prompt(self, words, tokens=1, on_events=None):
            sent = itertools.count()
            with_text = on_events and (lambda events: next(sent) < silent or on_events(events))
            return await super().send_prompt(words, tokens, with_text)

    assert first_score(Reasons(4, 0.01)).costs.score == pytest.approx(400, rel=0.02)


def test_the_confirmation_has_prompts_as_long_as_the_time_allows():
    engine = SimulatedEngine(16, 0.015, prompt_s=0.00005, context=0.001)

    report = first_score(engine)

    assert report.steps[-1].throughput > 1.3 * report.confirmation.throughput
    assert score_over_truth(report, engine) == pytest.approx(1, abs=0.05)


def test_the_engines_counter_shows_the_tokens_that_it_merges_under_load():
    engine = SimulatedEngine(64, 0.01)
    engine.tokens_per_event = lambda: 3 if engine.running > 16 else 1

    assert first_score(engine).costs.score == pytest.approx(engine.capacity, rel=0.15)


@pytest.mark.parametrize("limit", [1, 6])
def test_max_concurrency_is_never_exceeded(limit):
    engine = SimulatedEngine(64, 0.01)

    report = first_score(engine, max_concurrency=limit)

    assert engine.most_open == limit
    assert report.costs.score == pytest.approx(limit / 0.01, rel=0.02)


def test_an_engine_whose_context_has_no_room_for_long_answers_gets_short_ones():
    class Small(SimulatedEngine):
        async def _call(self, prompt, asked, **options):
            if prompt + asked > 256:
                return failed("no room")
            return await super()._call(prompt, asked, **options)

    assert first_score(Small(4, 0.01)).costs.score == pytest.approx(400, rel=0.05)


def test_an_engine_that_breaks_in_its_first_stream_is_an_error_that_quotes_it():
    class Breaks(SimulatedEngine):
        is_broken = False

        async def _call(self, prompt, asked, streamed=False, on_events=None):
            assert now() < 60, "the measurement does not end"
            if asked == self.full_workload and not self.is_broken:
                self.is_broken = True
                on_events(1)
            if not self.is_broken:
                return await super()._call(prompt, asked, streamed, on_events)
            await asyncio.sleep(0.05)
            return failed("broken")

    with pytest.raises(BenchmarkError, match="no timed request succeeded: broken"):
        first_score(Breaks(4, 0.01))


def painter(picture_s):
    """Return an engine without tokens, whose requests cannot be shortened."""
    engine = SimulatedEngine(1, picture_s / SimulatedEngine.full_workload)
    engine.full_size, engine.can_vary_prompts = None, False
    engine.proportional_scale = lambda _: asyncio.sleep(0, 1.0)
    return engine


@pytest.mark.parametrize(
    ("picture_s", "runs", "is_first"), [(5, 8, True), (20, 1, False), (100, 8, False)]
)
def test_one_long_request_is_timed_once_and_is_final_if_no_more_would_be(picture_s, runs, is_first):
    engine = painter(picture_s)

    report = first_score(engine, max_concurrency=1, runs=runs)

    assert report.score == pytest.approx(engine.capacity)
    assert (engine.requests, report.is_first) == (2, is_first)


@pytest.mark.parametrize("limit", [1, None])
@pytest.mark.parametrize(("picture_s", "can_yield"), [(0.05, True), (5, False)])
def test_long_requests_without_tokens_are_not_measured_in_service(picture_s, can_yield, limit):
    assert first_score(painter(picture_s), max_concurrency=limit).can_yield == can_yield


def test_two_requests_show_that_a_slow_engine_runs_only_one():
    engine = painter(3)

    report = first_score(engine)

    assert [step.concurrency for step in report.steps] == [1, 2]
    assert report.score == pytest.approx(engine.capacity, rel=0.01)


@pytest.mark.parametrize(
    ("report", "used", "budgets"),
    [
        ({"is_first": True}, 0, 1),
        ({"is_first": True, "can_yield": False}, 0, 0),
        ({}, 0, 0),
        ({"notes": (OUT_OF_TIME,), "seconds": 60}, 1, 4),
        ({"notes": (OUT_OF_TIME,), "seconds": 60}, 4, 16),
        ({"notes": (OUT_OF_TIME,), "seconds": 240}, 0, 16),
        ({"notes": (OUT_OF_TIME,), "seconds": 60}, 16, 0),
        ({"notes": (OUT_OF_TIME,), "seconds": 60, "can_yield": False}, 1, 0),
    ],
)
def test_each_benchmark_in_service_is_longer_than_the_last(report, used, budgets):
    assert Report(score=1, **{"can_yield": True} | report).further_budgets(60, used) == budgets


def test_a_stored_report_that_does_not_say_it_can_yield_is_not_measured_in_service():
    assert not Report(score=1, notes=(OUT_OF_TIME,)).further_budgets(60, 0)
