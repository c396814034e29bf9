"""Usage that can be billed, in a real Redis. Workers are stand-ins."""

import asyncio
import json
import logging
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
from redis.asyncio import Redis

from tests.support.engine import sse, start_stream
from tests.support.router import Held, Router, answers, key_of, serving, write_teams
from tests.support.waiting import free_port, is_listening, until
from workergate.vast.usage import day_of

SAMPLES = Path(__file__).parents[2] / "samples/router"
CHAT = "/v1/chat/completions"
USAGE = {
    "usage": {
        "prompt_tokens": 1000,
        "prompt_tokens_details": {"cached_tokens": 600},
        "completion_tokens": 30,
    }
}


@pytest.fixture(autouse=True)
def teams(state_dir):
    write_teams(state_dir, "red: {tokens_per_month: 2500, requests_per_minute: 100}")


async def test_a_row_has_the_engines_counts_and_their_price(router, join):
    async def takes_its_time(request):
        await asyncio.sleep(0.02)
        return await answers(200, USAGE)(request)

    prices = {"prompt_token_s": 0.00001, "answer_token_s": 0.0001}
    await join(takes_its_time, takes_its_time, answers(400), serves=serving("a", prices=prices))

    for _ in range(3):
        await router.chat_as("blue", model="any text")

    counts = {"requests": 2, "input_tokens": 2000, "cached_tokens": 1200, "output_tokens": 60}
    row = {"day": day_of(time.time()), "key": "blue", "model": "a", "engine_seconds": 0.014}
    assert (await router.call("/v1/usage"))[1]["data"] == [row | counts | {"served_by": "own"}]


async def test_a_request_whose_client_leaves_is_charged_for_its_time(router, join):
    prices = {"prompt_token_s": 0, "answer_token_s": 0.001}
    await join(held := Held(), serves=serving("a", prices=prices, concurrency=2))
    leaving = asyncio.create_task(router.chat())
    await until(lambda: held.seen)
    await asyncio.sleep(0.2)
    leaving.cancel()

    await until(router.usage)

    assert (await router.call("/v1/usage"))[1]["data"][0]["engine_seconds"] >= 0.1


async def test_many_reads_at_once_do_not_look_like_a_lost_redis(router, join):
    await join()
    continued = {"previous_response_id": "unknown"}
    calls = [router.call("/v1/usage") for _ in range(150)]
    calls += [router.call("/v1/responses", continued) for _ in range(150)]

    assert {status for status, _ in await asyncio.gather(*calls)} == {200}


async def test_a_team_sees_only_its_own(router, join):
    await join(*[answers(200, USAGE)] * 2)
    for team in ("red", "blue"):
        await router.chat_as(team)

    async with router.http.get(f"{router.url}/metrics", headers=key_of("red")) as reply:
        samples = [line for line in (await reply.text()).splitlines() if line[0] != "#"]

    assert (await router.usage()).keys() == {"red", "blue"}
    assert await router.usage(key_of("red")) == {"red": [1, 1000, 30]}
    assert samples
    assert all('key="red"' in line for line in samples)


@pytest.mark.parametrize("asks", [False, True])
async def test_a_stream_is_counted_by_the_engine_and_shows_usage_only_if_asked(router, join, asks):
    async def streams(request):
        options = (await request.json())["payload"].get("stream_options")
        usage = sse({"choices": [], **USAGE}) if options == {"include_usage": True} else b""
        stream = await start_stream(request)
        for piece in (word, usage[:20], usage[20:] + b"data: [DONE]\n\n"):
            await stream.write(piece)
            await asyncio.sleep(0.01)
        return stream

    word = sse({"choices": [{"delta": {"content": "word"}}]})
    await join(streams, serves=serving("a", each_route={"stream_usage": True}))

    async with router.post({"stream": True, "stream_options": {"include_usage": asks}}) as reply:
        body = await reply.read()

    assert body == word + sse({"choices": [], **USAGE}) * asks + b"data: [DONE]\n\n"
    assert await router.usage() == {"default": [1, 1000, 30]}


@pytest.mark.core
async def test_a_workers_totals_count_once_at_any_router(start_router, redis_url):
    routers = [await start_router(REDIS_URL=redis_url) for _ in range(2)]
    row = {"day": day_of(time.time()), "key": "red", "model": "", "output_tokens": 2400}

    for source, requests in (("boot", 1), ("boot", 3), ("boot", 2), ("next boot", 1)):
        rows = [row | {"requests": requests}, row | {"day": "never"}, row | {"key": "a b"}]
        for router in routers:
            await router.report("http://worker.invalid", usage={"source": source, "rows": rows})
            await router.usage()

    assert await routers[0].usage() == {"red": [4, 0, 4800]}
    assert (await routers[1].chat_as("red"))[1]["error"]["type"] == "insufficient_quota"


