"""Each profile through `workergate up`, in front of a stand-in for its engine."""

import asyncio
import base64
import contextlib
import json

import pytest

from tests.support.profiles import OPENAI_ROUTES, prepare, profile_of, routes_of, sample_of
from tests.support.stand_in_engines import STAND_INS
from tests.support.stand_in_engines.comfyui import PICTURE
from tests.support.stand_in_engines.openai import OpenAIEngine
from tests.support.traffic import status_of
from tests.support.waiting import HOST, free_port, is_listening, until
from workergate.profiles.loader import built_in_names, load_profile, read_built_in
from workergate.settings import read_settings
from workergate_bencher.engine.metrics import read_metrics


@pytest.fixture
async def boot(make_worker, control_plane):
    async with contextlib.AsyncExitStack() as engines:

        async def boot(name, logs_ready=True, **env):
            engine = await engines.enter_async_context(STAND_INS.get(name, OpenAIEngine)())
            worker = make_worker(engine, BACKEND=name, COMFY_MODEL="sd3", **env)
            worker.spawn()
            if logs_ready:
                worker.log(engine.ready_line or "".join(read_built_in(name).log.ready[:1]))
                await until_ready(worker)
            return worker

        yield boot


async def until_ready(worker):
    plane = worker.control_plane
    await until(lambda: plane.is_ready() or plane.error(), 90)
    assert not plane.error()


async def call(worker, route, payload):
    envelope = {"auth_data": worker.ticket(), "payload": payload}
    async with worker.http.post(worker.url + route, json=envelope) as reply:
        is_json = reply.content_type == "application/json"
        return reply.status, await (reply.json() if is_json else reply.text())


# `null` has a test below, and hello_world is booted by the tutorial's.
@pytest.mark.parametrize("name", sorted({*built_in_names()} - {"null", "hello_world"}))
async def test_a_profile_benchmarks_its_engine_and_serves_each_route_that_it_has(name, boot):
    extra = {"OPENAI_ROUTES": ",".join(OPENAI_ROUTES)} if name == "vllm" else {}
    extra |= (
        {"OPENAI_ROUTES": "/v1/completions,/v1/embeddings,/v1/images/edits"}
        if name == "ollama"
        else {}
    )
    worker = await boot(name, score=None, BENCHMARK_SECONDS=1, WORKLOAD_MODE="requested", **extra)
    engine_paths = {route.path for route in worker.engine.routes()}
    routes = routes_of(BACKEND=name, WORKLOAD_MODE="requested", **extra).values()

    workload = 0
    for route in (r for r in routes if r.spec.benchmark and r.engine_path in engine_paths):
        payload = sample_of(route)
        if route.spec.needs_model:
            del payload["model"]
        status, reply = await call(worker, route.path, payload)
        assert status == 200, (route.path, reply)
        assert worker.engine.received[-1][0] == route.engine_path
        workload += prepare(route, payload).workload

    assert workload > 0
    await until(lambda: worker.control_plane.total("cur_perf") == pytest.approx(workload))
    if name == "comfyui":
        assert reply == {"images": [f"data:image/png;base64,{base64.b64encode(PICTURE).decode()}"]}


@pytest.mark.parametrize("name", ["tgi", "ollama", "comfyui-json"])
async def test_a_profile_measures_what_its_requests_cost(name, boot):
    worker = await boot(name, score=None, BENCHMARK_SECONDS=1)
    route = routes_of(BACKEND=name)[profile_of(BACKEND=name).benchmark_route]
    costs = json.loads((worker.directory / ".has_benchmark.json").read_text())["costs"]

    assert (costs["prompt_token"] is None) == (name == "comfyui-json")
    assert (await call(worker, route.path, sample_of(route)))[0] == 200
    served = await until(lambda: worker.control_plane.total("cur_perf"))
    if name == "comfyui-json":
        assert served != prepare(route, sample_of(route)).workload
    else:  # the stand-in reads prompts in no time, so they may cost nothing
        assert (await status_of(worker))["tokens"]["prompt"] > 0


@pytest.mark.parametrize("name", sorted(STAND_INS.keys() - {"ollama", "comfyui"}))
async def test_a_profile_reads_its_engines_metrics(name):
    async with STAND_INS[name]() as engine:
        env = {"BACKEND": name, "MODEL_SERVER_URL": engine.url, "MODEL_NAME": "stand-in"}
        settings = read_settings(env)
        reading = await asyncio.to_thread(read_metrics, load_profile(settings), settings)

    assert reading.waiting == 7  # the wrapper's three queues hold 1, 2 and 4
    if engine.metrics:
        has_cache = len(engine.metrics) == 4
        assert (reading.running, reading.kv_usage) == (8, 9 if has_cache else None)
        assert reading.progress == (10 if has_cache else 9)


