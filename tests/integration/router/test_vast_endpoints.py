"""The gateway in front of an endpoint on Vast. Vast is a stand-in."""

import asyncio
import json
import sys
import time
from pathlib import Path

import openai
import pytest
from aiohttp import web

from tests.support.engine import READY_LINE, StandInEngine, sse, start_stream
from tests.support.router import (
    API_KEY,
    AUTHORIZED,
    Held,
    Router,
    answers,
    key_of,
    serving,
    write_teams,
)
from tests.support.router import StandInWorker as OwnWorker
from tests.support.vast import new_authority
from tests.support.vast_console import ACCOUNT_KEY
from tests.support.waiting import HOST, free_port, until
from workergate.vast.extensions import OFFER_PATH, WILL_RETRY_HEADER
from workergate_router.queueing import overflow
from workergate_router.targets import vast as target

PYWORKER = Path(__file__).parents[3] / "benchmarks/peer.py"
USAGE = {"usage": {"prompt_tokens": 7, "completion_tokens": 3}}


class RentedWorker(OwnWorker):
    """A stand-in that gives this offer, or without one answers as Vast's PyWorker does."""

    def __init__(self, script, offer):
        super().__init__(*script)
        self.offer = offer

    def routes(self):
        return [web.post(OFFER_PATH, self._offer), *super().routes()]

    async def _offer(self, _):
        return web.json_response(self.offer) if self.offer else web.Response(status=404)


@pytest.fixture
def vast(stand_in_vast, monkeypatch):
    monkeypatch.setattr(target, "_LOOK_UP_GAP_S", 0.1)
    monkeypatch.setattr(overflow, "OWN_WORKERS_FIRST_S", 0.5)
    stand_in_vast.endpoint = stand_in_vast.add_endpoint("chat")
    return stand_in_vast


@pytest.fixture
async def router(start_router, vast, state_dir):
    write_teams(state_dir, "red: {tokens_per_month: 20}")
    return await start_router(VAST_ENDPOINTS=" a = chat ", **vast.env)


def list_as_ready(vast, url):
    listed = vast.workers[vast.rent(vast.endpoint)["CONTAINER_ID"]]
    listed.url, listed.status = url, "IDLE"
    return listed


@pytest.fixture
async def rent(vast):
    workers = []

    async def start(*script, offer=serving("a")):  # noqa: B008 - it is never changed
        workers.append(worker := await RentedWorker(script, offer).__aenter__())
        worker.listed = list_as_ready(vast, worker.url)
        return worker

    yield start
    for worker in workers:
        await worker.__aexit__()


def indexes(vast):
    return {call.reply["request_idx"] for call in vast.asked("/route/") if call.reply}


async def test_a_job_waits_through_a_cold_start_and_its_result_outlives_the_worker(
    router, vast, rent
):
    job = await router.submit({"attempts": 1})
    await until(lambda: indexes(vast))
    assert (await router.until_job(job, "queued"))["starts"] == 0

    worker = await rent(answers(200, USAGE))
    await router.until_job(job, "succeeded")
    await worker.stop()

    assert await router.call("/v1/jobs/result", job) == (200, USAGE)
    assert (await router.usage())["default"] == [1, 7, 3]


async def test_one_request_stays_one_through_a_cold_start_and_vasts_faults(router, vast, rent):
    vast.fail("POST", "/route/", "busy", "down")
    answer = asyncio.create_task(router.chat(max_tokens=200))
    await until(lambda: indexes(vast))
    assert (await router.call("/fleet"))[1]["endpoints"][0] == {
        "name": "chat",
        "model": "a",
        "status": "no worker is ready",
        "waiting": 1,
        "running": 0,
    }
    vast.console.expire_key(vast.endpoint)
    vast.fail("GET", "/api/v0/endptjobs/", "busy")
    worker = await rent(answers(429), answers(429))

    assert (await answer)[0] == 200
    assert len(indexes(vast)) == 1
    assert {call.body["cost"] for call in vast.asked("/route/")} == {201}  # with its prompt
    assert [WILL_RETRY_HEADER in headers for headers in worker.headers] == [False, True, True]
    sent = repr([worker.bodies, [dict(headers) for headers in worker.headers]])
    assert not [key for key in (ACCOUNT_KEY, vast.endpoint["api_key"], API_KEY) if key in sent]


