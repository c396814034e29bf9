"""The OpenAI gateway, between the real `openai` client and stand-in workers."""

import asyncio
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.support.engine import sse, start_stream
from tests.support.router import (
    API_KEY,
    AUTHORIZED,
    Router,
    StandInWorker,
    answers,
    dies_mid_stream,
    hangs_up,
    serving,
)
from tests.support.waiting import HOST, free_port, is_listening, until
from workergate.vast.extensions import INNER_URL_HEADER
from workergate_router.fleet.fleet import Fleet

CHAT = {"model": "any", "messages": [{"role": "user", "content": "hello"}]}


@pytest.fixture
async def client(router):
    """With its own retries on, as users have them."""
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=API_KEY) as real:
        yield real


@pytest.fixture
async def impatient(state_dir, http):
    async with Router(state_dir, http, GATEWAY_RETRY_SECONDS=0.3, SEND_SECONDS=0.3) as running:
        yield running


async def complete(client):
    return (await client.chat.completions.create(**CHAT)).choices[0].message.content


async def test_models_are_listed_without_a_worker(client):
    assert [model.id async for model in client.models.list()] == ["local"]
    assert (await client.models.retrieve("local")).object == "model"
    with pytest.raises(openai.NotFoundError, match="serves 'local'"):
        await client.models.retrieve("org/other")


async def test_a_wrong_key_is_an_authentication_error(client):
    with pytest.raises(openai.AuthenticationError) as refusal:
        await complete(client.with_options(api_key="wrong"))

    assert refusal.value.code == "invalid_api_key"


async def test_the_payload_passes_byte_for_byte_and_the_key_does_not(router, join):
    worker = await join()
    body = (
        b'{ "prompt":"\\u00e9 \xc3\xa9",\n"seed": 1e2, "p": NaN, "s": "\\ud83d", "max_tokens": 77 }'
    )

    assert (await router.call("/v1/completions", body))[0] == 200

    assert worker.bodies[0].endswith(b'"payload":' + body + b"}")
    assert API_KEY not in str(worker.headers) + worker.bodies[0].decode()


@pytest.mark.parametrize("status", [200, 400])
async def test_the_workers_other_headers_reach_the_client(router, join, http, status):
    async def tagged(_):
        return web.json_response({}, status=status, headers={"X-Engine": "r1"})

    await join(tagged)

    async with http.post(f"{router.url}/v1/completions", json={}, headers=AUTHORIZED) as reply:
        assert (reply.status, reply.headers["X-Engine"]) == (status, "r1")


@pytest.mark.parametrize(
    ("unwrap", "value", "wrapped"),
    [
        ("always", "text", True),
        ("always", {"a": 1}, True),
        ("always", None, False),
        ("object", ["text"], False),
        ("object", {"a": 1}, True),
        ("never", {"a": 1}, False),
    ],
)
async def test_an_input_field_survives_the_workers_unwrapping(router, join, unwrap, value, wrapped):
    worker = await join(serves={"routes": [{"path": "/embed", "unwrap": unwrap}]})
    payload = {"input": value, "model": "any"}

    await router.call("/embed", payload)

    assert worker.envelopes()[0]["payload"] == ({"input": payload} if wrapped else payload)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"", 400),
        (b"[]", 400),
        (b'{}, "session_id": "someone else\'s"', 400),
        (b'{"max_tokens": nan}', 400),
        (b'{"a":' + b"[" * 100_000, 400),
        (b'{"a": "%s"}' % (b"x" * 2_000_000), 413),
    ],
    ids=range(6),
)
@pytest.mark.filterwarnings("ignore::ResourceWarning")
async def test_a_bad_body_is_refused_in_openais_shape(router, join, body, status):
    worker = await join()

    answered, reply = await router.call("/v1/completions", body)

    assert (answered, reply["error"]["type"]) == (status, "invalid_request_error")
    assert worker.bodies == []


async def test_a_websocket_try_is_told_to_use_http(router, http):
    with pytest.raises(aiohttp.WSServerHandshakeError) as refusal:
        await http.ws_connect(f"{router.url}/v1/responses")

    assert refusal.value.status == 426


