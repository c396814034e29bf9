import asyncio
import contextlib
import email
import json

import aiohttp
import pytest
from aiohttp import web

from tests.support.engine import StandInEngine, start_stream
from tests.support.traffic import status_of
from tests.support.waiting import HOST, until


async def test_only_the_payload_reaches_the_engine_and_byte_for_byte(make_worker, http):
    async with StandInEngine(key="engine-key") as engine:
        worker = await make_worker(engine=engine, ENGINE_API_KEY="engine-key").start()
        payload = (
            b'{ "prompt":"caf\\u00e9 \xc3\xa9",\n"temperature":1.50, "seed":123456789012345678901,'
            b' "logit_bias":{"5":-Infinity}, "p":NaN, "stop":"\\ud83d" }'
        )
        body = b'{"payload":%b,"auth_data":%b}' % (payload, json.dumps(worker.ticket()).encode())
        headers = {"Authorization": "Bearer client-key", "Cookie": "a=b"}

        async with http.post(
            f"{worker.url}/v1/completions?api_key=k", data=body, headers=headers
        ) as reply:
            assert reply.status == 200

    (call,) = engine.calls
    assert (call.path, call.body) == ("/v1/completions", payload)
    assert set(call.headers) == {
        "Host",
        "Accept",
        "Authorization",
        "Content-Type",
        "Content-Length",
    }
    assert call.headers["Authorization"] == "Bearer engine-key"


async def test_the_query_and_a_routes_own_headers_reach_the_engine(
    make_worker, engine, http, tmp_path
):
    profile = tmp_path / "mine.yaml"
    profile.write_text("extends: vllm\nroutes: {/v1/completions: {headers: [x-language, accept]}}")
    worker = await make_worker(ENGINE_PROFILE=profile).start()
    body = {"auth_data": worker.ticket(), "payload": {}}
    headers = {"X-Language": "de", "X-Other": "1"}

    async with http.post(f"{worker.url}/v1/completions?to=a%20b", json=body, headers=headers):
        (call,) = engine.calls

    assert (call.path, call.headers["X-Language"]) == ("/v1/completions?to=a%20b", "de")
    assert "X-Other" not in call.headers


@pytest.mark.processes
async def test_a_worker_takes_no_work_while_its_engine_takes_no_connection(
    worker, engine, control_plane
):
    worker.service("bencher").suspend()  # so that only the proxy can notice
    await engine.stop()

    assert await worker.call(ticket := worker.ticket()) == 503
    assert (await control_plane.deletion_of(ticket))["status"] == "Rejected"
    await until(lambda: not control_plane.is_ready())

    await engine.start()
    await until(control_plane.is_ready)
    assert await worker.call() == 200


async def test_a_request_that_brings_its_engine_down_is_not_offered_again(worker, engine):
    async def dies(request):
        await engine.stop_listening()
        request.transport.abort()
        return web.Response()

    engine.handlers["dies"] = dies
    assert await worker.call() == 200  # leaves a kept connection

    assert await worker.call(handler="dies") == 502


async def test_a_stream_arrives_while_it_is_being_made(worker, engine, control_plane):
    ticket = worker.ticket()
    async with worker.post(ticket, stream=True, hold="rest", max_tokens=70) as reply:
        assert reply.content_type == "text/event-stream"
        assert b"word" in await reply.content.readline()
        await until(lambda: control_plane.last["cur_load"] == 70)
        assert control_plane.last["working_request_idxs"] == [ticket["request_idx"]]
        engine.release("rest")
        assert (await reply.read()).endswith(b"data: [DONE]\n\n")

    done = await control_plane.deletion_of(ticket)
    assert done["status"] == "Success"
    assert 0 < done["entered_queue_at"] <= done["work_started_at"] < done["work_completed_at"]


