"""A worker tells a stand-in router what teams have used through tickets from /route/, and jobs."""

import asyncio
import time

import pytest
from aiohttp import web

from tests.support import jobs
from tests.support.engine import sse, start_stream
from tests.support.waiting import until
from workergate.vast.usage import day_of

USAGE = {"prompt_tokens": 31, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 8}}
COUNTS = "requests", "input_tokens", "cached_tokens", "output_tokens"


@pytest.fixture
def router(control_plane, engine):
    async def counted(_):
        return web.json_response({"choices": [], "usage": USAGE})

    async def uncounted(request):
        stream = await start_stream(request)
        await stream.write_eof(3 * sse({"choices": [{"text": "a"}]}) + b"data: [DONE]\n\n")
        return stream

    async def failing(request):
        return web.json_response({"error": "no"}, status=(await request.json())["status"])

    engine.handlers |= {"counted": counted, "uncounted": uncounted, "failing": failing}
    return control_plane.pose_as_router()


def ticket_of(worker, team, **fields):
    return worker.ticket(full=True, team=team, **fields)


def gateway_ticket(worker, team):
    signed = worker.control_plane.sign({"gateway": True, "url": worker.url})
    return worker.ticket(gateway=True, team=team) | {"signature": signed}


async def rows_with(router, team):
    def found():
        rows = {row["key"]: row for row in router.last.get("usage", {}).get("rows", ())}
        return team in rows and rows

    return await until(found, what=f"{team} is billed")


def counts_of(rows):
    return {team: tuple(row[name] for name in COUNTS) for team, row in rows.items()}


@pytest.mark.parametrize("mode", ["measured", "requested"])
async def test_a_team_is_billed_for_the_work_that_the_gateway_does_not_see(
    make_worker, router, engine, mode
):
    worker = make_worker(score=1000, WORKLOAD_MODE=mode, MAX_CONCURRENCY=4)
    if mode == "measured":
        worker.store_costs(prompt_token=0.0, tokens_per_byte=0.25)
    await worker.start()
    await until(lambda: router.last.get("serves", {}).get("models"))
    assert router.last["serves"]["reports_usage"]
    assert router.last["serves"]["concurrency"] == 4
    assert "usage" not in router.last

    await worker.call(ticket_of(worker, "guessed"), handler="uncounted", prompt="a" * 398)
    await worker.call(ticket_of(worker, "counted"), handler="counted", model="my own words")
    assert await worker.call(gateway_ticket(worker, "by-gateway"), handler="counted") == 200
    for status in (400, 429, 503, 500):
        await worker.call(ticket_of(worker, str(status)), handler="failing", status=status)
    async with worker.post(ticket_of(worker, "left"), stream=True, hold="x", prompt="aa") as reply:
        await reply.content.readline()
    await until(lambda: not engine.open)
    opener = ticket_of(worker, "in-session")
    async with worker.post(opener, "/session/create") as reply:
        session_id = (await reply.json())["session_id"]
    for _ in range(2):
        await worker.call(opener, session_id=session_id, handler="counted")
        ticket = gateway_ticket(worker, "job")
        claim = await jobs.submit(worker, {"key": "once"}, ticket, handler="counted")
    await jobs.until_job(worker, claim, "succeeded")
    engine.token_s, began = 0.001, time.monotonic()
    await worker.call(ticket_of(worker, "timed"), max_tokens=200, prompt="a" * 40)
    took_s = time.monotonic() - began

    rows = await rows_with(router, "timed")
    assert counts_of(rows) == {
        "guessed": (1, 100, 0, 3),
        "counted": (1, 31, 8, 5),
        "left": (1, 1, 0, 1),
        "in-session": (2, 62, 16, 10),
        "job": (1, 31, 8, 5),
        "timed": (1, 1, 0, 200),
    }
    assert {row["model"] for row in rows.values()} == {"stand-in"}
    assert rows["timed"]["day"] in (day_of(time.time() - 60), day_of(time.time()))
    if mode == "measured":
        assert rows["timed"]["engine_seconds"] == pytest.approx(200 / 1000)
    else:
        assert 0.19 / 4 <= rows["timed"]["engine_seconds"] <= took_s / 4


