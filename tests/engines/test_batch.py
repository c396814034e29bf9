"""A batch fills real llama.cpp beside live traffic, which the real `openai` client sends."""

import asyncio
import random
import statistics
import time

import pytest

from tests.support.batches import Batches, line
from tests.support.real_engines import Llama

pytestmark = pytest.mark.timeout(1800)

CHAT = "/v1/chat/completions"
TOKENS, LIVE_SHARE = 16, 0.3
ROUNDS, ROUND_S = 5, 60


def chat(randomness):
    question = {"role": "user", "content": f"Write a story about {randomness.randrange(10**4)}."}
    return {"messages": [question], "max_tokens": TOKENS}


async def test_a_batch_fills_llama_beside_live_traffic(fleet):
    router, model = await fleet(Llama(), BACKEND="llama", score=None, BENCHMARK_SECONDS=20)
    api, prompts = Batches.at(router.url), random.Random(0)

    async def first_token_s():
        began, options = time.monotonic(), {"extra_body": {"ignore_eos": True}}
        chunks = await api.chat.completions.create(
            model=model, stream=True, **chat(prompts), **options
        )
        times = [time.monotonic() async for each in chunks if each.choices[0].delta.content]
        return times[0] - began

    async def flood():
        for _ in range(6):
            await first_token_s()

    async def lines_done(batch):
        return (await api.batches.retrieve(batch.id)).request_counts.completed if batch else 0

    async def live_round(seed, batch=None):
        """Return the first tokens' times, and how many requests have been served a second."""
        arrivals, count = random.Random(seed), round(LIVE_SHARE * capacity * ROUND_S)

        async def arrive(after_s):
            await asyncio.sleep(after_s)
            return await first_token_s()

        before, began = await lines_done(batch), time.monotonic()
        waits = asyncio.gather(*(arrive(arrivals.uniform(0, ROUND_S)) for _ in range(count)))
        waits_s, _ = await asyncio.gather(waits, asyncio.sleep(ROUND_S))
        return waits_s, (count + await lines_done(batch) - before) / (time.monotonic() - began)

    async with api:
        began = time.monotonic()
        await asyncio.gather(*(flood() for _ in range(8)))
        capacity, alone, beside = 48 / (time.monotonic() - began), [], []
        await asyncio.sleep(ROUND_S)  # lines leave room for the flood's peak for two minutes
        for seed in range(ROUNDS):  # in turns, and with the same arrivals
            alone.append(await live_round(seed))
            lines = [
                line(n, CHAT) | {"body": chat(prompts) | {"ignore_eos": True}} for n in range(2000)
            ]
            batch = await api.start(lines, endpoint=CHAT)
            await api.until(batch, "in_progress")
            beside.append(await live_round(seed, batch))
            await api.batches.cancel(batch.id)
            await api.results(batch, "cancelled")
            await asyncio.sleep(5)  # llama.cpp finishes the lines that it has begun

    print(f"capacity: {capacity * TOKENS:.1f} answer tokens a second")
    rates = []
    for name, rounds in (("without a batch", alone), ("with a batch", beside)):
        waits_s = [each for waits, _ in rounds for each in waits]
        rates.append(statistics.mean(rate for _, rate in rounds))
        median_s, high_s = statistics.median(waits_s), statistics.quantiles(waits_s, n=20)[-1]
        print(f"{name}: {rates[-1] * TOKENS:.1f} tokens a second; {len(waits_s)} first tokens")
        print(f"  median {median_s:.2f} s, 95th percentile {high_s:.2f} s")
        print("  the longest:", *(f"{each:.2f}" for each in sorted(waits_s)[-5:]))
    assert rates[1] > rates[0]
