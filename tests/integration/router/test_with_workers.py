"""The router inside `workergate up`, with real workers and the real clients."""

import json
import signal

import aiohttp
import openai
import pytest

from tests.support.engine import StandInEngine
from tests.support.router import API_KEY, AUTHORIZED, vast_client
from tests.support.waiting import HOST, until
from workergate.vast.wire import OLD_PROTOCOL

CHAT = {"model": "any", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}


async def until_ready(http, router_url, workers):
    async def ready():
        try:
            url = f"{router_url}/get_endpoint_workers/"
            async with http.post(url, json={"id": 1}, headers=AUTHORIZED) as reply:
                return [worker["status"] for worker in await reply.json()] == ["IDLE"] * workers
        except aiohttp.ClientConnectionError:
            return False

    await until(ready, 90)


@pytest.fixture
def start_bundle(make_worker, http):
    async def start(**env):
        worker = make_worker(REPORT_ADDR=None, MASTER_TOKEN=None, ROUTER_API_KEY=API_KEY, **env)
        worker.spawn()
        await until_ready(http, worker.router_url, workers=1)
        return worker

    return start


async def test_every_client_is_served_over_verified_https(start_bundle, engine, http):
    worker = await start_bundle(USE_SSL="true")
    https_url = f"https://{HOST}:{worker.port}"
    with pytest.raises(aiohttp.ClientConnectorCertificateError):
        await http.get(f"{https_url}/ping")  # without the router's root

    async with vast_client(worker.router_url) as client:
        endpoint = await client.get_endpoint("local")
        reply = await endpoint.request("/v1/chat/completions", CHAT, timeout=30)
        assert reply["url"] == https_url
        assert reply["response"]["choices"][0]["message"]["content"] == "word"
        async with await endpoint.session(timeout=30) as session:
            assert (await session.request("/v1/chat/completions", CHAT))["ok"]

    async with openai.AsyncOpenAI(base_url=f"{worker.router_url}/v1", api_key=API_KEY) as client:
        stream = await client.chat.completions.create(**CHAT, stream=True)
        assert [c.delta.content async for event in stream for c in event.choices] == ["word "] * 4
        await client.chat.completions.create(**CHAT, extra_body={"input": "kept"})
        assert engine.calls[-1].payload == CHAT | {"input": "kept"}
        await client.embeddings.with_raw_response.create(model="any", input=["text"])
        assert engine.calls[-1].payload["input"] == ["text"]

    assert (await worker.command("ask", "hello")).stdout == "word " * 4 + "\n"
    assert API_KEY not in worker.output()


async def test_a_second_worker_joins_and_outlives_a_router_restart(start_bundle, make_worker, http):
    first = await start_bundle(PROTOCOL_VERSION=OLD_PROTOCOL)
    token = (await first.command("key", "--master-token")).stdout.strip()

    async def burst():
        for _ in range(6):
            url = f"{first.router_url}/v1/completions"
            async with http.post(url, data=json.dumps(CHAT), headers=AUTHORIZED) as reply:
                assert reply.status == 200, await reply.text()

    async with StandInEngine() as second_engine:
        make_worker(second_engine, REPORT_ADDR=first.router_url, MASTER_TOKEN=token).spawn()
        await until_ready(http, first.router_url, workers=2)
        await burst()
        assert first.engine.calls
        assert second_engine.calls

        # The first worker takes only fully signed tickets, each once.
        served, router = len(first.engine.calls), first.service("router")
        router.send_signal(signal.SIGKILL)
        await until(lambda: first.service("router") not in (None, router))
        await until_ready(http, first.router_url, workers=2)
        await burst()
        assert len(first.engine.calls) > served


async def test_ask_says_what_a_loading_worker_is_waiting_for(make_worker, engine):
    engine.healthy = False
    worker = make_worker(REPORT_ADDR=None, MASTER_TOKEN=None)
    worker.spawn()

    async def names_the_health_route():
        said = (await worker.command("ask", "hello")).stderr
        return "no worker is ready" in said and "/health" in said

    await until(names_the_health_route, 60)
