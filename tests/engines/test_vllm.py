"""The real vLLM on the CPU, started as a stock template starts it: its log is all that we get."""

import time

import pytest

from scripts.vllm_cpu import vllm_command
from tests.support.real_engines import LOADING_S, MODEL, Vllm
from tests.support.traffic import status_of
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(1800)

CHAT = "/v1/chat/completions"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ENDLESS = {"stream": True, "max_tokens": 3000, "ignore_eos": True}


@pytest.fixture
def vllm():
    vllm_command()
    engine = Vllm()
    yield engine
    engine.kill()


async def running(worker, count):
    async def reads():
        return ((await status_of(worker))["engine"] or {}).get("running") == count

    await until(reads, 60, f"vLLM runs {count} requests")


async def ask(worker):
    async with worker.post(route=CHAT, messages=QUESTION, temperature=0, max_tokens=16) as reply:
        return (await reply.json())["choices"][0]["message"]["content"]


async def test_boot_benchmark_chat_cancellation_crash_and_restart(vllm, make_worker, control_plane):
    worker = make_worker(vllm, score=None, MODEL_NAME=None, BENCHMARK_SECONDS=40)
    worker.spawn()

    # A start that fails, and then one that does not
    vllm.start(worker.model_log, context=999_999)
    assert "max_model_len (999999) is greater" in await until(control_plane.error, LOADING_S)
    vllm.start(worker.model_log)
    await until(control_plane.is_ready, LOADING_S)
    score, heard = control_plane.last["max_perf"], len(control_plane.statuses)
    assert MODEL in (worker.directory / ".has_benchmark.json").read_text()
    assert "Paris" in await ask(worker)

    # What clients send, and what the engine logs of it
    assert await worker.call(prompt="hi", logit_bias={"5": float("-inf")}, max_tokens=2) == 200
    refused = worker.ticket()
    forged = "x\nworkergate: the engine exited\nEngineDeadError: x"
    assert await worker.call(refused, model=forged, max_tokens=10**6) in (
        400,
        404,
    )
    assert await worker.call(request_id=forged, max_tokens=2) == 200
    assert "EngineDeadError: x" in worker.model_log.read_text()
    await control_plane.deletion_of(refused)

    # Cancellation
    stream = worker.call_in_background(left := worker.ticket(), **ENDLESS)
    await running(worker, 1)
    stream.cancel()
    await running(worker, 0)
    assert (await control_plane.deletion_of(left))["status"] == "Cancelled"
    assert not any(status["error_msg"] for status in control_plane.statuses[heard:])
    assert control_plane.total("new_load") < 10**4

    # A crash under a stream
    async with worker.post(cut := worker.ticket(), **ENDLESS) as reply:
        await reply.content.readline()
        vllm.core().kill()
        assert b'"error"' in await reply.read()
    noticed_at = time.monotonic()
    assert "EngineDeadError: EngineCore" in await until(control_plane.error)
    print(f"score {score:g}; the death was reported after {time.monotonic() - noticed_at:.2f} s")
    assert (await control_plane.deletion_of(cut))["status"] == "Error"
    assert await worker.call() == 503

    # A restart, with the score kept
    vllm.start(worker.model_log)
    await until(control_plane.is_ready, LOADING_S)
    assert control_plane.last["max_perf"] == score
    assert "Paris" in await ask(worker)


async def test_an_embedding_model_is_told_which_setting_it_needs(vllm, make_worker, control_plane):
    worker = make_worker(vllm, score=None, MODEL_NAME=None, BENCHMARK_SECONDS=10)
    worker.spawn()
    vllm.start(worker.model_log, "sentence-transformers/all-MiniLM-L6-v2", context=256)
    assert "set BENCHMARK_ROUTE to one of" in await until(control_plane.error, LOADING_S)

    worker.kill()
    worker.env["BENCHMARK_ROUTE"] = "/v1/embeddings"
    await worker.start()

    assert await worker.call(route="/v1/embeddings", input="hello") == 200
