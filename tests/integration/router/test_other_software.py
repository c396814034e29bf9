"""The router before browsers and nginx, and at its limits. Workers are stand-ins."""

import asyncio
import contextlib
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.support.engine import sse, start_stream
from tests.support.nginx import nginx
from tests.support.router import API_KEY, AUTHORIZED, Router, answers
from tests.support.waiting import HOST, until

CHAT = "/v1/chat/completions"
APP = "https://app.example.com"
WORD = sse({"choices": [{"delta": {"content": "word"}}]})


@pytest.mark.parametrize(("origin", "allowed"), [(APP, APP), ("https://other.example.com", None)])
async def test_only_the_listed_origins_may_call(start_router, join, http, origin, allowed):
    router = await start_router(ROUTER_CORS_ORIGINS=" HTTPS://App.example.com:443/ , app://x")
    await join(answers(200, headers={"Access-Control-Allow-Origin": "*"}), to=router)
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "x-api-key"}

    async with http.options(router.url + CHAT, headers={"Origin": origin} | asks) as preflight:
        assert preflight.headers.get("Access-Control-Allow-Origin") == allowed
        assert preflight.status == (204 if allowed else 403)
    for key in (API_KEY, "wrong"):
        headers = {"Origin": origin, "Authorization": f"Bearer {key}"}
        async with router.post({}, headers=headers) as reply:
            assert reply.headers.getall("Access-Control-Allow-Origin", [None]) == [allowed]


async def test_nginx_with_its_defaults_passes_each_event_on_and_shows_a_cut(router, join, http):
    was_read = asyncio.Event()

    async def waits_for_the_client(request):
        stream = await start_stream(request)
        await stream.write(WORD)
        await was_read.wait()
        request.transport.close()
        return stream

    await join(waits_for_the_client)
    async with (
        nginx(f"location / {{ proxy_pass {router.url}; }}") as front,
        http.post(front.url + CHAT, json={}, headers=AUTHORIZED) as reply,
    ):
        assert await asyncio.wait_for(reply.content.readexactly(len(WORD)), 30) == WORD
        was_read.set()
        with pytest.raises(aiohttp.ClientPayloadError):
            await reply.read()


@pytest.mark.parametrize("end", ["whole", "worker dies", "router stops", "client lags"])
async def test_over_http_1_0_only_a_whole_stream_ends_cleanly(state_dir, http, join, end):
    was_cut = []

    async def streams(request):
        stream = await start_stream(request)
        try:
            await stream.write(WORD * (10**6 if end == "client lags" else 1))
            await asyncio.sleep(0.1 if end in ("whole", "worker dies") else 60)
        except (asyncio.CancelledError, ConnectionError):
            was_cut.append(True)
            raise
        if end == "worker dies":
            request.transport.close()
        return stream

    async with Router(state_dir, http, SEND_SECONDS=0.3, DRAIN_SECONDS=1) as router:
        await join(streams, to=router)
        reader, writer = await asyncio.open_connection(HOST, router.port)
        writer.write(
            f"POST {CHAT}?api_key={API_KEY} HTTP/1.0\r\nContent-Length: 2\r\n\r\n".encode()
        )
        writer.write(b"{}")
        await reader.readline()
        await until(lambda: was_cut or end != "client lags")

    with contextlib.nullcontext() if end == "whole" else pytest.raises(ConnectionResetError):
        assert (await reader.read()).endswith(WORD)
    writer.close()


async def test_a_refusal_keeps_its_status_although_pings_are_on(start_router, join):
    async def refuses_soon(request):
        await asyncio.sleep(0.05)
        return await answers(429, {"cause": "queue_time"}, {"Retry-After": "9"})(request)

    router = await start_router(STREAM_PING_SECONDS=1, GATEWAY_RETRY_SECONDS=0.98)
    await join(*[refuses_soon] * 2, to=router)

    assert (await router.chat(stream=True))[0] == 429


async def test_pings_fill_a_silence_but_never_split_an_event(start_router, join):
    router, pinged = await start_router(STREAM_PING_SECONDS=0.05), asyncio.Event()

    async def slow(request):
        await pinged.wait()
        stream = await start_stream(request)
        await stream.write(WORD[:20])
        await asyncio.sleep(0.3)
        await stream.write(WORD[20:])
        pinged.clear()
        await pinged.wait()
        return stream

    await join(slow, to=router)
    async with router.post({"stream": True}) as reply:
        assert await reply.content.readuntil(b"\n\n") == b": ping\n\n"
        pinged.set()
        assert (await reply.content.readuntil(b"]}\n\n")).endswith(WORD)
        assert await reply.content.readuntil(b"\n\n") == b": ping\n\n"
        pinged.set()
        await reply.read()


async def test_an_error_after_the_first_ping_is_still_raised(start_router, join):
    router, pinged = await start_router(STREAM_PING_SECONDS=0.05), asyncio.Event()

    async def fails_late(_):
        await pinged.wait()
        return web.json_response({"error": "too long"}, status=400)

    await join(fails_late, to=router)
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=API_KEY) as client:
        stream = await client.chat.completions.create(model="a", messages=[], stream=True)
        pinged.set()
        with pytest.raises(openai.APIError, match="too long"):
            await anext(stream)


async def test_a_full_router_refuses_clients_and_still_hears_its_workers(start_router, join):
    router = await start_router(MAX_CONNECTIONS=2)
    held = [(await asyncio.open_connection(HOST, router.port))[1] for _ in range(2)]

    await join(to=router)
    status, reply = await router.chat()

    assert (status, reply["error"]["code"]) == (503, "too_many_connections")
    assert (await router.call("/health"))[1]["ready_workers"] == 1
    for writer in held:
        writer.close()


async def test_a_client_that_dawdles_is_dropped(start_router):
    router = await start_router(HEADER_SECONDS=0.2, BODY_SECONDS=0.2)
    head = f"POST {CHAT}?api_key={API_KEY} HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n"

    for sent, answer in ((head, b""), (head + "\r\n{", b"HTTP/1.1 408")):
        reader, writer = await asyncio.open_connection(HOST, router.port)
        writer.write(sent.encode())
        assert (await asyncio.wait_for(reader.read(12), 30)) == answer
        writer.close()


@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_the_sum_of_the_bodies_is_bounded_and_given_back(start_router, join):
    router = await start_router(MAX_BODY_MB=1, MAX_BUFFERED_MB=2, MAX_UNVERIFIED_MB=1)
    worker, large = await join(to=router), json.dumps({"prompt": "x" * 900_000}).encode()
    worker.awake.clear()
    first = asyncio.create_task(router.call(CHAT, large))
    await until(lambda: worker.bodies)

    status, reply = await router.call(CHAT, large)
    assert (status, reply["error"]["code"]) == (503, "out_of_buffer")

    worker.awake.set()
    assert [(await first)[0], (await router.call(CHAT, large))[0]] == [200, 200]