async def test_the_engines_errors_pass_through_and_are_booked_by_whose_fault(
    worker, engine, control_plane
):
    for status, booked in ((400, "Success"), (429, "Rejected"), (503, "Error")):

        async def fail(_, status=status):
            headers = [("Content-Type", "text/x-why"), ("X-Tag", "a"), ("X-Tag", "b")]
            headers += [("Connection", "x-hop"), ("X-Hop", "1"), ("Keep-Alive", "timeout=5")]
            return web.Response(status=status, body=b"why", headers=headers)

        engine.handlers["fail"], ticket = fail, worker.ticket()
        async with worker.post(ticket, handler="fail") as reply:
            assert (reply.status, reply.content_type, await reply.read()) == (
                status,
                "text/x-why",
                b"why",
            )
            assert reply.headers.getall("X-Tag") == ["a", "b"]
            assert not {"X-Hop", "Keep-Alive"} & set(reply.headers)
        assert (await control_plane.deletion_of(ticket))["status"] == booked
    await until(lambda: control_plane.total("new_load") == 10)
    assert (control_plane.total("cur_perf"), control_plane.total("rej_load")) == (0, 10)


async def test_a_serial_engine_is_served_in_arrival_order_without_those_who_left(
    make_worker, engine, control_plane
):
    worker = await make_worker(MAX_CONCURRENCY=1).start()
    tickets, calls = [worker.ticket() for _ in range(4)], []
    for n, ticket in enumerate(tickets):
        calls.append(worker.call_in_background(ticket, prompt=n, hold="all"))
        await until(lambda: control_plane.last["num_requests_working"] == len(calls))

    calls[2].cancel()
    assert (await control_plane.deletion_of(tickets[2]))["work_started_at"] == 0
    calls[0].cancel()
    await until(lambda: engine.calls[0].abandoned)
    engine.release("all")

    assert [await calls[1], await calls[3]] == [200, 200]
    assert engine.prompts() == [0, 1, 3]
    booked = [(await control_plane.deletion_of(ticket))["status"] for ticket in tickets]
    assert booked == ["Cancelled", "Success", "Cancelled", "Success"]


async def test_a_reply_that_the_engine_broke_off_never_looks_whole(worker, engine, control_plane):
    seen = asyncio.Event()

    async def die(request):
        stream = await start_stream(request)
        await stream.write(b"data: {}\n\n")
        await seen.wait()
        request.transport.abort()
        return stream

    engine.handlers["die"] = die
    for version in (aiohttp.HttpVersion11, aiohttp.HttpVersion10):
        seen.clear()
        ticket = worker.ticket()
        body = json.dumps({"auth_data": ticket, "payload": {"handler": "die"}}).encode()
        reader, writer = await asyncio.open_connection(HOST, worker.port)
        head = b"POST /v1/completions HTTP/1.%d\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
        writer.write(head % (version.minor, len(body)) + body)
        await reader.readuntil(b"data: {}\n\n")
        seen.set()
        if version == aiohttp.HttpVersion11:
            assert await reader.read() == b"\r\n"  # and no last chunk
        else:
            with pytest.raises(ConnectionResetError):
                await reader.read()
        writer.close()
        assert (await control_plane.deletion_of(ticket))["status"] == "Error"


async def test_a_client_that_hangs_up_after_the_last_event_was_served(
    worker, engine, control_plane
):
    async def linger(request):
        await (await start_stream(request)).write(b"data: [DONE]\n\n")
        await asyncio.Future()

    engine.handlers["linger"], ticket = linger, worker.ticket()
    async with worker.post(ticket, handler="linger") as reply:
        await reply.content.readline()

    assert (await control_plane.deletion_of(ticket))["status"] == "Success"


async def test_overload_gets_429_and_is_booked_as_rejected(make_worker, engine, control_plane):
    worker = await make_worker(score=10, MAX_QUEUE_TIME=5).start()
    worker.call_in_background(max_tokens=120, hold="first")
    await until(lambda: engine.open)

    ticket = worker.ticket()
    async with worker.post(ticket, max_tokens=33) as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (429, "7")

    assert (await control_plane.deletion_of(ticket))["status"] == "Rejected"
    await until(lambda: control_plane.total("rej_load") == 33)


async def test_engine_pressure_sheds_load_until_it_passes(make_worker, engine):
    worker = await make_worker(KV_CEILING=0.9).start()
    worker.call_in_background(hold="busy")

    for kv_usage, status in ((0.99, 429), (0.5, 200)):
        engine.gauges["vllm:kv_cache_usage_perc"] = kv_usage

        async def answers(status=status):
            return await worker.call() == status

        await until(answers)

    async def counted():
        return (await status_of(worker))["refusals"]

    assert set(await until(counted)) == {"kv_cache"}