async def test_own_workers_come_first_and_usage_shows_who_served(router, vast, rent, join):
    own = await join(answers(200, USAGE), held := Held(USAGE), serves=serving("a", concurrency=1))
    await rent(answers(200, USAGE))
    await router.chat()
    first = asyncio.create_task(router.chat())
    await until(lambda: held.seen)
    assert not vast.asked("/route/")

    assert (await router.chat())[0] == 200
    held.finish()
    await first

    rows = (await router.call("/v1/usage"))[1]["data"]
    assert [(row["served_by"], row["output_tokens"]) for row in rows] == [("own", 6), ("vast", 3)]
    assert len(own.bodies) == 2
    table = (await router.command("usage")).stdout
    assert [line.split()[2:4] for line in table.splitlines()[3:5]] == [["own", "2"], ["vast", "1"]]


async def test_an_own_worker_that_frees_up_ends_the_wait_for_vast(router, vast, join):
    await join(held := Held(), serves=serving("a", concurrency=1))
    calls = [asyncio.create_task(router.chat()) for _ in range(2)]
    await until(lambda: indexes(vast))

    held.finish()

    assert [status for status, _ in await asyncio.gather(*calls)] == [200, 200]
    assert (await router.call("/fleet"))[1]["endpoints"][0]["waiting"] == 0


async def test_a_flood_does_not_take_another_teams_turn(router, vast, rent):
    flood = [asyncio.create_task(router.chat(n="flood")) for _ in range(40)]
    await until(lambda: len(indexes(vast)) == 40)
    late = asyncio.create_task(router.chat_as("blue", n="late"))
    await until(lambda: len(indexes(vast)) == 41)

    worker = await rent(*[held := Held()] * 41)
    await until(lambda: len(held.seen) == 41)
    held.finish(41)
    await asyncio.gather(late, *flood)

    tickets = {each["payload"]["n"]: each["auth_data"] for each in reversed(worker.envelopes())}
    assert tickets["late"]["team"] == "blue"
    assert held.seen.index("late") < 10
    assert {each["auth_data"]["request_idx"] for each in worker.envelopes()} == indexes(vast)
    assert len(indexes(vast)) == 41


async def test_a_lost_worker_that_vast_still_names_fails_no_request(router, vast, rent):
    list_as_ready(vast, f"http://127.0.0.1:{free_port()}")
    worker = await rent()

    assert [(await router.chat())[0] for _ in range(4)] == [200] * 4
    assert len(worker.bodies) == len(indexes(vast)) == 4


async def test_a_pyworker_gets_vasts_ticket_as_it_is_and_limits_hold(router, vast, rent):
    async def streams(request):
        stream = await start_stream(request)
        await stream.write(sse({"choices": [{"delta": {"content": "word"}}]}))
        await stream.write_eof(sse({"choices": []} | USAGE) + b"data: [DONE]\n\n")
        return stream

    worker = await rent(streams, streams, offer=None)

    for expected in (200, 200, 429):
        async with router.post({"stream": True, "max_tokens": 3}, headers=key_of("red")) as reply:
            assert (reply.status, b"prompt_tokens" in await reply.read()) == (expected, False)

    assert await router.usage() == {"red": [2, 14, 6]}
    assert worker.envelopes()[0]["auth_data"] == vast.asked("/route/")[0].reply


async def test_ask_reaches_vast_but_gets_none_of_its_tickets(router, rent):
    await rent()

    assert "url" not in await router.ticket()
    assert (await router.command("ask", "hello")).stdout == "word\n"


async def test_an_offer_cannot_ask_for_the_clients_key(router, rent):
    wanted = ["Authorization", "x-api-key", "COOKIE", "X-Language"]
    worker = await rent(offer=serving("a", each_route={"headers": wanted}))

    async with router.post({}, headers=dict.fromkeys(wanted[1:], API_KEY)) as reply:
        assert reply.status == 200

    assert [name for name, value in worker.headers[0].items() if API_KEY in value] == ["X-Language"]