async def test_a_fault_of_the_router_has_openais_shape(client, monkeypatch):
    monkeypatch.setattr(Fleet, "workers", lambda *_: 1 / 0)

    with pytest.raises(openai.InternalServerError) as failure:
        await client.models.list()

    assert failure.value.type == "server_error"


async def test_a_chunked_body_is_bounded_too(router):
    async def pieces():
        for _ in range(21):
            yield b" " * 100_000

    url = f"{router.url}/v1/completions"
    async with router.http.post(url, data=pieces(), headers=AUTHORIZED) as reply:
        assert reply.status == 413


async def test_refusals_are_retried_as_the_same_request(client, join):
    worker = await join(answers(429), answers(503))

    assert await complete(client.with_options(max_retries=0)) == "word"

    first, *others = [envelope["auth_data"]["request_idx"] for envelope in worker.envelopes()]
    assert others == [first, first]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/embeddings"])
async def test_a_pyworker_gets_the_usual_routes_with_a_fresh_ticket_for_each_attempt(router, path):
    async with StandInWorker(answers(429)) as worker:
        await router.report_pyworker(worker.url, version="0.2.0")

        assert (await router.call(path, {"model": "any"}))[0] == 200

    first, second = [envelope["auth_data"] for envelope in worker.envelopes()]
    assert first["reqnum"] < second["reqnum"]
    assert "team" not in first


async def test_a_pyworker_gets_no_final_attempt_because_it_reports_every_refusal(impatient):
    async with StandInWorker(answers(429, headers={"Retry-After": "30"})) as worker:
        await impatient.report_pyworker(worker.url)

        assert (await impatient.chat())[0] == 429

    assert len(worker.bodies) == 1


async def test_a_request_waits_for_a_worker_to_get_ready(client, join):
    waiting = asyncio.create_task(complete(client.with_options(max_retries=0)))
    await asyncio.sleep(0.3)
    await join()

    assert await waiting == "word"


async def test_at_the_deadline_the_caller_learns_why(impatient, join):
    await impatient.report("http://worker.invalid", error_msg="out of memory")
    status, reply = await impatient.call("/v1/completions", {})
    assert (status, "out of memory" in reply["error"]["message"]) == (503, True)

    await join(*[answers(429, {"error": "too busy"}, {"Retry-After": "7"})] * 20, to=impatient)
    url = f"{impatient.url}/v1/completions"
    async with impatient.http.post(url, json={}, headers=AUTHORIZED) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (429, "7")
        assert (await reply.json())["error"]["message"] == "too busy"


async def test_an_unreachable_or_busy_worker_is_passed_over(impatient, join):
    await impatient.report(f"http://{HOST}:{free_port()}", id=9)
    busy = await join(answers(429), to=impatient, cur_load=1)
    free = await join(to=impatient, cur_load=1e6)

    assert (await impatient.call("/v1/completions", {}))[0] == 200
    assert (len(busy.bodies), len(free.bodies)) == (1, 1)


async def test_replies_that_come_together_each_arrive_before_their_connection_closes(
    router, join, http
):
    all_came = asyncio.Event()

    async def echoes_when_all_came(request):
        number = request.query["number"]
        if len(worker.bodies) == 20:
            all_came.set()
        await all_came.wait()
        return web.json_response(int(number))

    async def ask(number):
        url, headers = f"{router.url}/v1/completions", AUTHORIZED | {"Connection": "close"}
        async with http.post(url, params={"number": number}, json={}, headers=headers) as reply:
            return await reply.json()

    worker = await join(*[echoes_when_all_came] * 20)

    assert await asyncio.gather(*map(ask, range(20))) == list(range(20))


async def test_a_burst_is_spread_over_the_workers(client, join):
    async def waits_for_all(_):
        await until(lambda: sum(len(worker.bodies) for worker in workers) == 10)
        return web.json_response({"choices": [{"message": {}}]})

    workers = [await join(*[waits_for_all] * 10) for _ in range(2)]

    await asyncio.gather(*(complete(client) for _ in range(10)))

    assert [len(worker.bodies) for worker in workers] == [5, 5]


