"""The router inside `workergate up`, with real workers and the real clients."""

import asyncio
import json
import signal

import aiohttp
import openai
import pytest

from tests.support.engine import StandInEngine
from tests.support.router import API_KEY, AUTHORIZED, answers, until_ready, vast_client
from tests.support.traffic import status_of
from tests.support.waiting import HOST, until
from workergate.vast.wire import OLD_PROTOCOL

CHAT = {"model": "any", "messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}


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

    async def reaches(engine):
        served, url = len(engine.calls), f"{first.router_url}/v1/completions"
        async with http.post(url, data=json.dumps(CHAT), headers=AUTHORIZED) as reply:
            assert reply.status == 200, await reply.text()
        return len(engine.calls) > served

    async with StandInEngine() as second_engine:
        make_worker(second_engine, REPORT_ADDR=first.router_url, MASTER_TOKEN=token).spawn()
        await until_ready(http, first.router_url, workers=2)
        await until(lambda: reaches(first.engine))
        await until(lambda: reaches(second_engine))

        # The first worker takes only fully signed tickets, each once.
        router = first.service("router")
        router.send_signal(signal.SIGKILL)
        await until(lambda: first.service("router") not in (None, router))
        await until_ready(http, first.router_url, workers=2)
        await until(lambda: reaches(first.engine))
        await until(lambda: reaches(second_engine))


async def test_ask_says_what_a_loading_worker_is_waiting_for(make_worker, engine):
    engine.healthy = False
    worker = make_worker(REPORT_ADDR=None, MASTER_TOKEN=None)
    worker.spawn()

    async def names_the_health_route():
        said = (await worker.command("ask", "hello")).stderr
        return "no worker is ready" in said and "/health" in said

    await until(names_the_health_route, 60)


async def test_a_real_worker_tells_the_router_its_model_and_its_own_route(
    start_bundle, engine, http, state_dir
):
    profile = state_dir / "mine.yaml"
    profile.write_text("extends: vllm\nroutes: {/my/route/: {engine_path: /inner}}")
    engine.model = "org/real-name"
    worker = await start_bundle(ENGINE_PROFILE=profile, MODEL_NAME=None)

    async with openai.AsyncOpenAI(base_url=f"{worker.router_url}/v1", api_key=API_KEY) as client:

        async def is_listed():
            return [model.id async for model in client.models.list()] == ["org/real-name"]

        await until(is_listed)
    url = f"{worker.router_url}/my/route/"
    async with http.post(url, json={"input": {"a": 1}}, headers=AUTHORIZED) as reply:
        assert reply.status == 200
    assert (engine.calls[-1].path, engine.calls[-1].payload) == ("/inner", {"input": {"a": 1}})


async def test_vast_is_not_told_what_a_worker_serves(worker, control_plane):
    assert await worker.call() == 200
    await until(lambda: control_plane.total("new_load"))

    assert not any("serves" in status for status in control_plane.statuses)


async def test_an_upload_reaches_the_engine_as_the_client_sent_it(start_bundle, engine):
    worker = await start_bundle(OPENAI_ROUTES="/v1/completions,/v1/audio/transcriptions")
    sound = bytes(range(256)) * 5000 + b"\r\n--\r\n"

    async with openai.AsyncOpenAI(base_url=f"{worker.router_url}/v1", api_key=API_KEY) as client:
        await client.audio.transcriptions.with_raw_response.create(
            model="any",
            file=("my talk; é.MP3", sound),
            prompt="naïve",
            timestamp_granularities=["word", "segment"],
        )

    body = engine.calls[-1].body
    assert b'filename="my_talk___.MP3"\r\nContent-Type: audio/mpeg\r\n\r\n%b\r\n--' % sound in body
    assert 'name="prompt"\r\n\r\nnaïve\r\n'.encode() in body
    assert body.count(b'name="timestamp_granularities[]"') == 2


async def test_a_request_that_waits_in_vain_is_booked_as_rejected_once(start_bundle, engine, http):
    worker = await start_bundle(score=10, MAX_QUEUE_TIME=1, GATEWAY_RETRY_SECONDS=3)
    url = f"{worker.router_url}/v1/chat/completions"

    async def status_of_chat(**fields):
        async with http.post(url, json=CHAT | fields, headers=AUTHORIZED) as reply:
            return reply.status

    long = asyncio.create_task(status_of_chat(max_tokens=500, hold="long"))
    await until(lambda: engine.open)
    assert await asyncio.gather(*(status_of_chat() for _ in range(5))) == [429] * 5
    engine.release("long")
    assert await long == 200

    async def outcomes():
        found = (await status_of(worker))["outcomes"]
        return found.get("served") and found

    assert (await until(outcomes))["rejected"] == 5


@pytest.mark.parametrize(("status", "outcome"), [(429, "rejected"), (503, "error")])
async def test_what_the_engine_keeps_refusing_is_booked_once(start_bundle, engine, status, outcome):
    worker = await start_bundle(GATEWAY_RETRY_SECONDS=2)
    engine.handlers["refuse"] = answers(status)

    url = f"{worker.router_url}/v1/completions"
    async with worker.http.post(url, json={"handler": "refuse"}, headers=AUTHORIZED) as reply:
        assert reply.status == status

    async def outcomes():
        found = (await status_of(worker))["outcomes"]
        return sum(found.values()) == len(engine.calls) > 1 and found

    assert (await until(outcomes))[outcome] == 1
