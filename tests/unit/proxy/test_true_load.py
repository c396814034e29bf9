"""From the benchmark to the reports: load over score is the simulated engine's utilisation."""

import asyncio
import random
import statistics

import pytest

from tests.support.simulated_engine import SimulatedEngine
from tests.support.simulated_worker import Ask, SimulatedWorker
from workergate_bencher.measure.load_generator import now

ENGINE = {"slots": 16, "token_s": 0.01, "crowding": 0.05, "prompt_s": 0.0002}
TARGET_S = 2


def short_answers(rng):
    return 100, rng.randint(20, 100), 4096


def long_answers(rng):
    return 100, rng.randint(1000, 3000), 4096


def long_prompts(rng):
    return rng.randint(1000, 3000), 20, 20


def full_length(_):
    return 300, 500, 500


def mixed(rng):
    return rng.choice([short_answers, short_answers, long_prompts])(rng)


@pytest.mark.parametrize("most_prompt_tokens", [10_000, 300])
def test_the_benchmark_tells_prompts_from_answers_within_its_budget(most_prompt_tokens):
    engine = SimulatedEngine(**ENGINE)
    engine.most_prompt_tokens = most_prompt_tokens

    report = engine.measure(costs=True)

    assert report.costs.score == pytest.approx(engine.capacity, rel=0.05)
    assert report.costs.prompt_token == pytest.approx(engine.prompt_s * engine.capacity, rel=0.1)
    assert report.seconds <= 60.001


def test_an_engine_is_saturated_once_it_queues_even_if_noise_moved_the_knee():
    engine = SimulatedEngine(4, 0.002)
    engine.slowdown = lambda _: 0.7 if engine.open > 4 else 1

    assert engine.measure(costs=True).costs.saturating == 4


def test_an_engine_that_refuses_other_prompts_keeps_its_score_and_says_so():
    engine = SimulatedEngine(4, 0.002)
    engine.most_prompt_tokens = 0

    report = engine.measure(costs=True)

    assert (report.score, report.costs.prompt_token) == (pytest.approx(2000, rel=0.01), None)
    assert "tokens are not metered" in report.notes[0]


@pytest.mark.parametrize("utilisation", [0.2, 0.8, 2])
@pytest.mark.parametrize("mix", [short_answers, long_answers, long_prompts, full_length, mixed])
def test_any_traffic_is_reported_within_a_tenth(mix, utilisation):
    worker = SimulatedWorker(**ENGINE)

    ratio = worker.run(lambda: worker.reported_over_true(mix, utilisation))

    assert ratio == pytest.approx(1, abs=0.1)


def test_saturation_corrects_the_score_for_longer_contexts_than_the_benchmarks():
    worker = SimulatedWorker(slots=4, token_s=0.05, prompt_s=0.002, context=0.002)

    def mix(_):
        return 1500, 500, 500

    async def story():
        before = await worker.reported_over_true(mix, 0.3, 2000)
        await worker.offer(mix, 1.5, 1500)
        return before, await worker.reported_over_true(mix, 0.5, 400)

    before, after = worker.run(story)

    assert before < 0.8
    assert after == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(("slowdown", "share"), [(2, 0.5), (10, 0.25), (0.7, 1 / 0.7), (0.1, 2)])
def test_the_score_follows_a_saturated_engine_within_bounds(slowdown, share):
    worker = SimulatedWorker(slots=16, token_s=0.01)
    worker.engine.slowdown = lambda _: slowdown

    worker.run(lambda: worker.offer(full_length, 1.5 / slowdown, max(100 * slowdown, 30)))

    assert worker.speed == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize(("slowdown", "share"), [(1, 1), (2, 0.5)])
def test_clients_that_give_up_in_the_engines_queue_do_not_raise_the_score(slowdown, share):
    worker = SimulatedWorker(slots=16, token_s=0.01)
    worker.engine.slowdown = lambda _: slowdown

    worker.run(lambda: worker.offer(lambda _: Ask(300, 500, 500, patience_s=10), 3, 180))

    assert worker.speed == pytest.approx(share, rel=0.1)


