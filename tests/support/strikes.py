"""Real clients stream from two real engines, while workers and engines are killed in turn.

The model is asked to count, so any text that is repeated or missing at a seam shows.
"""

import asyncio
import contextlib
import itertools
import random
import re
import statistics
import time

import aiohttp
import openai

from tests.support.real_engines import LOADING_S
from tests.support.router import API_KEY, Router, until_ready
from tests.support.waiting import until

TOKENS = 40
COUNT = ", ".join(map(str, range(1, 100)))
CONVERSATION = [
    {"role": "user", "content": "Count from 1 to 12."},
    {"role": "assistant", "content": COUNT[: COUNT.index(", 13")]},
    {"role": "user", "content": "Count from 1 to 99."},
]
PROMPT = COUNT[: COUNT.index(" 9,")]


class Clients:
    """Each method yields one API's text, and at the end its prompt's and its answer's tokens."""

    def __init__(self, router, model, anthropic):
        # A retry would hide an error.
        self.openai = openai.AsyncOpenAI(
            base_url=f"{router.url}/v1", api_key=API_KEY, max_retries=0
        )
        self.anthropic = anthropic.AsyncAnthropic(
            base_url=router.url, api_key=API_KEY, max_retries=0
        )
        self.asked = {"model": model, "stream": True, "extra_body": {"temperature": 0}}
        self.with_usage = {"max_tokens": TOKENS, "stream_options": {"include_usage": True}}

    async def chat(self):
        create = self.openai.chat.completions.create
        async for chunk in await create(**self.asked, **self.with_usage, messages=CONVERSATION):
            for choice in chunk.choices:
                yield choice.delta.content or ""
        yield chunk.usage.prompt_tokens, chunk.usage.completion_tokens

    async def completions(self):
        yield PROMPT
        create = self.openai.completions.create
        async for chunk in await create(**self.asked, **self.with_usage, prompt=PROMPT):
            for choice in chunk.choices:
                yield choice.text
        yield chunk.usage.prompt_tokens, chunk.usage.completion_tokens

    async def responses(self):
        # llama.cpp takes an earlier answer only as a typed item.
        part = {"type": "output_text", "text": CONVERSATION[1]["content"], "annotations": []}
        earlier = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        items, text = [CONVERSATION[0], earlier | {"content": [part]}, CONVERSATION[2]], ""
        create = self.openai.responses.create
        async for event in await create(**self.asked, input=items, max_output_tokens=TOKENS):
            if event.type == "response.output_text.delta":
                text += event.delta
                yield event.delta
        assert event.response.output_text == text
        yield event.response.usage.input_tokens, event.response.usage.output_tokens

    async def messages(self):
        asked = {"messages": CONVERSATION, "max_tokens": TOKENS, **self.asked}
        del asked["stream"]
        async with self.anthropic.messages.stream(**asked) as stream:
            async for text in stream.text_stream:
                yield text
            usage = (await stream.get_final_message()).usage
        yield usage.input_tokens + (usage.cache_read_input_tokens or 0), usage.output_tokens


async def read(stream, times):
    """Return the text, its counts, and the longest silence after its first token."""
    pieces = []
    async for piece in stream():
        pieces.append(piece)
        if piece and piece != PROMPT:
            times.append(time.monotonic())
    silence_s = max(later - earlier for earlier, later in itertools.pairwise(times))
    return "".join(pieces[:-1]), pieces[-1], silence_s


async def requests_at(http, engine):
    async with http.get(f"{engine.url}/metrics") as reply:
        gauge = r"^(?:llamacpp:requests_processing|vllm:num_requests_running)\S* (\S+)"
        return float(re.search(gauge, await reply.text(), re.MULTILINE)[1])


async def both_serve(router, workers):
    urls = [
        url for each in workers for url in (f"{each.engine.url}/health", f"{each.status_url}/ready")
    ]
    with contextlib.suppress(aiohttp.ClientError):
        for url in urls:
            async with router.http.get(url, raise_for_status=True):
                pass
        return (await router.call("/health"))[1]["ready_workers"] == 2
    return False


async def stream_through_strikes(state_dir, http, make_worker, anthropic, engines, streams, **env):
    """Check at least that many streams, and at least one strike of each kind. Print the figures."""
    async with contextlib.AsyncExitStack() as stack:
        router, workers = await stack.enter_async_context(Router(state_dir, http)), []
        for number, engine in enumerate(engines, 1):
            stack.callback(engine.kill)
            settings = {"REPORT_ADDR": router.url, "CONTAINER_ID": number, "MODEL_NAME": None}
            workers.append(worker := make_worker(engine, score=100, **settings | env))
            engine.start(worker.with_bare_score().model_log)
            worker.spawn()
        await until(
            lambda: all("the control plane knows" in w.output() for w in workers), LOADING_S
        )
        await until_ready(http, router.url, workers=2)
        clients = Clients(router, (await router.call("/v1/models"))[1]["data"][0]["id"], anthropic)
        for client in (clients.openai, clients.anthropic):
            await stack.enter_async_context(client)
        apis = clients.chat, clients.messages, clients.completions, clients.responses
        began_at, arrivals = time.monotonic(), [[] for _ in apis]
        unbroken = dict(zip(apis, await asyncio.gather(*map(read, apis, arrivals)), strict=True))
        print(f"Unbroken, the last first token took {max(a[0] for a in arrivals) - began_at:.2f} s")
        assert all(COUNT.startswith(text) for text, *_ in unbroken.values()), unbroken

        done, silences_s, strikes, rng = 0, [], 0, random.Random(1)
        while done < streams or strikes < 2:
            kills_engine, arrivals = strikes % 2, [[] for _ in apis]
            reading = asyncio.gather(*map(read, apis, arrivals))
            tokens = rng.randrange(1, TOKENS - 15)
            await until(lambda a=arrivals, n=tokens: max(map(len, a)) >= n, 120)
            running = await asyncio.gather(*(requests_at(http, engine) for engine in engines))
            worker = rng.choices(workers, running)[0]
            (worker.engine if kills_engine else worker).kill()
            for api, (text, counts, silence_s) in zip(apis, await reading, strict=True):
                # A seam after a space may cost the answer its last token or two.
                assert COUNT.startswith(text), text
                assert abs(len(text) - len(unbroken[api][0])) <= 2, text
                assert counts == unbroken[api][1], api
                silences_s.append(silence_s)
            done, strikes = done + len(apis), strikes + 1
            worker.engine.start(worker.model_log) if kills_engine else worker.spawn()
            await until(lambda: both_serve(router, workers), LOADING_S, pause_s=0.2)

        moves = sum(n for name, n in (await router.metrics()).items() if name[0] == "moves_total")
        print(
            f"{done} streams, {strikes} kills, {moves:g} moves. Longest silence in a stream: "
            f"median {statistics.median(silences_s):.2f} s, at most {max(silences_s):.2f} s"
        )
        assert moves >= strikes
        one_round = [
            len(apis),
            *map(sum, zip(*(counts for _, counts, _ in unbroken.values()), strict=True)),
        ]
        billed = (await router.usage())["default"]
        assert billed == [each * (strikes + 1) for each in one_round], (billed, one_round)