async def test_bad_requests_are_told_why_and_touch_no_account(worker, engine, control_plane, http):
    forged = {"auth_data": worker.ticket() | {"signature": "AAAA"}, "payload": {"max_tokens": 9000}}
    for method, path, body, status, words in (
        ("POST", "/v1/completions", {"payload": 1}, 422, "auth_data: missing"),
        ("POST", "/v1/completions", forged, 401, "signature"),
        ("GET", "/v1/completions", None, 405, "takes POST"),
        ("POST", "/v2/nothing", {}, 404, "/v1/chat/completions"),
    ):
        async with http.request(method, worker.url + path, json=body) as reply:
            assert reply.status == status
            assert words in (await reply.json())["error"]
    reader, writer = await asyncio.open_connection(HOST, worker.port)
    writer.write(b"POST /v1/completions HTTP/1.1\r\nContent-Length: secret\r\n\r\n")
    assert b" 400 " in await reader.readline()
    writer.close()

    ticket = worker.ticket()
    assert await worker.call(ticket) == 200
    await control_plane.deletion_of(ticket)
    await until(lambda: control_plane.total("new_load") == 10)
    assert (len(control_plane.deletions), control_plane.total("rej_load"), len(engine.calls)) == (
        1,
        0,
        1,
    )
    assert "Traceback" not in worker.output()
    assert "secret" not in worker.output()


async def test_a_new_signing_key_is_fetched_but_forgeries_cannot_make_that_often(
    worker, control_plane
):
    fetches = control_plane.key_fetches
    control_plane.key_name = "second"

    assert await worker.call() == 200
    forged = [worker.call(worker.ticket() | {"signature": "AAAA"}) for _ in range(50)]

    assert set(await asyncio.gather(*forged)) == {401}
    assert control_plane.key_fetches - fetches <= 2


async def test_unsecured_needs_no_ticket_and_no_key(make_worker, control_plane, http):
    worker = await make_worker(UNSECURED="true").start()

    async with http.post(
        f"{worker.url}/v1/completions", json={"payload": {"max_tokens": 7}}
    ) as reply:
        assert reply.status == 200

    await until(lambda: control_plane.total("cur_perf") == 7)
    assert (control_plane.key_fetches, control_plane.deletions) == (0, [])


@pytest.mark.parametrize(
    ("version", "asked", "told", "stays_open"),
    [
        ("1.1", "", None, True),
        ("1.1", "close", "close", False),
        ("1.0", "", None, False),
        ("1.0", "keep-alive", "keep-alive", True),
    ],
)
async def test_a_whole_reply_keeps_the_connection_as_the_client_asks(
    worker, engine, version, asked, told, stays_open
):
    async def empty(_):
        return web.Response(status=204)

    async def cookies(_):
        headers = [("Set-Cookie", "a=1"), ("Set-Cookie", "b=2"), ("x-request-id", "the-engines")]
        return web.Response(body=b"whole", headers=headers)

    async def exchange(handler):
        body = json.dumps({"auth_data": worker.ticket(), "payload": {"handler": handler}})
        lines = [f"POST /v1/completions HTTP/{version}", "Host: worker", "X-Request-Id: mine"]
        lines += [f"Connection: {asked}"] * bool(asked) + [f"Content-Length: {len(body)}", "", body]
        writer.write("\r\n".join(lines).encode())
        first, _, rest = (await reader.readuntil(b"\r\n\r\n")).partition(b"\r\n")
        return first.decode(), email.message_from_bytes(rest)

    engine.handlers |= {"empty": empty, "cookies": cookies}
    reader, writer = await asyncio.open_connection(HOST, worker.port)
    with contextlib.closing(writer):
        first, headers = await exchange("cookies")
        assert (first, headers["Connection"]) == (f"HTTP/{version} 200 OK", told)
        assert headers.get_all("Set-Cookie") == ["a=1", "b=2"]
        assert headers.get_all("X-Request-Id") == ["mine"]
        assert headers.get_all("Content-Length") == ["5"]
        assert await reader.readexactly(5) == b"whole"
        if stays_open:
            first, headers = await exchange("empty")
            assert (first, headers["Content-Length"]) == (f"HTTP/{version} 204 No Content", None)
        else:
            assert await asyncio.wait_for(reader.read(), 10) == b""
