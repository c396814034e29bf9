"""The rules of metering, on seeded random traffic and engines whose true cost is known."""

import asyncio
import random
import statistics

import pytest
from msgspec.structs import replace

from tests.support.simulated_engine import SimulatedEngine
from tests.support.simulated_worker import Ask, SimulatedWorker
from workergate_bencher.measure.load_generator import now

ENGINE = {"slots": 16, "token_s": 0.01, "crowding": 0.05, "prompt_s": 0.0002}


def random_worker(rng, **given):
    slots, token_s = rng.choice([1, 4, 16, 32]), rng.uniform(0.008, 0.03)
    crowding = rng.uniform(0.02, 0.2)
    full_token_s = token_s * (1 + crowding * (slots - 1)) / slots
    engine = {
        "slots": slots,
        "token_s": token_s,
        "crowding": crowding,
        "jitter": 0.05,
        "prompt_s": full_token_s * rng.uniform(0.05, 0.5),
        "tells": rng.choice(["usage", "counters", "nowhere"]),
        "gauges": rng.random() < 0.7,
    }
    return SimulatedWorker(seed=rng.random(), **engine | given)


def random_mix(rng):
    """Up to three kinds of client. Each may have an opening that the engine mostly has cached."""

    def client():
        opening, misses = rng.choice([0, 0, 1000, 4000]), rng.choice([0, 0.05, 1])
        prompt, answer = rng.choice([20, 300, 2000]), rng.choice([10, 80, 400])
        is_generous = rng.random() < 0.5

        def ask(draw):
            decoded = draw.randint(answer // 2, answer)
            cached = 0 if draw.random() < misses else opening
            new = draw.randint(prompt // 2, prompt)
            return opening + new, decoded, 4096 if is_generous else answer, cached

        return ask

    clients = [client() for _ in range(rng.randint(1, 3))]
    return lambda draw: draw.choice(clients)(draw)


def seconds_for(worker, mix, utilisation, requests):
    asks = [Ask(*mix(random.Random(n))) for n in range(100)]
    costs = [worker.engine.cost_s(ask.prompt, ask.answer, ask.cached) for ask in asks]
    return max(requests * statistics.mean(costs) / utilisation, 30)


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_on_a_random_engine_is_reported_within_a_fifth(seed):
    rng = random.Random(seed)
    worker, before, mix = random_worker(rng), random_mix(rng), random_mix(rng)
    utilisation = rng.choice([0.3, 0.6, 0.9, 1.5])

    async def story():
        await worker.offer(before, 0.5, seconds_for(worker, before, 0.5, 30))
        await worker.offer(mix, 0.5, seconds_for(worker, mix, 0.5, 40))
        seconds = seconds_for(worker, mix, utilisation, 200)
        return await worker.reported_over_true(mix, utilisation, seconds, at_random=True)

    assert worker.run(story) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("seed", range(4))
def test_a_request_weighs_the_same_on_a_gpu_that_reads_slowly_and_that_has_the_lower_score(seed):
    rng = random.Random(seed)
    tells, prompt = rng.choice(["usage", "counters", "nowhere"]), rng.randint(500, 3000)

    def mix(draw):
        return draw.choice([(prompt, 50, 50), (prompt // 5, 100, 100)])

    def weights_and_scores(prompt_s):
        worker = SimulatedWorker(tells=tells, seed=seed, **ENGINE | {"prompt_s": prompt_s})
        first_score = worker.meter.score
        ratio = worker.run(lambda: worker.reported_over_true(mix, 0.5, 400_000 * prompt_s))
        assert ratio == pytest.approx(1, abs=0.1)
        workloads = sorted(worker.workloads)
        quartiles = workloads[len(workloads) // 4], workloads[3 * len(workloads) // 4]
        return quartiles, first_score, worker.meter.score

    fast, slow = weights_and_scores(0.0001), weights_and_scores(0.0004)

    assert slow[0] == pytest.approx(fast[0], rel=0.1)
    assert slow[1] < 0.95 * fast[1]
    assert slow[2] < 0.7 * fast[2]


@pytest.mark.parametrize("tells", ["usage", "counters", "nowhere"])
@pytest.mark.parametrize("slots", [1, 4, 16])
def test_the_slower_writing_after_a_long_cached_opening_is_load(tells, slots):
    engine = {"slots": slots, "token_s": 0.01, "crowding": 1, "prompt_s": 0.004, "context": 0.0005}
    worker = SimulatedWorker(tells=tells, **engine)

    async def story():
        await worker.offer(lambda _: (4020, 60, 500, 4000), 0.5, 60)
        return await worker.reported_over_true(lambda _: (4020, 60, 500, 4000), 0.5, 300)

    assert worker.run(story) == pytest.approx(1, abs=0.1)


class SetsUpBeside(SimulatedEngine):
    """Like Ollama, it takes a while to set a request up, and meanwhile runs the others."""

    async def send(self, scale):
        call = await super().send(scale)
        return replace(call, gaps_s=[self._token_s * self.slowdown(self.running + 1)])

    async def generate(self, *request):
        await asyncio.sleep(0.5)
        return await super().generate(*request)


def test_time_to_set_a_request_up_is_not_taken_for_slow_writing():
    worker = SimulatedWorker(kind=SetsUpBeside, gauges=False, slots=1, token_s=0.02, prompt_s=0.004)

    ratio = worker.run(lambda: worker.reported_over_true(lambda _: (2000, 400, 400), 0.5, 1000))

    assert ratio == pytest.approx(1, abs=0.1)


def keep_open(worker, count, seconds, ask):
    """Return the utilisation that is reported in the second half of the time."""

    async def client():
        while now() < seconds:
            await worker.send(*ask)

    async def story():
        clients = asyncio.gather(*(client() for _ in range(count)))
        await asyncio.sleep(seconds / 2)
        before = worker.reported_s
        await asyncio.sleep(seconds / 2)
        utilisation = (worker.reported_s - before) / (seconds / 2)
        await clients
        return utilisation

    return worker.run(story)


@pytest.mark.parametrize("tells", ["usage", "counters", "nowhere"])
@pytest.mark.parametrize("gauges", [True, False])
def test_prompts_whose_clients_leave_are_load_and_lower_no_score(tells, gauges):
    worker = SimulatedWorker(tells=tells, gauges=gauges, **ENGINE)

    reported = keep_open(worker, 20, 60, Ask(15_000, 20, 20, patience_s=2))

    assert worker.speed == 1
    assert reported == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("tells", ["usage", "counters", "nowhere"])
@pytest.mark.parametrize("gauges", [True, False])
def test_an_engine_that_waits_for_pictures_is_not_taken_for_a_slow_one(tells, gauges):
    worker = SimulatedWorker(tells=tells, gauges=gauges, **ENGINE)

    reported = keep_open(worker, 40, 120, Ask(100, 20, 20, download_s=5))

    true = len(worker.workloads) * worker.engine.cost_s(100, 20) / 120
    assert worker.speed == 1
    assert reported == pytest.approx(true, rel=0.2)


def test_a_change_of_answers_is_followed_within_thirty_requests_and_one_outlier_is_not():
    worker, short = SimulatedWorker(**ENGINE), Ask(5, 10, 4096)

    async def guess_after(ask, times):
        for _ in range(times):
            await worker.send(*ask)
        return worker.estimate(short).decode

    async def story():
        long = Ask(5, 4000, 4096)
        return [await guess_after(*step) for step in [(long, 6), (short, 30), (long, 1)]]

    assert worker.run(story) == pytest.approx([4000, 10, 10], rel=0.1)


@pytest.mark.parametrize("seed", range(5))
def test_short_answers_after_a_few_long_ones_are_soon_admitted_under_a_latency_target(seed):
    worker = SimulatedWorker(2, seed=seed, slots=1, token_s=0.01, prompt_s=0.0002)

    async def story():
        for ask in [Ask(5, 30, 4096)] * 10 + [Ask(5, 4000, 4096)] * 6 + [Ask(5, 30, 4096)] * 4:
            await worker.send(*ask)
        await asyncio.sleep(31)
        return await worker.reported_over_true(lambda _: (5, 30, 4096), 0.5, 25, at_random=True)

    assert worker.run(story) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("tells", ["usage", "counters"])
@pytest.mark.parametrize("seed", range(3))
def test_rare_misses_of_a_very_long_opening_are_not_taken_for_a_faster_engine(tells, seed):
    worker = SimulatedWorker(tells=tells, seed=seed, **ENGINE)

    def mix(draw):
        return 30_050, 80, 500, 0 if draw.random() < 0.03 else 30_000

    async def story():
        await worker.offer(mix, 0.5, 60)
        return await worker.reported_over_true(mix, 0.5, 300, at_random=True)

    assert (worker.run(story), worker.speed) == pytest.approx((1, 1), abs=0.2)


def test_what_was_learned_survives_a_restart_of_the_proxy():
    worker, chat = SimulatedWorker(**ENGINE), Ask(4100, 60, 4096, 4000)
    unlearned = worker.estimate(chat).workload
    worker.engine.slowdown = lambda _: 4

    async def story():
        await worker.offer(lambda _: (10, 300, 300), 1, 60)
        worker.engine.slowdown = lambda _: 1
        await worker.offer(lambda _: chat, 0.3, 30)
        await asyncio.sleep(1.5)
        before = worker.estimate(chat).workload, worker.meter.score, worker.speed
        worker.restart_proxy()
        return before, (worker.estimate(chat).workload, worker.meter.score, worker.speed)

    before, after = worker.run(story)

    assert after == pytest.approx(before)
    assert (before[0] < unlearned / 5, before[2] < 0.7) == (True, True)