async def test_the_gateway_calls_the_inner_address_with_a_ticket_for_the_public_one(router, client):
    async with StandInWorker() as worker:
        await router.report("http://public.invalid:1", {INNER_URL_HEADER: worker.url})

        assert await complete(client) == "word"

    assert worker.envelopes()[0]["auth_data"]["url"] == "http://public.invalid:1"


@pytest.mark.parametrize("failure", [hangs_up, answers(500), answers(502)])
async def test_a_request_that_may_have_started_is_never_repeated(client, join, failure):
    workers = [await join(failure), await join()]

    with pytest.raises(openai.InternalServerError):
        await complete(client)

    assert [len(worker.bodies) for worker in workers] == [1, 0]


@pytest.mark.parametrize(
    ("sent", "status", "error"),
    [
        (answers(400, {"error": {"message": "long", "code": "c"}}), 400, {"code": "c"}),
        (answers(404, {"object": "error", "message": "no model"}), 404, {"message": "no model"}),
        (answers(422, {"payload": "odd"}), 422, {"message": '{"payload": "odd"}'}),
        (answers(401), 502, {"code": "worker_failed"}),
    ],
)
async def test_a_workers_error_arrives_in_openais_shape(router, join, sent, status, error):
    await join(sent)

    answered, reply = await router.call("/v1/completions", {})

    assert answered == status
    assert reply["error"].items() >= error.items()


async def test_a_cut_stream_does_not_look_whole(client, join):
    await join(dies_mid_stream)
    stream = await client.chat.completions.create(**CHAT, stream=True)

    assert (await anext(stream)).choices[0].delta.content == "half"
    with pytest.raises(Exception, match=r"incomplete chunked read|Connection error"):
        await anext(stream)


@pytest.mark.parametrize("mid_stream", [False, True])
async def test_a_client_that_leaves_is_passed_on(client, join, mid_stream):
    abandoned = []

    async def never_ends(request):
        if mid_stream:
            await (await start_stream(request)).write(sse({"choices": []}))
        try:
            await asyncio.Event().wait()
        finally:
            abandoned.append(True)

    worker = await join(never_ends)
    call = asyncio.create_task(client.chat.completions.create(**CHAT, stream=True))
    await until(lambda: worker.bodies)
    if mid_stream:
        await anext(await call)
        await (await call).close()
    call.cancel()

    await until(lambda: abandoned)


async def test_a_large_reply_arrives_whole(router, join):
    content = {"data": ["x" * 1000] * 5000}

    async def large(_):
        return web.Response(text=json.dumps(content), content_type="application/json")

    await join(large, serves=serving("a", routes=["/v1/embeddings"]))

    assert await router.call("/v1/embeddings", {"input": "text"}) == (200, content)


async def test_a_client_that_stops_reading_is_dropped(impatient, join):
    sent_mb = []

    async def endless(request):
        stream, count = await start_stream(request), 0
        try:
            while True:
                await stream.write(b"x" * 1_000_000)
                count += 1
        finally:
            sent_mb.append(count)

    await join(endless, to=impatient)
    async with impatient.http.post(f"{impatient.url}/v1/completions", json={}, headers=AUTHORIZED):
        await until(lambda: sent_mb)

    assert sent_mb[0] < 100, "back-pressure did not reach the worker"


async def test_a_stopping_router_finishes_its_open_streams(state_dir, http, join):
    async def outlasts_the_listener(request):
        stream = await start_stream(request)
        await stream.write(b"first ")
        await until(lambda: not is_listening(stopping.port))
        await stream.write_eof(b"last")
        return stream

    async with Router(state_dir, http, DRAIN_SECONDS=60) as stopping:
        await join(outlasts_the_listener, to=stopping)
        reply = await http.post(f"{stopping.url}/v1/completions", json={}, headers=AUTHORIZED)

    assert await reply.read() == b"first last"
