"""These tests check how prefill time moves from the score into the cost of a prompt token."""

import pytest

from tests.support.simulated_engine import SimulatedEngine
from workergate_bencher.measure.prompts import PrefillTiming, costs_of
from workergate_bencher.measure.report import Step


class DearLongPrompts(SimulatedEngine):
    """As with llama.cpp on a CPU, a token of a long prompt takes three times as long to prefill."""

    async def generate(self, prompt, tokens, on_tokens=None):
        return await super().generate(prompt * (3 if prompt > 500 else 1), tokens, on_tokens)


def step_of(prompt, answer, throughput):
    return Step(
        concurrency=4,
        seconds=10,
        successes=4,
        throughput=throughput,
        load=4 * answer,
        prompt_tokens_each=prompt / answer,
        prompt_length=prompt,
    )


@pytest.mark.parametrize("seconds", [240, 600])
def test_dear_long_prompts_set_the_price_and_leave_the_score_true(seconds):
    engine = DearLongPrompts(4, 0.16, prompt_s=0.016)

    costs = engine.measure(costs=True, seconds=seconds).costs

    assert costs.score == pytest.approx(engine.capacity, rel=0.1)
    assert costs.prompt_token / costs.score == pytest.approx(3 * engine.prompt_s, rel=0.1)


def test_answers_that_stop_early_do_not_make_the_sweeps_prompts_look_long():
    engine = DearLongPrompts(4, 0.16, prompt_s=0.016, stops_early=0.05)

    report = engine.measure(costs=True, seconds=3000, metrics=False)

    assert report.costs.score == pytest.approx(engine.capacity, rel=0.2)


@pytest.mark.parametrize(("prompt", "token_s"), [(0, 0), (20, 0.01), (300, 0.01), (900, 0.04)])
def test_a_steps_prompts_are_charged_as_the_timed_ones_of_their_length(prompt, token_s):
    prompts = PrefillTiming(0.04, 0.2, {32: 0.02, 256: 0.01, 1000: 0.041})
    throughput = 500 / (500 / 25 + prompt * token_s)

    assert costs_of(step_of(prompt, 500, throughput), 4, prompts).score == pytest.approx(25)


def test_prompts_timed_too_dear_take_at_most_three_quarters_of_a_step():
    costs = costs_of(step_of(100, 100, throughput=10), 4, PrefillTiming(0.5, 0.2, {100: 0.5}))

    assert (costs.score, costs.prompt_token) == (40, 3)
