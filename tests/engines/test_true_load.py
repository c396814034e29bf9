"""On real engines, half the rate that saturates them is reported as about half."""

import asyncio
import json
import subprocess

import pytest

from tests.support.real_engines import LOADING_S, Llama, Vllm
from tests.support.traffic import status_of
from tests.support.waiting import until
from tests.support.worker import WORKERGATE, clean_environment

pytestmark = pytest.mark.timeout(2400)

# Each is shortened for the CPU: the requests to send, and their share of full length.
MIXES = {"short-answers": (16, 0.2), "long-prompts": (6, 0.3), "full-length": (6, 0.2)}


async def utilisation_of(worker, mix, at_once):
    requests, scale = MIXES[mix]
    options = f"--mix {mix} -n {requests} --scale {scale} --utilisation 0.5 --saturate {at_once} 40"
    await asyncio.to_thread(
        subprocess.run,
        [*WORKERGATE, "load", *options.split(), "--output", worker.directory],
        env=clean_environment(worker.env),
        capture_output=True,
        check=True,
    )
    results = json.loads(max(worker.directory.glob("load-*.json")).read_text())
    assert results["summary"]["succeeded"] == requests, results["examples"]
    return results["utilisation"]


@pytest.mark.parametrize(("backend", "kind", "slots"), [("llama", Llama, 4), ("vllm", Vllm, 8)])
async def test_half_the_saturating_rate_is_reported_as_half(make_worker, backend, kind, slots):
    engine, reported = kind(), []
    worker = make_worker(
        engine, score=None, BACKEND=backend, MODEL_NAME=None, REPORT_ADDR=None, BENCHMARK_SECONDS=60
    )
    engine.start(worker.model_log)
    try:
        worker.spawn()
        await until(lambda: "the control plane knows" in worker.output(), LOADING_S)
        print(json.loads((worker.directory / ".has_benchmark.json").read_text())["costs"])
        for mix in MIXES:
            found = await utilisation_of(worker, mix, slots + 1)
            status = await status_of(worker)
            print(backend, mix, found, "score", status["score"], status["tokens"], flush=True)
            reported.append(found["reported"])
    finally:
        engine.kill()

    assert reported == [pytest.approx(0.5, abs=0.15)] * len(MIXES)
