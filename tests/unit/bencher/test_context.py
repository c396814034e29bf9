"""These tests score an engine that is too slow for the benchmark to send full-length requests."""

import asyncio
import itertools
import random
from types import SimpleNamespace

import pytest
from msgspec.structs import replace

from tests.support.simulated_engine import (
    FULL_PROMPT_TOKENS,
    FULL_TOKENS,
    SimulatedEngine,
    run_virtually,
)
from workergate.runtime.service import cancel_until_ended
from workergate_bencher.measure.context import RequestSize, time_full_length
from workergate_bencher.measure.load_generator import now
from workergate_bencher.measure.steps import Call, from_first_token

PLANS = {
    "measured": {"costs": True},
    "requested": {},
    "without metrics": {"metrics": False},
    "fixed": {"sweep": False, "concurrency": 32},
    "one at a time": {"max_concurrency": 1},
}


def score_over_truth(report, engine):
    if costs := report.costs:
        seconds = (FULL_TOKENS + FULL_PROMPT_TOKENS * costs.prompt_token) / costs.score
    else:
        seconds = FULL_TOKENS / report.score
    return engine.cost_s(FULL_PROMPT_TOKENS, FULL_TOKENS) / seconds


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("plan", PLANS)
def test_the_score_holds_for_requests_of_full_length(plan, seed):
    rng = random.Random(seed)
    slots = 1 if plan == "one at a time" else rng.choice([1, 2, 3, 4, 8, 16, 32])
    token_s = rng.uniform(0.04, 0.15)
    engine = SimulatedEngine(
        slots,
        token_s,
        jitter=0.03,
        prompt_s=rng.uniform(0.02, 0.3) * token_s / slots,
        context=rng.uniform(0.0005, 0.003),
    )

    report = engine.measure(seconds=60, **PLANS[plan])

    assert score_over_truth(report, engine) == pytest.approx(1, abs=0.1)
    assert report.seconds < 85
    assert engine.open == 0


def test_prompts_that_do_not_fit_the_time_are_shorter_and_the_line_is_drawn_on():
    engine = SimulatedEngine(4, 0.15, prompt_s=0.02, context=0.002)

    report = engine.measure()

    assert not report.notes
    assert report.full_length.timed_context < report.full_length.context / 2
    assert score_over_truth(report, engine) == pytest.approx(1, abs=0.1)


def test_answers_that_speed_up_as_the_first_ones_end_do_not_raise_the_score():
    """The engine takes in one prompt at each step, and a step takes longer with more streams."""
    running, count = [], 32

    def step_s(streams):
        return 0.01 + 0.001 * streams

    async def send(words, tokens):
        began_at, times = now(), []
        delay = len(running) if words > 100 else 0
        running.append(stream := SimpleNamespace(delay=delay, left=tokens, times=times))
        while stream.left:
            await asyncio.sleep(0.001)
        return Call(
            began_at=began_at,
            ended_at=times[-1],
            workload=tokens,
            delivered=tokens,
            prompt_bytes=words,
            prompt_tokens=words,
            first_byte_at=times[0],
            gaps_s=[b - a for a, b in itertools.pairwise(times)],
        )

    async def run_engine():
        while True:
            await asyncio.sleep(step_s(sum(each.delay <= 0 for each in running)))
            for each in running:
                each.delay -= 1
                if each.delay < 0:
                    each.left -= 1
                    each.times.append(now())
            running[:] = [each for each in running if each.left]

    async def measure():
        engine = asyncio.create_task(run_engine())
        try:
            return await time_full_length(send, count, 500, RequestSize(300, 48), 60)
        finally:
            await cancel_until_ended([engine])

    assert run_virtually(measure()).writing == pytest.approx(count / step_s(count), rel=0.05)


class Eager(SimulatedEngine):
    """This engine sends its role at once, and then pings until the first token."""

    async def send_prompt(self, words, tokens=1):
        call = await super().send_prompt(words, tokens)
        tokens_at = list(itertools.accumulate(call.gaps_s, initial=call.first_byte_at))
        chunks = [b'data: {"delta": {"role": "assistant", "content": ""}}', b": ping"]
        chunks += [b'data: {"delta": {"content": "a"}}'] * len(tokens_at)
        times = [call.began_at, (call.began_at + call.first_byte_at) / 2, *tokens_at]
        times = from_first_token(chunks, times)
        gaps_s = [b - a for a, b in itertools.pairwise(times)]
        return replace(call, first_byte_at=times[0], gaps_s=gaps_s)


@pytest.mark.parametrize("plan", [{}, {"sweep": False, "concurrency": 10}])
def test_events_before_the_first_token_are_not_taken_for_writing(plan):
    engine = Eager(4, 0.15, prompt_s=0.02, context=0.002)

    report = engine.measure(**plan)

    assert score_over_truth(report, engine) == pytest.approx(1, abs=0.1)
    assert report.seconds < 60


@pytest.mark.parametrize(
    ("slots", "token_s", "prompt_s"),
    [(1, 0.5, 0.05), (4, 0.5, 0.05), (4, 0.15, 0.06), (4, 0.3, 0.1)],
)
def test_an_engine_too_slow_for_long_prompts_says_so_and_is_right_with_more_time(
    slots, token_s, prompt_s
):
    engine, again = (
        SimulatedEngine(slots, token_s, prompt_s=prompt_s, context=0.002) for _ in "12"
    )

    report, further = engine.measure(), again.measure(budgets=4)

    assert report.seconds < 62
    assert report.ran_out_of_time
    assert "may be too high" in report.notes[-1]
    assert score_over_truth(further, again) == pytest.approx(1, abs=0.1)


def test_without_a_stream_the_fixed_method_keeps_its_time_for_longer_requests():
    class Whole(SimulatedEngine):
        send_prompt = None  # the test fails if it is called

        async def send(self, scale):
            call = await super().send(scale)
            return replace(call, first_byte_at=call.ended_at)

    whole, streamed = (
        kind(4, 0.05).measure(sweep=False, concurrency=4) for kind in (Whole, SimulatedEngine)
    )

    assert whole.steps[0].scale == pytest.approx(streamed.steps[0].scale / 0.6, rel=0.05)
    assert "may be too high" in whole.notes[-1]
    assert not whole.ran_out_of_time


class Unstreamed(SimulatedEngine):
    async def send_prompt(self, words, tokens=1):
        call = await super().send_prompt(words, tokens)
        return replace(call, first_byte_at=call.ended_at, gaps_s=())


class HeldBack(SimulatedEngine):
    async def send_prompt(self, words, tokens=1):
        call = await super().send_prompt(words, tokens)
        return replace(call, first_byte_at=call.ended_at - 1e-3, gaps_s=[1e-4] * 10)


class ShortContext(SimulatedEngine):
    most_prompt_tokens = 200


@pytest.mark.parametrize("kind", [Unstreamed, HeldBack, ShortContext])
def test_an_engine_that_does_not_show_its_pace_is_scored_by_the_steps(kind):
    engine = kind(4, 0.02)

    report = engine.measure()

    assert report.full_length is None
    assert report.score == pytest.approx(engine.capacity, rel=0.1)
