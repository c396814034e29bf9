"""What a request counts as, and when its slot is free, by what the engine really does."""

import asyncio

import pytest
from aiohttp import web

from tests.support.engine import sse, start_stream
from tests.support.traffic import status_of
from tests.support.waiting import until

FAILURE = sse({"error": {"message": "the core died", "code": 500}})


async def test_an_error_inside_a_200_is_an_error_also_if_the_client_hangs_up_on_it(
    worker, engine, control_plane
):
    async def stream(request):
        reply = await start_stream(request)
        for piece in (sse({"choices": []}), FAILURE[:12], FAILURE[12:]):
            await reply.write(piece)
            await asyncio.sleep(0.02)
        if (await request.json()).get("linger"):
            await asyncio.Future()
        await reply.write_eof(b"data: [DONE]\n\n")
        return reply

    async def whole(_):
        return web.json_response({"id": "a", "status": "failed"})

    engine.handlers |= {"stream": stream, "whole": whole}
    tickets = [worker.ticket() for _ in range(3)]
    assert await worker.call(tickets[0], handler="stream") == 200
    assert await worker.call(tickets[1], handler="whole") == 200
    async with worker.post(tickets[2], handler="stream", linger=True) as reply:
        while await reply.content.readline() != FAILURE[:-1]:
            pass

    assert [(await control_plane.deletion_of(t))["status"] for t in tickets] == ["Error"] * 3
    await until(lambda: control_plane.total("new_load") == 30)
    assert control_plane.total("cur_perf") == 0


@pytest.mark.processes
async def test_llama_keeps_the_slot_of_an_unstreamed_job_until_it_ends(
    make_worker, engine, control_plane
):
    worker = await make_worker(BACKEND="llama", MAX_CONCURRENCY=1).start()
    streamed = worker.call_in_background(stream=True, hold="never")
    await until(lambda: engine.open)
    streamed.cancel()
    await until(lambda: engine.calls[0].abandoned)
    left = worker.call_in_background(ticket := worker.ticket(), hold="job")
    await until(lambda: engine.open)

    left.cancel()
    following = worker.call_in_background()

    async def waits():
        return (await status_of(worker))["waiting"]

    await until(waits)
    await until(lambda: control_plane.last["cur_load"] == 20)
    assert (len(engine.calls), engine.calls[1].abandoned) == (2, False)
    engine.release("job")
    assert await following == 200
    assert (await control_plane.deletion_of(ticket))["status"] == "Cancelled"

    left = worker.call_in_background(ticket := worker.ticket(), hold="never")
    await until(lambda: engine.open)
    left.cancel()
    worker.process.terminate()  # nobody waits for that job, so neither does the stop
    await until(lambda: worker.process.poll() == 0)
    assert (await control_plane.deletion_of(ticket))["status"] == "Cancelled"


async def test_waiting_requests_get_503_when_the_engine_fails(make_worker, engine, control_plane):
    worker = await make_worker(MAX_CONCURRENCY=1).start()
    worker.call_in_background(hold="never")
    await until(lambda: engine.open)
    waiting = worker.call_in_background(ticket := worker.ticket(), max_tokens=33)
    await until(lambda: control_plane.last["num_requests_working"] == 2)

    engine.healthy = False
    worker.log("vllm.v1.engine.exceptions.EngineDeadError: gone")

    assert await waiting == 503
    assert (await control_plane.deletion_of(ticket))["status"] == "Rejected"
    await until(lambda: control_plane.total("rej_load") == 33)
    assert len(engine.calls) == 1


async def test_flowing_replies_outweigh_failed_probes_but_errors_do_not(
    make_worker, engine, control_plane
):
    async def tick(request):
        reply = await start_stream(request)
        while True:
            await reply.write(sse({"choices": [{"text": "word"}]}))
            await asyncio.sleep(0.02)

    async def fail(request):
        reply = await start_stream(request)
        for piece in (b":\n\n", FAILURE, b"data: [DONE]\n\n"):
            await asyncio.sleep(0.02)
            await reply.write(piece)
        return reply

    engine.handlers |= {"tick": tick, "fail": fail}
    worker = await make_worker(PROBE_SECONDS=0.5).start()
    stream = worker.call_in_background(handler="tick")
    await until(lambda: control_plane.last["cur_load"])
    engine.healthy, probes = False, engine.probes

    await until(lambda: engine.probes > probes + 7)
    assert not any(status["error_msg"] for status in control_plane.statuses)
    stream.cancel()

    async def turned_away():
        return await worker.call(handler="fail") == 503

    await until(turned_away)


@pytest.mark.processes
async def test_hung_response_hooks_cost_only_their_own_requests(make_worker, engine, tmp_path):
    hook = "def wait(reply, payload, _):\n    time.sleep(payload.get('hang', 0))\n    return reply"
    (tmp_path / "mine.py").write_text(f"import time\n{hook}")
    profile = tmp_path / "mine.yaml"
    profile.write_text("extends: vllm\nroutes: {/v1/completions: {response: 'mine:wait'}}")
    worker = await make_worker(ENGINE_PROFILE=profile, MAX_CONCURRENCY=1).start()

    for _ in range(40):
        worker.call_in_background(hang=600)
    await until(lambda: len(engine.calls) == 40)

    assert await worker.call() == 200