async def test_an_upload_is_benchmarked_and_reaches_the_engine_as_a_file(boot):
    route = "/v1/audio/transcriptions"
    worker = await boot("vllm", score=None, BENCHMARK_SECONDS=1, BENCHMARK_ROUTE=route)
    content = bytes(range(256)) + b"\r\n--"
    payload = {"file": base64.b64encode(content).decode(), "filename": "a.mp3", "kinds[]": [1, "é"]}

    assert await call(worker, route, {"input": payload}) == (200, {"text": "word"})
    assert worker.engine.received[-1][1] == {
        "file": [("a.mp3", "audio/mpeg", content)],
        "kinds[]": ["1", "é"],
        "model": ["stand-in"],
    }


async def test_a_plain_ollama_is_ready_once_it_lists_the_model(boot, state_dir):
    worker = await boot("ollama", logs_ready=False, MODEL_LOG=state_dir / "absent.log")
    worker.engine.pulled.append("other:latest")
    await until(lambda: worker.engine.listings > 3 and worker.control_plane.statuses, 60)
    assert not worker.control_plane.is_ready()

    worker.engine.pulled.append("stand-in:latest")
    await until_ready(worker)

    for route, payload in (("/api/generate", "prompt"), ("/api/chat", "messages")):
        assert (await call(worker, route, {payload: ["hi"], "options": {"num_predict": 7}}))[
            0
        ] == 200
    await until(lambda: worker.control_plane.total("cur_perf") == 14)


async def test_an_engine_that_needs_a_models_name_is_asked_for_it(boot):
    worker = await boot("trtllm", score=None, BENCHMARK_SECONDS=1, MODEL_NAME=None)

    assert (await call(worker, "/v1/completions", {"prompt": "hi"}))[0] == 200
    assert {payload["model"] for _, payload in worker.engine.received} == {"stand-in"}


async def test_null_holds_one_session_until_it_is_released(make_worker, http):
    port = free_port()
    worker = make_worker(BACKEND="null", score=None, NULL_CONTROL_PORT=port, MODEL_LOG=None)
    worker.spawn()
    await until_ready(worker)
    await until(lambda: is_listening(port))

    assert await call(worker, "/ping", {}) == (200, {"ok": True})
    await until(lambda: worker.control_plane.total("cur_perf") == 100)
    status, session = await call(worker, "/session/create", {})
    assert (status, worker.control_plane.last["max_perf"]) == (201, 100)
    assert (await call(worker, "/session/create", {}))[0] == 429
    async with http.post(f"http://{HOST}:{port}/release") as reply:
        assert await reply.json() == {"released": True, "session_ids": [session["session_id"]]}
    assert (await call(worker, "/session/create", {}))[0] == 201


async def test_a_hook_that_raises_costs_one_request(boot, tmp_path):
    (tmp_path / "mine.py").write_text("def weigh(payload, settings): return 10 / payload['n']")
    profile = tmp_path / "mine.yaml"
    profile.write_text(
        "extends: vllm\nhealth: {relay: true}\nroutes: {/v1/completions: {workload: 'mine:weigh'}}"
    )
    worker = await boot("vllm", ENGINE_PROFILE=profile)

    status, reply = await call(worker, "/v1/completions", {"prompt": "hi", "n": 0})
    assert status == 422
    assert "the hook mine:weigh raised ZeroDivisionError" in str(reply)
    assert (await call(worker, "/v1/completions", {"prompt": "hi", "n": 2}))[0] == 200
    await until(lambda: worker.control_plane.total("cur_perf") == 5)
    async with worker.http.get(f"{worker.url}/health") as relayed:
        assert await relayed.json() == {"status": "ok"}


async def test_a_missing_hook_is_reported_with_its_line_and_ends_the_worker(make_worker, tmp_path):
    profile = tmp_path / "mine.yaml"
    profile.write_text("extends: vllm\nroutes:\n  /run: {parse: 'absent:parse'}")
    worker = make_worker(ENGINE_PROFILE=profile)
    worker.spawn()

    assert await until(worker.process.poll, 60) != 0
    assert "mine.yaml, line 3: the hook absent:parse is not there" in worker.control_plane.error()
    assert "Traceback" not in worker.output()