@pytest.mark.parametrize(("offer", "reached"), [(serving("a"), 0), (None, 1)])
async def test_clients_reach_only_the_models_routes(router, vast, rent, offer, reached):
    worker = await rent(offer=offer)

    for path in (OFFER_PATH, "/session/create", "/pyworker/update", "/%2573ession/end", "/a%0Ab"):
        assert (await router.call(path, {}))[0] == 404, path
    assert not vast.asked("/route/")

    # A PyWorker does not say which routes it has.
    assert (await router.call("/generate/sync", {}))[0] == (200 if reached else 404)
    assert len(worker.bodies) == reached


async def test_a_pyworker_that_has_refused_is_left_alone_for_a_while(router, rent):
    await rent(answers(429), offer=None)
    began_at = time.monotonic()

    assert (await router.chat())[0] == 200
    assert time.monotonic() - began_at >= 2


async def test_an_error_that_comes_as_200_is_shown_and_the_key_is_read_again(router, vast, rent):
    vast.fail("POST", "/route/", *["refused"] * 99)
    await rent()

    answer = asyncio.create_task(router.chat())
    await until(lambda: len(vast.asked("/route/")) > 1)
    shown = repr((await router.call("/fleet"))[1]["problems"])
    vast.recover()

    assert "cannot accept" in shown
    assert vast.endpoint["api_key"] not in shown
    assert (await answer)[0] == 200
    assert len(vast.asked("/api/v0/endptjobs/")) > 1


async def test_a_stored_response_waits_until_its_busy_worker_takes_requests(router, vast, rent):
    busy = answers(429, {"cause": "queue_time"}, {"Retry-After": "60"})
    worker = await rent(answers(200, {"id": "resp_1"}), *[busy] * 9)
    await router.call("/v1/responses", {})
    await rent()

    answer = asyncio.create_task(router.call("/v1/responses", {"previous_response_id": "resp_1"}))
    await until(lambda: len(vast.asked("/route/")) > 5)
    answer.cancel()

    assert len(worker.bodies) == 2


async def test_a_stored_response_goes_on_at_its_worker(router, rent, join):
    workers = [await rent(answers(200, {"id": f"resp_{n}"})) for n in range(2)]
    first = (await router.call("/v1/responses", {}))[1]["id"]
    own = await join()

    for _ in range(3):
        assert (await router.call("/v1/responses", {"previous_response_id": first}))[0] == 200

    assert [len(worker.bodies) for worker in (*workers, own)] == [4, 0, 0]
    assert {each["auth_data"]["url"] for each in workers[0].envelopes()} == {workers[0].url}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"VAST_API_KEY": "not-the-accounts"}, "the API key is wrong; set VAST_API_KEY"),
        ({"VAST_ENDPOINTS": "a=typo"}, "there is no endpoint named 'typo'; there are: chat"),
        ({"VAST_AUTOSCALER_URL": "http://127.0.0.1:1"}, "no answer from http://127.0.0.1:1"),
    ],
)
async def test_only_the_operator_is_told_why_vast_cannot_be_asked(
    start_router, vast, state_dir, settings, cause
):
    write_teams(state_dir)
    usual = {"VAST_ENDPOINTS": "a=chat", "GATEWAY_RETRY_SECONDS": 0.2}
    router = await start_router(**vast.env | usual | settings)

    (status, told), (_, hidden) = await router.chat(), await router.chat_as("blue")

    assert (status, cause in told["error"]["message"]) == (503, True)
    assert hidden["error"]["message"].endswith("the router's log has the cause")
    assert cause in (await router.call("/fleet"))[1]["problems"][0]


async def test_a_request_fails_with_vasts_reason_before_its_client_gives_up(
    start_router, vast, monkeypatch
):
    monkeypatch.setattr(overflow, "_COLD_START_S", 0.5)
    router = await start_router(VAST_ENDPOINTS="a=chat", GATEWAY_RETRY_SECONDS=0, **vast.env)

    status, refusal = await router.chat()

    assert status == 503
    assert refusal["error"]["message"] == "Vast has no worker for a: no worker is ready"


