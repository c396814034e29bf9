"""WORKLOAD_MODE=measured through the real services, before a stand-in engine."""

import asyncio
import json

import pytest
from aiohttp import web

from tests.support.engine import sse, start_stream
from tests.support.traffic import status_of
from tests.support.waiting import until
from workergate_proxy.metering.learned import LearnedFile

PROMPT = "abc " * 999 + "ab"  # 1,000 tokens, by its size
TOKEN = sse({"choices": [{"text": "word"}]})


async def status_when(worker, condition):
    async def holds():
        return condition(status := await status_of(worker)) and status

    return await until(holds)


async def test_a_request_is_weighed_on_arrival_grows_and_is_settled_by_its_reply(
    make_worker, engine, control_plane
):
    worker = await make_worker(score=10_000).store_costs(prompt_token=0.1).start()
    more, end = asyncio.Event(), asyncio.Event()
    counts = {"prompt_tokens": 2000, "cached_tokens": 1000, "completion_tokens": 900}

    async def stream(request):
        reply = await start_stream(request)
        await more.wait()
        await reply.write(TOKEN * 800)
        await end.wait()
        await reply.write(sse({"usage": counts}))
        return reply

    engine.handlers["stream"] = stream
    call = worker.call_in_background(prompt=PROMPT, max_tokens=4096, handler="stream")
    await until(lambda: control_plane.total("new_load") == control_plane.last["cur_load"] == 700)
    more.set()
    await until(lambda: control_plane.total("new_load") == control_plane.last["cur_load"] == 1200)
    end.set()

    assert await call == 200
    await until(lambda: control_plane.total("cur_perf") == 200 + 900)
    status = await status_when(worker, lambda status: status["utilisation"])
    assert (status["workload_mode"], status["workload_note"]) == ("measured", "")
    assert status["tokens"] == {"prompt": 2000, "answer": 900}
    assert (status["estimated_tokens"], status["mean_workload"]) == (
        {"prompt": 0, "answer": 0},
        1100,
    )
    async with worker.http.get(f"{worker.status_url}/metrics") as reply:
        page = await reply.text()
    assert 'workergate_tokens_total{kind="answer"} 900' in page
    assert "workergate_utilisation_ratio 0." in page


async def test_an_inflated_limit_locks_nobody_out_but_unread_prompts_do(make_worker, engine):
    worker = make_worker(score=1000, SLO_TTFT_SECONDS=2).store_costs(prompt_token=1)
    await worker.start()

    async def never_reads(request):
        await start_stream(request)
        await asyncio.Event().wait()

    engine.handlers["never"] = never_reads
    worker.call_in_background(max_tokens=100_000, stream=True, hold="open")
    await until(lambda: engine.open)
    assert await worker.call(max_tokens=100_000) == 200

    worker.call_in_background(prompt=PROMPT * 10, handler="never")
    await until(lambda: engine.open == 2)
    async with worker.post() as reply:
        assert (reply.status, (await reply.json())["cause"]) == (429, "latency_target")


@pytest.mark.processes
async def test_a_proxy_that_is_killed_keeps_what_it_has_learned(make_worker, engine, control_plane):
    worker = await make_worker(score=10_000).store_costs(prompt_token=0.1).start()

    async def briefly(_):
        return web.json_response({"usage": {"completion_tokens": 12}})

    engine.handlers["briefly"] = briefly
    assert await worker.call(prompt="", max_tokens=4096, handler="briefly") == 200
    await until(lambda: (learned := LearnedFile(worker.directory).load()) and learned.kinds)
    await worker.restart_proxy()

    worker.call_in_background(prompt="", max_tokens=4096, stream=True, hold="open")
    await until(lambda: control_plane.last["cur_load"] == pytest.approx(12, abs=1))


@pytest.mark.parametrize("by_hand", [False, True])
async def test_a_saturated_engine_corrects_the_score_unless_it_was_written_by_hand(
    make_worker, engine, control_plane, by_hand
):
    worker = make_worker(score=10_000).store_costs(prompt_token=0, saturating=2)
    if by_hand:
        worker.indicator.write_text("9000")
    await worker.start()

    async def slowly(_):
        await asyncio.sleep(0.5)
        return web.json_response({"usage": {"prompt_tokens": 1, "completion_tokens": 10}})

    async def client():
        for _ in range(24):  # longer than the first window of saturation
            await worker.call(handler="slowly")

    engine.handlers["slowly"] = slowly
    await asyncio.gather(*(client() for _ in range(4)))

    await until(lambda: control_plane.total("cur_perf") >= 960)
    assert (
        (control_plane.last["max_perf"] == 9000)
        if by_hand
        else control_plane.last["max_perf"] < 9000
    )


@pytest.mark.processes
async def test_an_older_score_keeps_the_formulas_until_it_is_measured_again(
    make_worker, control_plane
):
    worker = await make_worker(BENCHMARK_SECONDS=1).with_bare_score().start()

    assert await worker.call(route="/v1/embeddings", input="a" * 60_000) == 200
    await until(lambda: control_plane.total("cur_perf") == 4000)
    status = await status_of(worker)
    assert (status["workload_mode"], status["tokens"]) == ("requested", None)
    assert "`workergate bench`" in status["workload_note"]

    assert (await worker.command("bench")).returncode == 0
    await status_when(worker, lambda status: status["workload_mode"] == "measured")
    assert json.loads((worker.directory / ".has_benchmark.json").read_text())["costs"]


@pytest.mark.processes
async def test_the_load_test_compares_reported_with_measured_utilisation(make_worker, engine):
    worker = make_worker(score=1000, REPORT_ADDR=None)
    worker.spawn()
    await until(lambda: "the control plane knows" in worker.output(), 60)
    engine.token_s = 0.01
    options = "-n 8 --mix long-prompts --utilisation 0.5 --saturate 2 1"

    done = await worker.command("load", *options.split())

    (path,) = worker.directory.glob("load-*.json")
    results = json.loads(path.read_text())
    found, rate = results["utilisation"], results["summary"]["sent_per_s"]
    assert found["measured"] == pytest.approx(rate / found["saturating_rps"])
    assert found["reported"] == pytest.approx(20.2 * rate / 1000, rel=0.01)
    assert f"Utilisation: {found['reported']:.2f} reported" in done.stdout
    assert len(engine.calls[-1].payload["prompt"].split()) == 1500
