import json
import resource

import psutil
import pytest

from tests.support.engine import StandInEngine
from tests.support.waiting import until
from workergate.settings import read_settings
from workergate_bencher.score.job_queue import enqueue, open_queue


@pytest.fixture
async def engine():
    async with StandInEngine(slots=2, token_s=0.0005) as stand_in:
        yield stand_in


@pytest.fixture
def queue(redis_url):
    return open_queue(read_settings({"REDIS_URL": redis_url}))


@pytest.mark.core
async def test_first_benchmark_is_an_rq_job_whose_score_is_kept(bencher, engine, queue):
    bencher.start()
    ready = await bencher.reaches("ready")

    details = json.loads((bencher.directory / ".has_benchmark.json").read_text())
    assert float(bencher.indicator.read_text()) == details["score"] == ready.score
    # The score adds the time of the prompts, which on this engine is only the machine's delay.
    answer_rate = (details["confirmation"] or details["steps"][-1])["throughput"]
    assert 0 < answer_rate <= 1.1 * 2 / 0.0005
    assert queue.finished_job_registry.get_job_ids() == [ready.benchmark.job_id]
    assert json.loads(ready.benchmark.report) == details
    assert len(set(engine.prompts())) == len(engine.calls)
    assert details["limits"]["load"] > 0
    assert ready.limits.load is None, "without a target, limits are only suggested"
    assert bencher.children() == []


async def test_bencher_killed_mid_benchmark_leaves_no_job_behind_and_starts_again(bencher, engine):
    engine.token_s = 1000
    bencher.start(SLO_TTFT_SECONDS=60)
    await until(lambda: engine.open, 60)

    await bencher.kill()
    await until(lambda: engine.calls[0].abandoned)
    assert not bencher.indicator.exists()
    engine.token_s = 0.0005
    bencher.start()

    assert (await bencher.reaches("ready")).limits.kv_usage == 0.95
    assert "failed" not in bencher.phases()


async def test_engine_that_dies_mid_benchmark_is_measured_when_it_is_back(bencher, engine):
    engine.token_s = 1000
    bencher.start()
    await until(lambda: engine.open, 60)

    await engine.stop()
    await bencher.reaches("failed")
    assert not bencher.indicator.exists()
    engine.token_s = 0.0005
    await engine.start()

    assert (await bencher.reaches("ready")).score > 0


async def test_benchmark_without_a_success_is_an_error_and_is_tried_again(bencher, engine):
    engine.key = "engine-secret"
    bencher.start(BENCHMARK_MODE="fixed")
    assert "answered 401 (check ENGINE_API_KEY)" in (await bencher.reaches("failed")).error

    engine.key = None

    await bencher.reaches("ready")


async def test_a_model_that_lacks_the_benchmarks_route_is_told_the_setting(bencher, engine):
    engine.lacks = {"/v1/completions"}
    bencher.start()

    assert "set BENCHMARK_ROUTE to one of" in (await bencher.reaches("failed")).error


async def test_rerun_waits_for_an_idle_worker_and_keeps_the_score_if_it_fails(
    bencher, engine, queue
):
    bencher.proxy = {"at_engine": 1, "score": 50}
    bencher.start(score=50)
    await bencher.reaches("ready")

    assert [enqueue(queue, "first"), enqueue(queue, "second")] == ["first", "first"]
    assert queue.count == 1
    await bencher.reaches("benchmarking")
    bencher.proxy = {"at_engine": 1}
    await bencher.heartbeats(2)
    assert "open requests: 1" in bencher.states[-1].waiting_for
    assert bencher.children() == []

    engine.key = "engine-secret"
    bencher.proxy = {}
    ready = await bencher.reaches("ready")
    assert ready.score == float(bencher.indicator.read_text()) == 50
    assert "the score stays" in ready.warning
    assert (ready.benchmark.job_id, "401" in ready.benchmark.error) == ("first", True)
    assert "failed" not in bencher.phases()


async def test_full_disk_costs_no_readiness_and_the_score_is_kept_later(bencher):
    """Stand-ins for a full disk: no file may grow, and Redis refuses writes."""
    await bencher.bus.redis.config_set("min-replicas-to-write", 1)
    bencher.start(BENCHMARK_MODE="fixed")
    process = psutil.Process(bencher.process.pid)
    process.rlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))

    ready = await bencher.reaches("ready")
    assert "cannot keep the score" in ready.warning
    assert not bencher.indicator.exists()

    process.rlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    await until(lambda: "cannot keep the score" not in bencher.states[-1].warning)
    assert float(bencher.indicator.read_text()) == ready.score