async def test_a_stopping_router_answers_a_request_that_vasts_workers_refuse(
    vast, rent, state_dir, http
):
    worker = await rent(*[answers(429, {"cause": "queue_time"})] * 99)

    async with Router(state_dir, http, VAST_ENDPOINTS="a=chat", DRAIN_SECONDS=9, **vast.env) as up:
        answer = asyncio.create_task(up.chat())
        await until(lambda: worker.bodies)

    assert (await answer)[0] == 503


async def test_status_is_content_with_endpoints_alone(router):
    done = await router.command("status")

    assert (done.returncode, "its workers are on Vast" in done.stdout) == (0, True)


@pytest.fixture
async def rent_real(vast, make_worker):
    """Real workers that speak TLS, each in front of its own stand-in engine."""
    engines = []

    async def start(**settings):
        engines.append(engine := await StandInEngine().__aenter__())
        engine.model, count = "a", len(vast.ready())
        settings |= vast.rent(vast.endpoint) | {"USE_SSL": "true", "MODEL_NAME": "a"}
        worker = await make_worker(engine, vast, **settings).start()
        await until(lambda: len(vast.ready()) > count)
        return worker

    yield start
    for engine in engines:
        await engine.__aexit__()


async def test_a_real_worker_must_have_vasts_certificate_and_its_loss_goes_unseen(
    router, vast, rent_real
):
    workers = [await rent_real(), await rent_real()]
    vast.authority = new_authority()
    impostor = await rent_real()
    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=API_KEY) as client:
        assert [model.id async for model in client.models.list()] == ["a"]
        for _ in range(4):
            await client.completions.create(model="a", prompt="first", max_tokens=5)
        stream = await client.completions.create(
            model="a", prompt="held", max_tokens=8, stream=True, extra_body={"hold": "it"}
        )
        texts = [(await anext(stream)).choices[0].text]
        lost, kept = sorted(workers, key=lambda worker: not worker.engine.open)
        kept.engine.release("it")
        lost.kill()
        texts += [chunk.choices[0].text async for chunk in stream]

    assert "".join(texts).split() == ["word"] * 5
    assert json.loads(kept.engine.calls[-1].body)["prompt"] == "heldword"
    assert not impostor.engine.calls
    assert (await router.usage())["default"][0] == 5


async def test_vasts_own_pyworker_streams_through_the_gateway(router, vast, make_worker):
    async with StandInEngine() as engine:
        worker = make_worker(engine, vast, **vast.rent(vast.endpoint)).with_bare_score()
        worker.env |= {"PUBLIC_IPADDR": HOST, f"VAST_TCP_PORT_{worker.port}": worker.port}
        worker.spawn([sys.executable, str(PYWORKER)])
        worker.log(READY_LINE)
        async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=API_KEY) as client:
            stream = await client.completions.create(
                model="a", prompt="first", max_tokens=3, stream=True
            )
            texts = [chunk.choices[0].text async for chunk in stream]

        assert "".join(texts).split() == ["word"] * 3
        assert (await router.usage())["default"][::2] == [1, 3]
        assert (await router.call("/session/create", {}))[0] == 404


async def test_teams_take_turns_at_a_rented_worker_too(router, rent_real):
    worker = await rent_real(MAX_CONCURRENCY=1)

    def ask(team):
        payload = {"prompt": team, "max_tokens": 1, "hold": "all"}
        headers = AUTHORIZED if team == "default" else key_of(team)
        return asyncio.create_task(router.call("/v1/completions", payload, headers))

    calls = [ask("default") for _ in range(10)]
    await until(lambda: worker.control_plane.statuses[-1]["num_requests_working"] == 10)
    calls.append(ask("blue"))
    await until(lambda: worker.control_plane.statuses[-1]["num_requests_working"] == 11)
    worker.engine.release("all")

    assert {status for status, _ in await asyncio.gather(*calls)} == {200}
    assert worker.engine.prompts().index("blue") <= 2
