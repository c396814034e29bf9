import os
import re
from pathlib import Path

from aiohttp import web

from tests.support.engine import READY_LINE
from tests.support.waiting import until
from workergate.bus.signals import EngineMetrics

EXIT_LINE = "workergate: the engine exited with status 137"


def needing_the_ready_line(directory):
    path = directory / "early.yaml"
    path.write_text("extends: vllm\nhealth: {needs_ready_line: true}\n")
    return {"ENGINE_PROFILE": path, "BACKEND": None}


async def test_engine_that_dies_is_failed_and_ready_again_when_it_is_back(bencher, engine):
    engine.healthy = False
    bencher.start(score=50)
    assert "answers 503" in (await bencher.reaches("loading")).waiting_for
    engine.healthy = True
    assert (await bencher.reaches("ready")).score == 50

    await engine.stop()
    assert "does not answer" in (await bencher.reaches("failed")).error
    await engine.start()
    await bencher.reaches("ready")

    bencher.log(EXIT_LINE)
    engine.healthy = False
    assert "status 137" in (await bencher.reaches("failed")).error
    engine.healthy = True
    await bencher.reaches("ready")
    assert not engine.calls


async def test_a_fatal_line_has_the_engine_probed_at_once_and_needs_it_to_agree(bencher, engine):
    bencher.start(score=50, ENGINE_API_KEY="engine-secret", PROBE_SECONDS=1000)
    await bencher.reaches("ready")
    probes = engine.probes

    bencher.log(f"Queued request a\n{EXIT_LINE}\nworkergate: starting the engine")
    bencher.log("RuntimeError: Engine died, api_key='engine-secret'")
    await until(lambda: engine.probes > probes + 2)
    assert bencher.phases() == {"ready"}

    engine.healthy = False
    assert (await bencher.reaches("failed")).error.endswith("Engine died, api_key='<key>'")


async def test_another_model_is_measured_again_when_the_engine_names_it(bencher, engine):
    bencher.start(MODEL_NAME=None, BENCHMARK_SECONDS=1)
    assert (await bencher.reaches("ready")).model == "stand-in"

    engine.model = "another"
    await bencher.reaches("benchmarking")
    await bencher.reaches("ready")

    assert engine.calls[-1].payload["model"] == "another"
    assert '"another"' in (bencher.directory / ".has_benchmark.json").read_text()


async def test_an_engine_that_comes_back_in_another_version_is_measured_again(bencher, engine):
    details = bencher.directory / ".has_benchmark.json"
    bencher.start(BENCHMARK_SECONDS=1)
    await bencher.reaches("ready")

    engine.version = "2.0"
    bencher.log(READY_LINE)
    await bencher.reaches("benchmarking")
    await bencher.reaches("ready")

    assert '"reported version": "2.0"' in details.read_text()


async def test_new_bencher_remembers_the_ready_line_but_not_for_another_engine(bencher, engine):
    bencher.start(score=50, **needing_the_ready_line(bencher.directory))
    assert "Application startup complete" in (await bencher.reaches("loading")).waiting_for
    bencher.log(READY_LINE)
    await bencher.reaches("ready")

    await bencher.kill()
    bencher.log("Traceback (most recent call last):")
    bencher.start()
    await bencher.reaches("ready")
    assert bencher.phases() == {"ready"}

    await bencher.kill()
    await engine.stop()
    bencher.start()
    await bencher.reaches("loading")
    await engine.start()
    await until(lambda: "Application startup complete" in bencher.states[-1].waiting_for)
    assert bencher.phases() == {"loading"}


async def test_error_from_before_the_worker_started_counts_once(bencher, engine):
    engine.healthy = False
    bencher.log("RuntimeError: Engine core initialization failed")
    bencher.start(score=50)
    await bencher.reaches("failed")

    await bencher.kill()
    bencher.start()
    await bencher.reaches("loading")
    assert bencher.phases() == {"loading"}


async def test_error_from_an_earlier_boot_does_not_count(bencher, engine):
    engine.healthy = False
    bencher.log(EXIT_LINE)
    os.utime(bencher.model_log, (0, 0))
    bencher.start(score=50)

    await bencher.heartbeats(1)

    assert bencher.phases() == {"loading"}


async def test_frozen_engine_is_failed_until_it_answers_a_request(bencher, engine):
    bencher.start(score=50, STALL_SECONDS=0.5)
    await bencher.reaches("ready")

    bencher.proxy = {"at_engine": 2, "last_byte_at": 1}
    assert "stalled" in (await bencher.reaches("failed")).error
    engine.token_s = 1000
    bencher.proxy = {"last_byte_at": 1}  # its clients give up
    await until(lambda: engine.calls and engine.calls[0].abandoned)
    assert bencher.states[-1].phase == "failed"

    engine.token_s = 0
    await bencher.reaches("ready")


async def test_unreadable_metrics_are_a_warning_and_never_a_zero(bencher, engine):
    engine.key = "engine-secret"
    bencher.start(score=50)
    await until(lambda: bencher.states and "no key was given" in bencher.states[-1].warning)
    assert (bencher.states[-1].phase, bencher.engine_metrics) == ("ready", [])

    await bencher.kill()
    engine.gauges = {"vllm:num_requests_waiting": 7, "vllm:kv_cache_usage_perc": "NaN"}
    bencher.start(ENGINE_API_KEY="engine-secret")
    await until(lambda: bencher.engine_metrics)
    assert bencher.engine_metrics[0] == EngineMetrics(waiting=7, running=0, kv_usage=None)


async def test_profile_without_an_engine_is_ready_with_its_own_score(bencher):
    bencher.start(BACKEND="null", MODEL_SERVER_URL=None, MODEL_LOG=None)

    assert (await bencher.reaches("ready")).score == 100


async def test_half_a_gigabyte_of_log_adds_under_twenty_megabytes(bencher, engine):
    def peak_mb():
        status = Path(f"/proc/{bencher.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) / 1000

    engine.healthy = False
    bencher.start(score=50)
    await bencher.reaches("loading")
    before_mb = peak_mb()

    with bencher.model_log.open("ab") as log:
        log.write(b"\x1b[32mINFO\x1b[0m a request was served\r\n" * 600_000)
        log.truncate(5 * 10**8)  # the rest is one line, and takes no disk
    bencher.log(f"\n{EXIT_LINE}")
    await bencher.reaches("failed", seconds=150)

    assert peak_mb() - before_mb < 20


async def test_model_that_is_downloaded_later_is_neither_offered_nor_measured(bencher, engine):
    listed = [{"id": "stand-in", "max_model_len": 4096}, {"id": "lora", "parent": "stand-in"}]

    async def models(_):
        return web.json_response({"data": listed})

    await engine.stop()
    engine._models = models
    await engine.start()
    bencher.proxy = {"at_engine": 1}  # so the benchmark waits
    bencher.start(MODEL_NAME=None, BENCHMARK_SECONDS=1)
    await bencher.reaches("benchmarking")
    listed.insert(0, {"id": "b:70b"})
    await until(lambda: "set MODEL_NAME" in bencher.states[-1].warning)
    bencher.proxy = {}

    state = await bencher.reaches("ready")

    assert state.models == ("stand-in", "lora")
    assert state.context_lengths == {"stand-in": 4096, "lora": 4096}
    assert {call.payload["model"] for call in engine.calls} == {"stand-in"}
