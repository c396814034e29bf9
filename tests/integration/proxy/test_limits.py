"""Each limit, with the proxy under a cap on its memory, and each test under one on its time."""

import asyncio
import base64
import contextlib
import gzip
import json
import resource

import pytest
from aiohttp import web

from tests.support.engine import start_stream
from tests.support.traffic import assert_books_balance
from tests.support.waiting import HOST, until

MB = 1_000_000
pytestmark = [pytest.mark.timeout(120), pytest.mark.processes]


def capped_proxy(worker, extra_mb):
    """An allocation beyond the cap fails, and the test with it."""
    proxy = worker.service("proxy")
    cap = proxy.memory_info().data + extra_mb * MB
    proxy.rlimit(resource.RLIMIT_DATA, (cap, cap))
    return proxy


def head(length, extra=""):
    headers = f"Host: x\r\n{extra}Content-Length: {length}\r\n"
    return f"POST /v1/completions HTTP/1.1\r\n{headers}\r\n".encode()


def request(worker, ticket=None, **payload):
    body = json.dumps({"auth_data": ticket or worker.ticket(), "payload": payload}).encode()
    return head(len(body)) + body


@pytest.fixture
async def send():
    """Opens a connection, writes the bytes, and returns its reader."""
    with contextlib.ExitStack() as opened:

        async def connect(worker, data):
            reader, writer = await asyncio.open_connection(HOST, worker.port)
            opened.callback(writer.transport.abort)
            writer.write(data)
            reader.writer = writer
            return reader

        yield connect


async def status_read(reader):
    return int((await reader.readuntil(b"\r\n\r\n")).split()[1])


async def test_a_body_over_the_limit_gets_413_whether_announced_or_chunked(worker, send, http):
    capped_proxy(worker, 160)

    async def endless():
        for _ in range(300):
            yield b" " * MB

    assert await status_read(await send(worker, head(100 * MB + 1))) == 413
    async with http.post(f"{worker.url}/v1/completions", data=endless()) as reply:
        assert reply.status == 413
    assert await worker.call(image="A" * 90 * MB) == 200


async def test_a_body_is_freed_as_soon_as_its_request_has_ended(worker, engine):
    capped_proxy(worker, 80)
    forged = worker.ticket() | {"signature": "AAAA"}

    for ticket, status in [(None, 200), (forged, 401), ({"url": 1}, 422)] * 8:
        assert await worker.call(ticket, image="A" * 15 * MB) == status
        engine.calls.clear()


async def test_chunked_bodies_and_expect_continue_are_served(worker, send, http):
    body = request(worker).partition(b"\r\n\r\n")[2]

    async def pieces():
        for byte in body:
            yield bytes([byte])

    async with http.post(f"{worker.url}/v1/completions", data=pieces()) as reply:
        assert reply.status == 200
    asking = await send(worker, head(len(body), "Expect: 100-continue\r\n"))
    assert await status_read(asking) == 100
    asking.writer.write(body)
    assert await status_read(asking) == 200


async def test_announced_bodies_cost_nothing_until_they_arrive(worker, send):
    capped_proxy(worker, 30)

    for _ in range(200):
        await send(worker, head(100 * MB) + b"{")

    assert await worker.call() == 200


async def test_strangers_cannot_hold_more_than_the_unverified_share(make_worker, send):
    worker = await make_worker(MAX_BODY_MB=10, MAX_UNVERIFIED_MB=20).start()
    capped_proxy(worker, 60)

    readers = [await send(worker, head(10 * MB) + b" " * 9 * MB) for _ in range(20)]
    answers = [asyncio.create_task(status_read(reader)) for reader in readers]

    await until(lambda: sum(answer.done() for answer in answers) >= 18)
    assert {answer.result() for answer in answers if not answer.cancel()} == {503}
    assert await worker.call() == 200


