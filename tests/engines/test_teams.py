"""Two teams share real engines, through the real `openai` and `anthropic` clients."""

import asyncio
import collections
import random
import statistics
import time

import anthropic
import openai
import pytest

from tests.support.real_engines import Llama, Vllm
from tests.support.router import key_of
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1800)


def question():
    words = " ".join(str(random.randrange(1000)) for _ in range(5))
    return [{"role": "user", "content": f"Write a long story about the numbers {words}."}]


async def counters(http, engines, *names):
    totals = collections.Counter()
    for engine in engines:
        async with http.get(f"{engine.url}/metrics") as reply:
            for line in (await reply.text()).splitlines():
                totals[line.split("{")[0].split()[0]] += (
                    0 if line[0] == "#" else float(line.split()[-1])
                )
    return [totals[name] for name in names]


async def mixed_traffic(router, model, rounds):
    """Send each API's streams and whole replies as red."""
    gpt = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="key-of-red")
    claude = anthropic.AsyncAnthropic(base_url=router.url, api_key="key-of-red")
    asked = {"model": model, "max_tokens": 24}

    async def stream(create, **fields):
        async for chunk in await create(**asked, **fields, stream=True):
            assert chunk.choices  # a usage event has none

    async def message_stream():
        async with claude.messages.stream(**asked, messages=question()) as events:
            await events.get_final_message()

    async with gpt, claude:
        for _ in range(rounds):
            await asyncio.gather(
                gpt.chat.completions.create(**asked, messages=question()),
                stream(gpt.chat.completions.create, messages=question()),
                stream(gpt.completions.create, prompt=question()[0]["content"]),
                gpt.responses.create(model=model, input=question(), max_output_tokens=24),
                claude.messages.create(**asked, messages=question()),
                message_stream(),
            )
    return (await router.call("/v1/usage"))[1]["data"][0]


async def test_two_llamas_are_billed_exactly_and_shared_fairly(fleet, http):
    engines = Llama(), Llama()
    router, model = await fleet(*engines, BACKEND="llama", score=None, BENCHMARK_SECONDS=40)
    client = openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key="key-of-red", max_retries=0)
    flood_s = []

    async def ask(team, tokens):
        began, options = time.monotonic(), {"extra_body": {"ignore_eos": True}}
        chunks = await client.with_options(api_key=f"key-of-{team}").chat.completions.create(
            model=model, messages=question(), max_tokens=tokens, stream=True, **options
        )
        times = [time.monotonic() async for _ in chunks]
        return times[0] - began, times[-1] - times[0]

    async def flood():
        while True:
            flood_s.append((await ask("red", random.randint(48, 80)))[1])

    # The engines' counters would include a benchmark that goes on while they are idle.
    names = "llamacpp:prompt_tokens_total", "llamacpp:tokens_predicted_total"
    await until(lambda: is_idle(http, engines), 300, pause_s=1)
    before = await counters(http, engines, *names)
    row = await mixed_traffic(router, model, rounds=8)
    counted = [
        now - then for now, then in zip(await counters(http, engines, *names), before, strict=True)
    ]
    print("usage:", row, "engines:", counted)
    assert row["requests"] == 48
    assert [row["input_tokens"] - row["cached_tokens"], row["output_tokens"]] == counted

    clients = [asyncio.create_task(flood()) for _ in range(60)]
    await until(lambda: len(flood_s) > 16, 300)
    waits_s = [(await ask("blue", 8))[0] for _ in range(20)]
    backlog = (await router.metrics())["waiting_requests",]
    assert not any(each.done() for each in clients)
    for each in clients:
        each.cancel()
    request_s = statistics.median(flood_s)
    print(
        f"blue's first token: median {statistics.median(waits_s):.2f} s, longest "
        f"{max(waits_s):.2f} s; red's request: {request_s:.2f} s, with {backlog:g} waiting"
    )
    assert max(waits_s) < request_s


async def test_a_flood_of_tickets_does_not_queue_in_llama_ahead_of_another_team(fleet, http):
    router, _ = await fleet(Llama(), BACKEND="llama", score=None, BENCHMARK_SECONDS=20)
    flood_s = []

    async def ask(team, tokens):
        _, ticket = await router.call("/route/", {"endpoint": "local"}, key_of(team))
        payload = {"messages": question(), "max_tokens": tokens, "stream": True, "ignore_eos": True}
        began, envelope = time.monotonic(), {"auth_data": ticket, "payload": payload}
        async with http.post(f"{ticket['url']}/v1/chat/completions", json=envelope) as reply:
            assert reply.status == 200
            times = [time.monotonic() async for _ in reply.content]
        return times[0] - began, times[-1] - times[0]

    async def flood():
        while True:
            flood_s.append((await ask("red", random.randint(24, 48)))[1])

    clients = [asyncio.create_task(flood()) for _ in range(32)]
    await until(lambda: len(flood_s) > 8, 300)
    waits_s = [(await ask("blue", 4))[0] for _ in range(8)]
    assert not any(each.done() for each in clients)
    for each in clients:
        each.cancel()
    request_s = statistics.median(flood_s)
    print(f"blue's first tokens: {[round(s, 1) for s in waits_s]}; red's request: {request_s:.1f}")
    assert max(waits_s) < 1.5 * request_s  # in the engine's queue it would be seven times


async def is_idle(http, engines):
    before = await counters(http, engines, "llamacpp:n_decode_total")
    await asyncio.sleep(8)
    return before == await counters(http, engines, "llamacpp:n_decode_total")


async def test_vllms_streams_are_billed_exactly(fleet, http):
    router, model = await fleet(engine := Vllm(), score=100)
    names = "vllm:prompt_tokens_total", "vllm:generation_tokens_total"
    before = await counters(http, [engine], *names)

    row = await mixed_traffic(router, model, rounds=2)

    async def agree():
        after = await counters(http, [engine], *names)
        return [after[0] - before[0], after[1] - before[1]] == [
            row["input_tokens"],
            row["output_tokens"],
        ]

    print("usage:", row)
    await until(agree, 15)
