"""A real ComfyUI behind ai-dock's wrapper, at COMFYUI_WRAPPER_URL. It needs no model.

The wrapper is not ours to kill, so a relay stands between it and the worker, and the crash is the
relay's. With COMFYUI_WRAPPER_LOG, the worker follows the wrapper's log too.
"""

import asyncio
import base64
import contextlib
import json
import os
import random
from urllib.parse import urlsplit

import pytest

from tests.support.jobs import post, submit, until_job
from tests.support.waiting import HOST, free_port, until

WRAPPER = urlsplit(os.environ.get("COMFYUI_WRAPPER_URL", ""))
LONG = 240  # blurs that outlast the 5 s in which the wrapper notices a cancellation
pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.skipif(not WRAPPER.hostname, reason="COMFYUI_WRAPPER_URL is not set"),
]


class Relay:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self._writers = set()

    async def start(self):
        self._server = await asyncio.start_server(self._connect, HOST, self.port)

    def stop(self):
        self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _connect(self, reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection(WRAPPER.hostname, WRAPPER.port)
        self._writers |= {writer, inner_writer}
        await asyncio.gather(self._copy(reader, inner_writer), self._copy(inner_reader, writer))

    async def _copy(self, reader, writer):
        with contextlib.suppress(OSError), contextlib.closing(writer):
            while piece := await reader.read(65_536):
                writer.write(piece)


@pytest.fixture
async def wrapper():
    relay = Relay()
    await relay.start()
    yield relay
    relay.stop()


def blurred(times, color=None):
    def node(kind, **inputs):
        return {"class_type": kind, "inputs": inputs}

    color = color or random.randrange(2**24)
    nodes = [node("EmptyImage", width=512, height=512, batch_size=1, color=color)]
    nodes += [node("ImageBlur", image=[str(n), 0], blur_radius=15, sigma=2) for n in range(times)]
    nodes += [node("SaveImage", images=[str(times), 0], filename_prefix="workergate-test")]
    return {str(number): each for number, each in enumerate(nodes)}


async def generate(worker, workflow, ticket=None, **job):
    payload = {"input": {"workflow_json": workflow, **job}}
    envelope = {"auth_data": ticket or worker.ticket(), "payload": payload}
    async with worker.http.post(f"{worker.url}/generate/sync", json=envelope) as reply:
        return reply.status, await reply.json()


async def result_of(worker, job_id):
    async with worker.http.get(f"{WRAPPER.geturl()}/result/{job_id}") as reply:
        return await reply.json()


async def begin(worker, status, ticket=None):
    """A long job, once the wrapper has it in that state."""
    job_id = f"job-{random.random()}"
    task = asyncio.create_task(generate(worker, blurred(LONG), ticket, request_id=job_id))

    async def reached():
        return (await result_of(worker, job_id))["status"] == status

    await until(reached)
    return task, job_id


def worker_for(make_worker, wrapper, benchmark=None, **env):
    log = {"MODEL_LOG": path} if (path := os.environ.get("COMFYUI_WRAPPER_LOG")) else {}
    if benchmark:
        env |= {"score": None, "BENCHMARK_JSON_PATH": "benchmark.json", "BENCHMARK_SECONDS": 15}
    worker = make_worker(wrapper, BACKEND="comfyui-json", **log, **env).with_bare_score()
    (worker.directory / "benchmark.json").write_text(json.dumps(benchmark))
    return worker


async def test_boot_benchmark_picture_cancellation_crash_and_restart(
    make_worker, wrapper, control_plane
):
    workflow = blurred(4, "__RANDOM_INT_1_16777215__")
    worker = worker_for(make_worker, wrapper, workflow, MAX_QUEUE_TIME=600)
    worker.spawn()
    await until(control_plane.is_ready, 180)

    # The picture, under an id that is a fatal marker; and the score, against this job's time
    odd_id = f"BACKEND_UNRECOVERABLE-{random.random()}"
    status, reply = await generate(worker, blurred(4), request_id=odd_id)
    assert (status, reply["id"]) == (200, odd_id)
    assert base64.b64decode(reply["output"][0]["data"]).startswith(b"\x89PNG")
    score, true_score = control_plane.last["max_perf"], 100 / (reply["timings"]["total_ms"] / 1000)
    print(f"score {score:g}; one job's own time gives {true_score:g}")
    assert 0.5 < score / true_score < 1.5

    # Broken workflows. Three of the last kind would make the wrapper give ComfyUI up.
    too_narrow = blurred(0)
    too_narrow["0"]["inputs"]["width"] = 0
    for broken, reason in (
        ({"1": {"class_type": "NoSuchNode", "inputs": {}}}, "unknown"),
        (too_narrow, "smaller than min"),
        *[({"last_node_id": 3, "nodes": []}, "API format")] * 3,
    ):
        status, reply = await generate(worker, broken)
        assert (status, reason in reply["error"]) == (422, True), reply

    # A client leaves, and so does the next one
    running, job_id = await begin(worker, "generating", left := worker.ticket())
    running.cancel()
    waiting = asyncio.create_task(generate(worker, blurred(1)))
    await until(lambda: control_plane.last["num_requests_working"] == 2)
    waiting.cancel()
    assert (await control_plane.deletion_of(left))["status"] == "Cancelled"
    result = await result_of(worker, job_id)
    assert ("completed_at_ms" in result["timings"], result["output"]) == (True, [])
    assert (await generate(worker, blurred(1)))[0] == 200
    # For 10 s after that id, the log would be blamed for a closed port.
    await asyncio.sleep(12)
    assert not any(status["error_msg"] for status in control_plane.statuses)

    # The wrapper goes away under a job, and comes back
    running, _ = await begin(worker, "generating")
    waiting = asyncio.create_task(generate(worker, blurred(1)))
    await until(lambda: control_plane.last["num_requests_working"] == 2)
    wrapper.stop()
    assert (await running)[0] == 502
    assert (await waiting)[0] in (502, 503)
    assert "does not answer" in await until(control_plane.error)
    await wrapper.start()
    await until(control_plane.is_ready)
    assert (await generate(worker, blurred(1)))[0] == 200


async def test_a_job_is_left_polled_and_fetched_and_the_one_before_it_is_cancelled(
    make_worker, wrapper, control_plane
):
    worker = await worker_for(make_worker, wrapper).start()

    async def submitted(workflow):
        job = {"input": {"workflow_json": workflow, "return_outputs_as_base64": True}}
        return await submit(worker, {"route": "/generate/sync", "payload": job})

    long, short = await submitted(blurred(LONG)), await submitted(blurred(4))
    assert (await until_job(worker, long, lambda job: job["progress"]))["progress"]["message"]
    await until(lambda: control_plane.last["num_requests_working"] == 2)
    await post(worker, "cancel", long)

    await until_job(worker, short, "succeeded")
    status, reply = await post(worker, "result", short)
    assert (status, base64.b64decode(reply["output"][0]["data"])[:4]) == (200, b"\x89PNG")
    await until(lambda: len(control_plane.deletions) == 2)
    assert [each["status"] for each in control_plane.deletions] == ["Cancelled", "Success"]


async def test_leaving_the_wrappers_own_queue_does_not_wedge_it(make_worker, wrapper):
    worker = await worker_for(make_worker, wrapper, MAX_CONCURRENCY=2).start()
    running, _ = await begin(worker, "generating")
    queued, _ = await begin(worker, "processing")

    queued.cancel()
    running.cancel()

    assert (await asyncio.wait_for(generate(worker, blurred(1)), 120))[0] == 200


async def test_a_workflow_without_a_seed_is_not_measured(make_worker, wrapper, control_plane):
    worker_for(make_worker, wrapper, blurred(1)).spawn()

    assert "from its cache" in await until(control_plane.error, 60)