async def test_verified_bodies_past_the_buffer_get_503_and_are_booked(
    make_worker, engine, control_plane
):
    worker = await make_worker(MAX_BODY_MB=10, MAX_BUFFERED_MB=30).start()
    capped_proxy(worker, 60)
    large = {"image": "A" * 9 * MB, "hold": "large"}
    held = [worker.call_in_background(**large) for _ in range(2)]
    await until(lambda: engine.open == 2)

    assert await worker.call(refused := worker.ticket(), **large) == 503
    assert await worker.call() == 200
    assert (await control_plane.deletion_of(refused))["status"] == "Rejected"
    engine.release("large")
    assert await asyncio.gather(*held) == [200, 200]
    assert await worker.call(**large) == 200


async def test_huge_tickets_deep_nesting_and_countless_fields_are_refused_cheaply(worker, send):
    capped_proxy(worker, 100)
    deep = b'{"payload":{"a":' + b"[" * MB + b"]" * MB + b"}}"
    wide = b'{"auth_data":%b,"payload":{%b}}' % (
        json.dumps(worker.ticket() | {"signature": "AAAA"}).encode(),
        b",".join(b'"%x":0' % n for n in range(3 * MB)),
    )

    assert await worker.call(worker.ticket(padding="x" * 9000)) == 422
    assert await status_read(await send(worker, head(len(deep)) + deep)) == 422
    assert await status_read(await send(worker, head(len(wide)) + wide)) == 401


async def test_dawdling_clients_are_dropped_but_a_slow_engine_is_not(make_worker, engine, send):
    worker = await make_worker(HEADER_SECONDS=1, IDLE_SECONDS=2, BODY_SECONDS=1).start()
    capped_proxy(worker, 30)
    slow_job = await send(worker, request(worker, hold="slow"))
    silent = await send(worker, b"")
    half_a_head = await send(worker, b"POST /v1/completions HTTP/1.1\r\nHo")
    half_a_body = await send(worker, head(100) + b"{")
    idle = await send(worker, request(worker))

    assert await silent.read() == await half_a_head.read() == b""
    assert await status_read(half_a_body) == 408
    assert (await idle.read()).startswith(b"HTTP/1.1 200")
    engine.release("slow")
    assert await status_read(slow_job) == 200
    assert "Traceback" not in worker.output()


async def test_a_huge_reply_waits_for_its_client_and_one_that_never_reads_is_dropped(
    make_worker, engine, control_plane, send
):
    worker = await make_worker(SEND_SECONDS=3).start()
    capped_proxy(worker, 50)

    async def huge(request):
        stream = await start_stream(request)
        for _ in range(300):
            await stream.write(bytes(MB))
        return stream

    engine.handlers["huge"], unread = huge, worker.ticket()
    await send(worker, request(worker, unread, handler="huge"))
    size = 0
    async with worker.post(handler="huge") as reply:
        while piece := await reply.content.read(MB):
            size += len(piece)
            await asyncio.sleep(0.001)

    assert size == 300 * MB
    assert (await control_plane.deletion_of(unread))["status"] == "Cancelled"
    await until(lambda: engine.open == 0)


async def test_a_client_that_reads_nothing_does_not_keep_a_finished_engine(
    make_worker, engine, send, state_dir
):
    (state_dir / "hooks.py").write_text("def same(reply, payload, settings): return reply")
    profile = state_dir / "whole.yaml"
    profile.write_text("extends: vllm\nroutes: {/v1/completions: {response: 'hooks:same'}}")
    worker = await make_worker(ENGINE_PROFILE=profile, MAX_CONCURRENCY=1, SEND_SECONDS=1000).start()

    async def picture(_):
        return web.Response(body=bytes(30 * MB))

    engine.handlers["picture"] = picture
    await send(worker, request(worker, handler="picture"))
    await until(lambda: engine.calls)

    assert await worker.call() == 200


async def test_connections_past_the_limit_are_told_so(make_worker, send):
    worker = await make_worker(MAX_CONNECTIONS=5, HEADER_SECONDS=100).start()
    capped_proxy(worker, 30)
    holders = [await send(worker, b"GET /ping HTTP/1.1\r\nHost: x\r\n\r\n") for _ in range(5)]
    assert [await status_read(holder) for holder in holders] == [200] * 5

    async with worker.post() as reply:
        assert (reply.status, (await reply.json())["cause"]) == (503, "too_many_connections")
    async with worker.http.get(f"{worker.url}/ping", headers={"Connection": "close"}) as reply:
        assert reply.status == 200
    holders[0].writer.close()

    async def served():
        return await worker.call() == 200

    await until(served)