@pytest.mark.parametrize(("long_clients", "slowdown"), [(15, 1), (13, 2)])
def test_long_requests_beside_short_ones_do_not_swing_the_score(long_clients, slowdown):
    worker, rng, shares = SimulatedWorker(**ENGINE), random.Random(1), []
    worker.engine = SimulatedEngine(**ENGINE | {"token_s": ENGINE["token_s"] * slowdown})

    async def client(is_long):
        while now() < 600 * slowdown:
            await worker.send(20, rng.randint(2000, 8000) if is_long else 20, 8192)
            shares.append(worker.speed)

    async def story():
        await asyncio.gather(*(client(n < long_clients) for n in range(16)))

    worker.run(story)

    assert 0.9 / slowdown < min(shares) <= max(shares) < 1.1
    assert shares[-1] == pytest.approx(1 / slowdown, rel=0.15)


def score_over_truth_after(mix, slots, clients, seconds, seed=1):
    """Each client sends one request after another to a slow engine."""
    worker = SimulatedWorker(slots=slots, token_s=0.04, crowding=0.05, prompt_s=0.0008, jitter=0.1)
    rng = random.Random(seed)

    async def client():
        while now() <= seconds:
            await worker.send(*mix(rng))

    async def story():
        await asyncio.gather(*(client() for _ in range(clients)))

    worker.run(story)
    return worker.speed * worker.report.costs.score / worker.engine.capacity


@pytest.mark.parametrize("mix", [long_prompts, full_length, mixed])
@pytest.mark.parametrize(("slots", "clients"), [(8, 9), (16, 16), (8, 24)])
def test_the_end_of_a_burst_does_not_raise_the_score(mix, slots, clients):
    """Its last requests end close together, but their work was done earlier."""
    assert score_over_truth_after(mix, slots, clients, 90) == pytest.approx(1, abs=0.12)


def test_the_score_follows_a_slow_engine_early_in_a_long_backlog():
    worker = SimulatedWorker(slots=8, token_s=0.02)
    worker.engine.slowdown = lambda _: 2

    async def story():
        backlog = asyncio.gather(*(worker.send(300, 500, 500) for _ in range(300)))
        await asyncio.sleep(200)
        speed = worker.speed
        await backlog
        return speed

    assert worker.run(story) == pytest.approx(0.5, rel=0.1)


@pytest.mark.parametrize("slowdown", [1, 2])
@pytest.mark.parametrize("size", [16, 24, 32])
def test_the_score_is_true_for_a_client_that_sends_batch_after_batch(size, slowdown):
    engine = {"slots": 8, "token_s": 0.02, "prompt_s": 0.0002, "jitter": 0.1}
    worker, rng, shares = SimulatedWorker(**engine), random.Random(1), []
    worker.engine.slowdown = lambda _: slowdown
    worker.engine.prompt_s *= slowdown

    async def story():
        while now() < 400:
            await asyncio.gather(*(worker.send(*long_prompts(rng)) for _ in range(size)))
            shares.append(worker.speed)

    worker.run(story)

    assert statistics.median(shares) == pytest.approx(1 / slowdown, rel=0.1)


def test_requests_that_end_in_clumps_do_not_wear_the_score_down():
    shares = [score_over_truth_after(mixed, 8, 12, 400, seed) for seed in range(4)]

    assert statistics.mean(shares) == pytest.approx(1, abs=0.03)


def test_a_burst_that_was_overestimated_does_not_hide_later_traffic():
    worker = SimulatedWorker(**ENGINE)

    async def story():
        await asyncio.gather(*(worker.send(100, 20, 4096) for _ in range(256)))
        await worker.offer(short_answers, 0.5, 45)
        return await worker.reported_over_true(short_answers, 0.5, 60)

    assert worker.run(story) == pytest.approx(1, abs=0.1)