async def test_a_killed_router_loses_neither_usage_nor_a_spent_budget(state_dir, http, join):
    router = Router(state_dir, http)
    for is_first in (True, False):
        process = await router.spawn("router")
        try:
            await until(lambda: is_listening(router.port))
            await join(*[answers(200, USAGE)] * 9, to=router)
            answered = [(await router.chat_as("red"))[0] for _ in range(4)]

            assert answered == [200 if is_first else 429] * 3 + [429]
            assert await router.usage() == {"red": [3, 3000, 90]}
        finally:
            own_redis = psutil.Process(process.pid).children()
            process.kill()
            await process.communicate()
        await until(lambda gone=own_redis: not any(map(is_alive, gone)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("restarts", [False, True])
async def test_without_redis_requests_are_served_limits_hold_and_usage_follows(
    start_router, join, redis_url, restarts
):
    router = await start_router(REDIS_URL=redis_url)
    await join(*[answers(200, USAGE)] * 9, to=router)
    await router.chat_as("red")
    await router.usage()
    async with Redis.from_url(redis_url) as redis:
        server = psutil.Process((await redis.info())["process_id"])

    server.send_signal(signal.SIGSTOP)
    try:
        answered = [(await router.chat_as(team))[0] for team in ("red", "red", "red", "blue")]
        assert (answered, (await router.call("/v1/usage"))[0]) == ([200, 200, 429, 200], 503)
        if restarts:
            await router.__aexit__()
    finally:
        server.send_signal(signal.SIGCONT)
    if restarts:
        await router.__aenter__()

    async def is_back():
        return (await router.call("/v1/usage"))[0] == 200

    await until(is_back)
    assert await router.usage() == {"red": [3, 3000, 90], "blue": [1, 1000, 30]}


async def test_a_team_without_limits_costs_no_round_trip(start_router, join, redis_url):
    router = await start_router(REDIS_URL=redis_url)
    await join(to=router)
    await router.usage()

    async with Redis.from_url(redis_url) as redis:
        await redis.config_resetstat()
        began = time.monotonic()
        for _ in range(200):
            await router.chat_as("blue")
        rounds = (await redis.info("commandstats")).get("cmdstat_exec", {"calls": 0})["calls"]

    assert rounds <= 2 + (time.monotonic() - began) / 0.25


@pytest.mark.core
async def test_another_router_finds_a_responses_worker(start_router, join, redis_url):
    first, second = [await start_router(REDIS_URL=redis_url) for _ in range(2)]
    giver = await join(answers(200, {"id": "resp_1"}), to=first)
    await second.report(giver.url, cur_load=1e6)
    await join(to=second)

    await first.call("/v1/responses", {})
    await first.usage()
    await second.call("/v1/responses", {"previous_response_id": "resp_1"})

    assert len(giver.bodies) == 2


@pytest.mark.parametrize("log_format", ["text", "json"])
async def test_each_request_has_one_log_line_without_the_clients_text(
    start_router, join, capsys, caplog, log_format
):
    caplog.set_level(logging.INFO)
    router = await start_router(LOG_FORMAT=log_format)
    await join(answers(200, USAGE), to=router)

    await router.call(f"{CHAT}?private", {"model": "private", "messages": "private"}, key_of("red"))
    await router.call(CHAT, b"private", key_of("blue") | {"X-Request-Id": "private words"})
    await router.__aexit__()

    written = capsys.readouterr().err
    served, refused = (json.loads(line[line.index("{") :]) for line in written.splitlines())
    expected = {"team": "red", "model": "a", "worker": 1, "status": 200, "output_tokens": 30}
    assert served.items() >= expected.items()
    assert served["wait_ms"] <= served["first_byte_ms"] <= served["total_ms"]
    assert (refused["status"], refused["worker"], "private" in written) == (400, None, False)
    assert ("time" in served) == (log_format == "json")


async def test_stored_usage_of_format_1_opens_and_can_be_chosen_by_day(
    start_router, state_dir, redis_url
):
    async with Redis.from_url(redis_url) as redis:
        for command in json.loads((SAMPLES / "redis.json").read_text()):
            await redis.execute_command(*command)
    shutil.copy(SAMPLES / "router-usage.v1.json", state_dir)
    router = await start_router(REDIS_URL=redis_url, FLEET_NAME="Sample")

    async def days(query):
        status, page = await router.call(f"/v1/usage?{query}")
        return [row["day"][5:] for row in page["data"]] if status == 200 else status

    assert await router.usage() == {"red": [6, 700, 80]}
    assert await days("from=2026-01-31") == ["01-31", "02-01"]
    assert await days("from=2026-01-01&to=2026-01-31") == ["01-30", "01-31"]
    for wrong in ("from=January", "from=2026-02-01&to=2026-01-01", "start_time=0"):
        assert await days(wrong) == 400


async def test_separate_fleets_on_one_redis_keep_separate_accounts(
    state_dir, http, redis_url, join
):
    async def usage_after_a_request(folder, token):
        (state_dir / folder).mkdir(exist_ok=True)
        settings = {"REDIS_URL": redis_url, "MASTER_TOKEN": token}
        async with Router(state_dir / folder, http, **settings) as router:
            await join(answers(200, USAGE), to=router, mtoken=token)
            await router.chat()
            return (await router.usage())["default"][0]

    assert await usage_after_a_request("one", "the-first-token") == 1
    assert await usage_after_a_request("another", "the-second-token") == 1
    assert await usage_after_a_request("twin", "the-first-token") == 2
    assert await usage_after_a_request("one", "a-renewed-token") == 3


async def test_a_router_that_starts_while_redis_is_away_keeps_a_spent_budget(
    state_dir, http, redis_url, join, monkeypatch
):
    async with Router(state_dir, http, REDIS_URL=redis_url) as router:
        await join(*[answers(200, USAGE)] * 3, to=router)
        assert [(await router.chat_as("red", max_tokens=1))[0] for _ in range(3)] == [200] * 3

    monkeypatch.setattr("workergate_router.state.shared._START_S", 0)
    async with Router(state_dir, http, REDIS_URL=f"redis://127.0.0.1:{free_port()}") as router:
        await join(to=router)
        status, refusal = await router.chat_as("red", max_tokens=1)

    assert (status, refusal["error"]["code"]) == (429, "insufficient_quota")