async def test_two_thousand_streams_take_under_fifty_kilobytes_each(
    worker, engine, control_plane, send
):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    proxy = capped_proxy(worker, 100)
    before = proxy.memory_info().rss

    streams = [await send(worker, request(worker, stream=True, hold="all")) for _ in range(2000)]
    for stream in streams:
        await stream.readuntil(b"word")
    each = (proxy.memory_info().rss - before) / 2000
    print(f"{each:.0f} bytes a stream")
    assert (engine.open, each < 50_000) == (2000, True)
    engine.release("all")

    for stream in streams:
        await stream.readuntil(b"data: [DONE]\n\n")
    await until(lambda: len(control_plane.deletions) == 2000)
    assert {deletion["status"] for deletion in control_plane.deletions} == {"Success"}


@pytest.mark.parametrize(
    ("limit", "away"),
    [
        ("MAX_HELD_REQUESTS", "redis-server"),
        ("MAX_BACKLOG_REQUESTS", "reporter"),
        ("MAX_BACKLOG_REQUESTS", None),
    ],
)
async def test_full_books_refuse_work_instead_of_forgetting_it(
    make_worker, control_plane, limit, away
):
    worker = await make_worker(**{limit: 30}).start()
    capped_proxy(worker, 30)
    served = []

    async def answered(wanted):
        async with worker.post(ticket := worker.ticket()) as reply:
            served.extend([ticket] * (reply.status == 200))
            return reply.status == wanted and await reply.json()

    if away:
        worker.service(away).suspend()
    else:
        control_plane.fault = "down"
    assert (await until(lambda: answered(503)))["cause"] == "books_full"
    assert len(served) >= 30
    control_plane.fault = None
    if away:
        worker.service(away).resume()

    await until(lambda: answered(200))
    await assert_books_balance(worker, served)


async def test_a_packed_body_is_taken_and_its_limit_is_on_what_it_unpacks_to(
    make_worker, engine, http
):
    worker = await make_worker(MAX_BODY_MB=5).start()
    capped_proxy(worker, 40)
    body = json.dumps({"auth_data": worker.ticket(), "payload": {"prompt": "a" * MB}}).encode()

    for encoding, data, status in (
        ("GZIP", gzip.compress(body), 200),
        ("identity", body, 200),
        ("gzip", gzip.compress(bytes(200 * MB), 1), 413),
        ("gzip", gzip.compress(body)[:-9], 422),
        ("gzip", body, 422),
        ("br", body, 415),
    ):
        headers = {"Content-Encoding": encoding}
        async with http.post(f"{worker.url}/v1/completions", data=data, headers=headers) as reply:
            assert reply.status == status, encoding
    assert engine.prompts() == ["a" * MB] * 2


async def test_decoded_uploads_count_toward_the_buffer(make_worker, engine):
    route = "/v1/audio/transcriptions"
    limits = {"MAX_BODY_MB": 20, "MAX_UNVERIFIED_MB": 20, "MAX_BUFFERED_MB": 100}
    worker = await make_worker(OPENAI_ROUTES=route, MAX_CONCURRENCY=1, **limits).start()
    engine.token_s, proxy = 1000, worker.service("proxy")
    before, file = proxy.memory_info().rss, base64.b64encode(bytes(9 * MB)).decode()

    calls = []
    for _ in range(12):
        calls.append(worker.call_in_background(route=route, file=file))
        await until(
            lambda: (
                calls[-1].done() or worker.control_plane.last["num_requests_working"] == len(calls)
            )
        )

    assert {call.result() for call in calls if call.done()} == {503}
    assert 6 <= sum(not call.done() for call in calls) <= 8
    assert proxy.memory_info().rss - before < 130 * MB