@pytest.mark.parametrize("handler", ["in_pieces", "at_once"])
async def test_a_stream_is_billed_by_counts_that_only_a_client_who_asks_sees(
    make_worker, router, engine, handler
):
    text, usage, end = sse({"choices": [{"text": "a"}]}), sse({"usage": USAGE}), b"data: [DONE]"
    asked = []

    async def answer(request):
        asked.append("stream_options" in await request.json())
        events = text + usage * asked[-1] + end
        if handler == "at_once":
            return web.Response(body=events, content_type="text/event-stream")
        stream = await start_stream(request)
        await stream.write(events[:-30])
        await asyncio.sleep(0.05)
        await stream.write_eof(events[-30:])
        return stream

    async def read(ticket, **more):
        async with worker.post(ticket, handler=handler, stream=True, **more) as reply:
            return await reply.read()

    engine.handlers[handler] = answer
    worker = await make_worker().start()

    assert await read(gateway_ticket(worker, "by-gateway")) == text + end
    assert await read(ticket_of(worker, "silent")) == text + end
    options = {"include_usage": True}
    assert await read(ticket_of(worker, "asks"), stream_options=options) == text + usage + end
    claim = await jobs.submit(worker, None, ticket_of(worker, "job"), handler=handler, stream=True)
    await jobs.until_job(worker, claim, "succeeded")

    async with worker.http.post(f"{worker.url}/jobs/result", json=claim) as stored:
        assert await stored.read() == text + end
    assert asked == [False, True, True, True]
    billed = counts_of(await rows_with(router, "job"))
    assert billed == dict.fromkeys(("silent", "asks", "job"), (1, 31, 8, 5))


async def test_a_team_with_a_rate_limit_gets_requests_but_no_session(make_worker, router):
    worker = await make_worker().start()
    ticket = ticket_of(worker, "red", limited=True)

    async with worker.post(ticket, "/session/create") as reply:
        assert reply.status == 403
        assert "rate limit cannot open sessions" in (await reply.json())["error"]
    assert await worker.call(ticket | {"limited": False}, route="/session/create") == 401
    assert await worker.call(ticket) == 200


async def test_a_team_with_a_rate_limit_cannot_save_tickets_up(make_worker, router):
    router.bulletin = {"reqnum": 100_000_000}
    worker = await make_worker().start()

    assert await worker.call(ticket_of(worker, "red", limited=True, reqnum=39_000_000)) == 401
    assert await worker.call(ticket_of(worker, "blue", reqnum=39_000_001)) == 200
    assert await worker.call(ticket_of(worker, "red", limited=True, reqnum=41_000_000)) == 200


async def test_a_team_that_a_client_adds_to_a_ticket_of_vast_is_not_billed(worker, control_plane):
    await worker.call(ticket := worker.ticket(team="made-up"))
    await control_plane.deletion_of(ticket)

    control_plane.pose_as_router()
    await worker.call()
    await until(lambda: "serves" in control_plane.last)

    assert not any("usage" in status for status in control_plane.statuses)


@pytest.mark.processes
async def test_totals_and_a_queued_jobs_team_survive_crashes(make_worker, router, engine):
    worker = await make_worker(**jobs.SERIAL).start()
    await worker.call(ticket_of(worker, "before"), handler="counted")
    await rows_with(router, "before")
    source = router.last["usage"]["source"]
    worker.call_in_background(gateway_ticket(worker, "blocker"), hold="slot")
    await until(lambda: engine.open)
    await jobs.submit(worker, None, gateway_ticket(worker, "job"), handler="counted")

    worker.service("reporter").kill()
    await worker.restart_proxy()

    rows = await rows_with(router, "job")
    assert counts_of(rows) == {"before": (1, 31, 8, 5), "job": (1, 31, 8, 5)}
    assert router.last["usage"]["source"] == source
