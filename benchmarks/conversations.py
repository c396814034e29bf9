"""Time to first token in conversations on two real llama.cpp workers.

The gateway keeps a conversation on its worker. A ticket goes to the shortest wait alone.
"""

import asyncio
import contextlib
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import aiohttp

from tests.support.real_engines import Llama
from tests.support.router import API_KEY, AUTHORIZED, until_ready
from tests.support.waiting import until
from tests.support.worker import MASTER_TOKEN, Worker

_CHAT = "/v1/chat/completions"
_CONVERSATIONS, _TURNS = 4, 4
_OPENING_WORDS, _LATER_WORDS = 400, 20
_WORDS = [
    "river",
    "stone",
    "market",
    "winter",
    "garden",
    "letter",
    "bridge",
    "window",
    "forest",
    "engine",
    "paper",
    "island",
]


@contextlib.asynccontextmanager
async def _two_workers(http):
    with contextlib.ExitStack() as stack:
        router_url = None
        for _ in range(2):
            directory, engine = Path(stack.enter_context(tempfile.TemporaryDirectory())), Llama()
            env = {"BACKEND": "llama", "ROUTER_API_KEY": API_KEY, "MASTER_TOKEN": MASTER_TOKEN}
            worker = Worker(directory, engine, engine, http, None, REPORT_ADDR=router_url, **env)
            router_url = router_url or worker.router_url
            stack.callback(engine.kill)
            stack.callback(worker.kill)
            engine.start(worker.model_log)
            worker.spawn()
            await until(lambda worker=worker: "the control plane knows" in worker.output(), 300)
        await until_ready(http, router_url, workers=2)
        yield router_url


async def _first_token_s(http, router_url, messages, by_ticket):
    body = {"messages": messages, "max_tokens": 8, "stream": True}
    url, began, waited_s, answer = router_url, time.monotonic(), None, ""
    if by_ticket:
        query = {"endpoint": "local", "cost": 8}
        async with http.post(f"{url}/route/", json=query, headers=AUTHORIZED) as reply:
            ticket = await reply.json()
        url, body = ticket["url"], {"auth_data": ticket, "payload": body}
    async with http.post(url + _CHAT, json=body, headers=AUTHORIZED) as reply:
        reply.raise_for_status()
        async for line in reply.content:
            if line.startswith(b"data: {"):
                waited_s = waited_s or time.monotonic() - began
                choices = json.loads(line[6:])["choices"]
                answer += "".join(choice["delta"].get("content") or "" for choice in choices)
    messages.append({"role": "assistant", "content": answer})
    return waited_s


async def _later_turns_s(http, router_url, seed, by_ticket):
    async def converse(rng):
        messages, waits = [], []
        for turn in range(_TURNS):
            await asyncio.sleep(rng.uniform(2, 10))  # its user is reading and typing
            words = rng.choices(_WORDS, k=_LATER_WORDS if turn else _OPENING_WORDS)
            messages.append({"role": "user", "content": " ".join(words)})
            waits.append(await _first_token_s(http, router_url, messages, by_ticket))
        return waits[1:]

    talks = (converse(random.Random(f"{seed} {n}")) for n in range(_CONVERSATIONS))
    return [wait for waits in await asyncio.gather(*talks) for wait in waits]


async def compare_conversations(rounds):
    waits = {"through the gateway": [], "by shortest wait alone": []}
    async with aiohttp.ClientSession() as http, _two_workers(http) as router_url:
        for number in range(rounds):
            for by_ticket, found in enumerate(waits.values()):
                found += await _later_turns_s(http, router_url, (number, by_ticket), by_ticket)
    print(f"{'first token of later turns, s':30}{'turns':>8}{'mean':>8}{'median':>8}{'p90':>8}")
    for name, found in waits.items():
        deciles = statistics.quantiles(found, n=10)
        cells = "".join(f"{s:8.2f}" for s in (statistics.mean(found), deciles[4], deciles[8]))
        print(f"{name:30}{len(found):8}{cells}")