def test_neither_light_use_nor_short_bursts_lower_the_score():
    worker = SimulatedWorker(**ENGINE)
    worker.engine.slowdown = lambda _: 3

    async def story():
        await worker.offer(short_answers, 0.2, 300)
        for _ in range(30):
            await asyncio.gather(*(worker.send(10, 5, 5) for _ in range(40)))
            await asyncio.sleep(10)

    worker.run(story)

    assert worker.speed == 1


def test_a_lowered_score_recovers_while_the_engine_is_not_saturated():
    worker = SimulatedWorker(slots=16, token_s=0.01)
    worker.engine.slowdown = lambda _: 2

    async def story():
        await worker.offer(full_length, 1, 100)
        await asyncio.sleep(3600)

    worker.run(story)

    assert 0.75 < worker.speed < 0.9


def test_a_request_grows_while_it_runs():
    worker = SimulatedWorker(**ENGINE)

    async def story():
        request = asyncio.create_task(worker.send(10, 4000, 4096))
        loads = []
        while not (await asyncio.wait([request], timeout=2))[0]:
            loads.append(worker.ledger.load)
        return loads

    loads = worker.run(story)

    assert loads == sorted(loads)
    assert (loads[0], 2000 < loads[-1] <= 4100) == (pytest.approx(500, abs=5), True)


@pytest.mark.parametrize("mix", [mixed, long_prompts, short_answers])
def test_under_overload_admitted_requests_are_on_time_and_fill_the_engine(mix):
    worker = SimulatedWorker(TARGET_S, **ENGINE)

    async def story():
        return await worker.offer(mix, 0.5, 60), await worker.offer(mix, 3, 120)

    half_idle, overloaded = worker.run(story)
    admitted = [(cost, wait) for _, cost, wait in overloaded if wait is not None]
    timely = [cost for cost, wait in admitted if wait <= TARGET_S]

    assert sum(wait is None for _, _, wait in half_idle) <= 0.02 * len(half_idle)
    assert len(timely) >= 0.95 * len(admitted)
    assert sum(timely) >= 0.8 * 120


def test_large_requests_are_not_starved_by_small_ones():
    worker = SimulatedWorker(TARGET_S, **ENGINE)

    def mix(rng):
        return (3000, 20, 20) if rng.random() < 0.05 else (100, 20, 20)

    results = worker.run(lambda: worker.offer(mix, 3, 120))

    def share_admitted(size):
        waits = [wait for prompt, _, wait in results if prompt == size]
        return sum(wait is not None for wait in waits) / len(waits)

    assert share_admitted(3000) >= 0.7 * share_admitted(100)


@pytest.mark.parametrize("slots", [1, 16])
@pytest.mark.parametrize("mix", [short_answers, long_prompts, full_length])
def test_a_first_score_gives_a_true_load(mix, slots):
    worker = SimulatedWorker(first=True, **ENGINE | {"slots": slots})

    async def story():
        await worker.offer(mix, 0.5, 20)
        return await worker.reported_over_true(mix, 0.5)

    assert worker.run(story) == pytest.approx(1, abs=0.1)


def test_traffic_corrects_a_first_score_although_the_engine_is_never_full():
    # The first score has no time for long prompts, so it misses what a long context costs.
    worker = SimulatedWorker(first=True, slots=8, token_s=0.05, prompt_s=0.002, context=0.001)

    async def story():
        return [await worker.reported_over_true(full_length, 0.45, s) for s in (10, 200, 200)]

    at_first, _, later = worker.run(story)

    assert at_first < 0.8
    assert later == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("answer", [5, 60])
@pytest.mark.parametrize("utilisation", [0.05, 0.2])
def test_the_time_before_a_request_has_a_slot_does_not_lower_a_first_score(answer, utilisation):
    class Distant(SimulatedEngine):
        async def generate(self, *request):
            await asyncio.sleep(0.05)
            return await super().generate(*request)

    worker = SimulatedWorker(first=True, kind=Distant, **ENGINE)

    worker.run(lambda: worker.offer(lambda _: (50, answer, answer), utilisation, 60))

    assert worker.speed == pytest.approx(1, abs=0.05)
