"""On real engines, chats that share a long opening are reported as what they cost.

The truth is measured straight at the engine, so the worker never sees it saturated.
"""

import asyncio
import random
import time

import pytest

from tests.support.real_engines import LOADING_S, Llama, Ollama
from tests.support.waiting import until
from workergate.hooks import Sample

pytestmark = pytest.mark.timeout(1200)

CHAT = "/v1/chat/completions"
WORDS = Sample(random.Random(1))
OPENING = f"You are a storyteller. Never use these words: {WORDS.words(700)}."
UTILISATION, SATURATED_S, LEARNING_S, MEASURED_S = 0.5, 25, 20, 60


def chat(number):
    question = f"{number}. Tell a very long story about {WORDS.words(8)}."
    messages = [{"role": "system", "content": OPENING}, {"role": "user", "content": question}]
    return {"model": "smol", "messages": messages, "max_tokens": 16, "stream": number % 2 == 0}


async def saturating_rate(http, engine, clients, seconds):
    async def client():
        """Return its own rate, after a first request that may have found the cache empty."""
        ends = []
        while len(ends) < 2 or ends[-1] - ends[0] < seconds:
            # llama.cpp closes a connection after a stream without notice.
            body, headers = chat(random.randrange(10**6)), {"Connection": "close"}
            async with http.post(engine.url + CHAT, json=body, headers=headers) as reply:
                assert reply.ok, await reply.text()
                await reply.read()
            ends.append(time.monotonic())
        return (len(ends) - 1) / (ends[-1] - ends[0])

    return sum(await asyncio.gather(*(client() for _ in range(clients))))


async def reported_utilisation(worker, rate):
    statuses, calls, window = worker.control_plane.statuses, [], []
    learning, measured = round(LEARNING_S * rate), round(MEASURED_S * rate)
    for number in range(learning + measured):
        if number == learning:
            window.append(len(statuses))
        calls.append(asyncio.create_task(worker.call(route=CHAT, **chat(number))))
        await asyncio.sleep(1 / rate)
    reports = statuses[window[0] :]
    assert set(await asyncio.gather(*calls)) == {200}
    demand_s = sum((each["new_load"] + each["rej_load"]) / each["max_perf"] for each in reports)
    return demand_s / (measured / rate)


@pytest.mark.parametrize(("backend", "slots"), [("llama", 4), ("ollama", 1), ("ollama", 4)])
async def test_chats_with_a_shared_opening_are_reported_within_a_fifth(make_worker, backend, slots):
    engine = Llama() if backend == "llama" else Ollama()
    worker = make_worker(
        engine, score=None, BACKEND=backend, MODEL_NAME="smol", BENCHMARK_SECONDS=60
    )
    try:
        engine.start(worker.model_log, **({} if backend == "llama" else {"slots": slots}))
        worker.spawn()
        await until(lambda: "the control plane knows" in worker.output(), LOADING_S)
        await saturating_rate(worker.http, engine, slots, 0)  # fills each slot's cache
        before = await saturating_rate(worker.http, engine, slots + 1, SATURATED_S)
        reported = await reported_utilisation(worker, UTILISATION * before)
        after = await saturating_rate(worker.http, engine, slots + 1, SATURATED_S)
    finally:
        engine.kill()

    true = UTILISATION * before / ((before + after) / 2)
    print(backend, slots, f"saturated at {before:.2f} and {after:.2f} chats a second:", end=" ")
    print(f"reported {reported:.2f}, true {true:.2f}")
    assert reported == pytest.approx(true, rel=0.2)
