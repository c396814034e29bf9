"""What a cluster needs: two routers, a handover, probes, shared scores and a figure to scale by."""

import asyncio
import json
import signal

import aiohttp
import pytest

from tests.support.engine import StandInEngine, sse, start_stream
from tests.support.router import AUTHORIZED, Router, answers, serving, until_ready
from tests.support.waiting import HOST, is_listening, until
from workergate.profiles.loader import load_profile
from workergate.settings import read_settings
from workergate_bencher.measure.fingerprint import fingerprint
from workergate_bencher.measure.report import Report
from workergate_bencher.score.files import is_as_measured, load_report, save_report


async def status_at(http, url):
    async with http.get(url) as reply:
        return reply.status


async def figures(router, model):
    metrics = await router.metrics()
    return metrics["workers", model], metrics["workers_needed", model]


async def test_a_worker_serves_through_either_router_while_a_third_is_silent(
    start_router, make_worker, http, redis_url
):
    held = []
    silent = await asyncio.start_server(lambda _, writer: held.append(writer), HOST)
    first, second = [await start_router(REDIS_URL=redis_url) for _ in range(2)]  # with one key
    addresses = f"{first.url}, http://{HOST}:{silent.sockets[0].getsockname()[1]}, {second.url}"
    worker = make_worker(REPORT_ADDR=addresses, REPORT_TO_ALL="yes")
    worker.spawn()

    for router in (first, second):
        await until_ready(http, router.url, workers=1)
        assert (await router.call("/v1/models"))[1]["data"][0]["id"] == "stand-in"
        assert (await router.chat(max_tokens=1))[0] == 200
    assert (await first.ticket())["request_idx"] != (await second.ticket())["request_idx"]
    silent.close()
    for writer in held:
        writer.close()


async def test_a_stopping_router_serves_kept_connections_and_sends_their_clients_away(
    state_dir, http, join
):
    async def slow(request):
        stream = await start_stream(request)
        await stream.write(sse({"choices": []}))
        await finish.wait()
        await stream.write_eof(b"data: [DONE]\n\n")
        return stream

    router = Router(state_dir, http, HANDOVER_SECONDS=0.1, DRAIN_SECONDS=60)
    finish = asyncio.Event()
    process = await router.spawn("router")
    await until(lambda: is_listening(router.port))
    assert await status_at(http, f"{router.url}/ready") == 503  # it has yet to hear every worker

    async def is_ready():
        return await status_at(http, f"{router.url}/ready") == 200

    await until(is_ready)
    await join(slow, to=router)

    async def closes():
        async with router.post({}) as reply:
            assert reply.status == 200
            return reply.headers.get("Connection") == "close"

    async with aiohttp.ClientSession(headers=AUTHORIZED) as kept:
        url = f"{router.url}/v1/chat/completions"
        async with kept.post(url, json={"stream": True}) as stream:
            process.send_signal(signal.SIGTERM)
            await until(closes)
            assert not await is_ready()
            finish.set()
            assert (await stream.read()).endswith(b"[DONE]\n\n")
        async with kept.post(url, json={"stream": True}) as reply:
            assert (reply.status, reply.headers["Connection"]) == (200, "close")

    assert await asyncio.wait_for(process.wait(), 30) == 0


async def test_a_worker_is_live_in_every_state_and_ready_in_one(make_worker, engine, http):
    async def answers_with(*statuses):
        async def probes():
            urls = (f"{worker.status_url}/{path}" for path in ("live", "ready"))
            return tuple([await status_at(http, url) for url in urls]) == statuses

        await until(probes)

    engine.healthy = False
    worker = make_worker(PROBE_SECONDS=0.3, HANDOVER_SECONDS=3)
    worker.spawn()
    await until(lambda: is_listening(worker.env["STATUS_PORT"]))
    await answers_with(200, 503)
    engine.healthy = True
    await answers_with(200, 200)

    worker.process.send_signal(signal.SIGTERM)
    await answers_with(200, 503)
    assert await worker.call() == 503  # and not a closed port


@pytest.mark.parametrize(
    ("differs", "takes_it"),
    [
        ({"VLLM_ARGS": "--api-key another  --max-num-seqs=16"}, True),
        ({"VLLM_ARGS": "--max-num-seqs 1"}, False),
        ({"SCORE_GROUP": "other"}, False),
        ({"MODEL_NAME": "other"}, False),
    ],
)
async def test_a_new_worker_takes_the_score_of_one_like_it(
    router, make_worker, http, differs, takes_it
):
    alike = {
        "REPORT_ADDR": router.url,
        "SCORE_GROUP": "A100",
        "VLLM_ARGS": "--max-num-seqs 16",
        "BENCHMARK_SECONDS": 2,
        "score": None,
    }
    async with StandInEngine(4, 0.0005) as one, StandInEngine(4, 0.0005) as other:
        (first := make_worker(one, **alike)).spawn()
        await until_ready(http, router.url, workers=1)
        (second := make_worker(other, **alike | differs)).spawn()
        await until_ready(http, router.url, workers=2)

    stored = [
        json.loads((each.directory / ".has_benchmark.json").read_text()) for each in (first, second)
    ]
    assert (not other.calls, stored[0] == stored[1]) == (takes_it, takes_it)
    assert (await router.call("/scores/", {"likeness": "any", "mtoken": "wrong"}))[0] == 401


