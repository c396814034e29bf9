"""ComfyUI's jobs through `workergate up`, in front of a stand-in with the real wrapper's ways."""

import asyncio
import base64
import json

import pytest

from tests.support.jobs import post, submit, until_job
from tests.support.stand_in_engines import STAND_INS
from tests.support.stand_in_engines.comfyui import PICTURE
from tests.support.traffic import status_of
from tests.support.waiting import until

HELD = {"modifier": "Text2Image", "request_id": "same", "hold": True}
# A measured job weighs the time that it takes, which no test can know beforehand.
EXACT_LOAD = {"WORKLOAD_MODE": "requested"}
SAVE = {"class_type": "SaveImage", "inputs": {"images": ["1", 0]}}


@pytest.fixture
async def wrapper():
    async with STAND_INS["comfyui-json"]() as engine:
        yield engine


async def generate(worker, job, ticket=None):
    envelope = {"auth_data": ticket or worker.ticket(), "payload": {"input": job}}
    async with worker.http.post(f"{worker.url}/generate/sync", json=envelope) as reply:
        return reply.status, await reply.json()


def cancelled(wrapper):
    return [job_id for job_id, result in wrapper.results.items() if "was_cancelled" in result]


async def test_the_reply_to_a_request_or_a_job_holds_its_picture(make_worker, wrapper):
    worker = await make_worker(wrapper, BACKEND="comfyui-json").start()
    job = {"modifier": "Text2Image"}

    claim = await submit(worker, {"route": "/generate/sync", "payload": {"input": job}})
    await until_job(worker, claim, "succeeded")

    for _, reply in (await post(worker, "result", claim), await generate(worker, job)):
        assert base64.b64decode(reply["output"][0]["data"]) == PICTURE


async def test_a_cancelled_job_keeps_its_slot_and_load_until_it_has_stopped(
    make_worker, wrapper, control_plane
):
    worker = await make_worker(wrapper, BACKEND="comfyui-json", **EXACT_LOAD).start()
    wrapper.stops.clear()
    first, second = worker.ticket(), worker.ticket()
    running = asyncio.create_task(generate(worker, HELD, first))
    await until(lambda: wrapper.ids("generating"))
    running.cancel()
    await until(lambda: cancelled(wrapper))

    waiting = asyncio.create_task(generate(worker, HELD, second))
    await until(lambda: control_plane.last["cur_load"] == 200)
    waiting.cancel()
    assert (await control_plane.deletion_of(second))["work_started_at"] == 0
    assert ((await status_of(worker))["load"], list(wrapper.results)) == (100, ["same"])

    wrapper.stops.set()
    assert (await control_plane.deletion_of(first))["status"] == "Cancelled"
    assert (await generate(worker, {"modifier": "Text2Image"}))[0] == 200


async def test_a_job_in_the_wrappers_queue_is_cancelled_only_once_it_runs(make_worker, wrapper):
    worker = await make_worker(wrapper, BACKEND="comfyui-json", MAX_CONCURRENCY=3).start()
    clients = []
    for _ in range(3):
        clients.append(asyncio.create_task(generate(worker, HELD)))
        await until(lambda: len(wrapper.results) == len(clients))
    first, second, third = wrapper.results

    clients[1].cancel()
    clients[0].cancel()
    await until(lambda: wrapper.wedged or wrapper.ids("generating") == [third])
    wrapper.finish()

    assert (wrapper.wedged, cancelled(wrapper)) == (False, [first, second])
    status, reply = await clients[2]
    assert (status, reply["id"]) == (200, "same")


async def test_a_broken_workflow_gets_422_with_its_reason_and_is_no_demand(
    make_worker, wrapper, control_plane
):
    worker = await make_worker(wrapper, BACKEND="comfyui-json", **EXACT_LOAD).start()

    status, reply = await generate(
        worker, {"workflow_json": {"2": SAVE}}, ticket := worker.ticket()
    )

    assert (status, reply["status"]) == (422, "failed")
    assert "no node 1" in reply["error"]
    await control_plane.deletion_of(ticket)
    assert (await generate(worker, {"modifier": "Text2Image"}))[0] == 200
    await until(lambda: control_plane.total("cur_perf"))
    assert (control_plane.total("new_load"), control_plane.total("cur_perf")) == (100, 100)


async def test_no_benchmark_run_comes_from_the_cache_even_with_few_values(make_worker, wrapper):
    worker = make_worker(wrapper, score=None, BACKEND="comfyui-json", BENCHMARK_JSON_PATH="w.json")
    source = {"class_type": "EmptyImage", "inputs": {"color": "__RANDOM_INT_0_1__"}}
    (worker.directory / "w.json").write_text(json.dumps({"1": source, "2": SAVE}))

    await worker.start()

    assert (len(wrapper.results) >= 9, wrapper.cache_hits) == (True, 0)


async def test_a_wedged_wrapper_fails_the_benchmark(make_worker, wrapper, control_plane):
    wrapper.wedge()
    make_worker(wrapper, score=None, BACKEND="comfyui-json", STALL_SECONDS=1).spawn()

    assert "the benchmark failed: no request succeeded" in await until(control_plane.error)