async def test_a_first_score_is_not_shared_and_a_full_one_replaces_it(router, make_worker, http):
    alike = {"REPORT_ADDR": router.url, "SCORE_GROUP": "A100", "score": None}
    async with StandInEngine(4, 0.0005) as one, StandInEngine(4, 0.0005) as other:
        (first := make_worker(one, **alike)).spawn()
        await until_ready(http, router.url, workers=1)
        one.token_s = 1000  # so that its own full benchmark never ends
        (second := make_worker(other, **alike, BENCHMARK_SECONDS=2)).spawn()
        await until_ready(http, router.url, workers=2)

        await until(lambda: first.indicator.read_text() == second.indicator.read_text(), 60)

    assert other.calls
    assert not json.loads((first.directory / ".has_benchmark.json").read_text())["is_first"]


def test_a_score_that_was_edited_is_not_one_to_share(tmp_path):
    settings = read_settings({"BACKEND": "vllm", "STATE_DIR": str(tmp_path)})
    profile = load_profile(settings)
    save_report(tmp_path, Report(score=7919, fingerprint=fingerprint(profile, settings)))
    assert is_as_measured(load_report(profile, settings), tmp_path)

    (tmp_path / ".has_benchmark").write_text("7")

    assert not is_as_measured(load_report(profile, settings), tmp_path)


async def test_the_figure_follows_admitted_and_refused_load_by_model(start_router, join):
    router = await start_router(TARGET_UTILISATION=0.5)
    busy = await join(to=router, serves=serving("big", "adapter"))
    await join(to=router, serves=serving("small"))
    assert await figures(router, "big") == await figures(router, "small") == (1, 0)

    load = {"new_load": 700, "rej_load": 700, "num_requests_recieved": 14}
    await router.report(busy.url, serves=serving("big", "adapter"), **load)

    assert await figures(router, "big") == (1, 3)  # 14 s of work in the first 10 s
    assert await figures(router, "small") == (1, 0)
    assert ("workers", "adapter") not in await router.metrics()


async def test_a_long_request_needs_one_worker_and_two_need_two(router, join):
    worker = await join(serves=serving("video"))

    for count in (1, 2):
        counts = {"num_requests_recieved": count, "num_requests_working": count}
        load = {"new_load": 30_000, "cur_load": 30_000 * count}
        await router.report(worker.url, serves=serving("video"), **counts, **load)

        assert await figures(router, "video") == (1, count)


async def test_a_ticket_that_names_none_of_several_models_wakes_none(start_router):
    router = await start_router(ROUTER_MODELS="one, other")

    await router.ticket()

    needed = {key[1]: n for key, n in (await router.metrics()).items() if "workers_needed" in key}
    assert needed == {"one": 0, "other": 0}


async def test_a_model_without_workers_is_wanted_while_its_request_waits(start_router, join):
    router = await start_router(ROUTER_MODELS="awake, asleep, unasked", GATEWAY_RETRY_SECONDS=60)
    awake = await join(to=router, serves=serving("awake"))

    asking = asyncio.create_task(router.call("/own/route", {"model": "asleep"}))
    await router.until_waiting(1)
    assert (await figures(router, "asleep"), await figures(router, "unasked")) == ((0, 1), (0, 0))
    assert {key[1] for key in await router.metrics() if "demand_workers" in key} == {
        "awake",
        "unasked",
    }
    assert (await router.chat(model="misspelt"))[0] == 404
    assert (await router.call("/own/route", {}))[0] == 400
    assert "url" not in await router.ticket(model="unasked")
    assert await figures(router, "unasked") == (0, 1)

    await join(to=router, serves=serving("asleep", routes=["/own/route"]))
    assert ((await asking)[0], awake.bodies) == (200, [])


async def test_a_refusal_counts_unless_its_worker_will_report_it(start_router, join):
    router = await start_router(ROUTER_MODELS="asleep", GATEWAY_RETRY_SECONDS=0)
    await join(answers(429), answers(429), to=router, serves=serving("full"))

    assert [(await router.chat(model=name))[0] for name in ("asleep", "full")] == [503, 429]

    assert (await figures(router, "asleep"), await figures(router, "full")) == ((0, 1), (1, 0))
