import asyncio
import json

import pytest

from tests.support.engine import StandInEngine
from tests.support.waiting import until


@pytest.fixture
async def engine():
    async with StandInEngine(slots=2, token_s=0.0005) as stand_in:
        yield stand_in


def reports(worker):
    return [json.loads(path.read_text()) for path in worker.directory.glob("bench-*.json")]


async def test_bare_engine_gets_a_table_settings_json_and_a_chart(make_worker, engine):
    idle = make_worker(score=None, BACKEND=None, MODEL_SERVER_URL=None)

    done = await idle.command("bench", f"{engine.url}/", "--profile", "VLLM", "--seconds", "2")

    assert done.returncode == 0, done.stderr
    [report] = reports(idle)
    assert f"Score: {report['score']:,.1f}" in done.stdout
    assert "SLO_TTFT_SECONDS=" in done.stdout
    assert next(idle.directory.glob("bench-*.png")).read_bytes().startswith(b"\x89PNG")
    assert not idle.indicator.exists()


async def test_unreadable_metrics_stop_it_before_any_load_unless_waived(make_worker, engine):
    idle = make_worker(BACKEND="llama", BENCHMARK_MODE="fixed", BENCHMARK_SECONDS=1)

    refused = await idle.command("bench")
    assert (refused.returncode, engine.calls) == (1, [])
    assert "another engine's names" in refused.stderr
    assert "--no-metrics" in refused.stderr

    waived = await idle.command("bench", "--no-metrics")
    assert "no metrics: --no-metrics was given" in waived.stdout
    assert reports(idle)[0]["steps"][0]["running"] is None


async def test_without_a_worker_or_an_engine_it_says_what_to_give(make_worker):
    done = await make_worker(MODEL_SERVER_URL=None).command("bench")

    assert done.returncode == 1
    assert "an engine's URL, or the worker's STATE_DIR" in done.stderr


@pytest.mark.core
async def test_running_worker_finishes_its_request_and_reports_the_new_score(
    worker, engine, control_plane
):
    held = worker.call_in_background(hold="until the benchmark waits")
    await until(lambda: engine.open)
    bencher = worker.service("bencher")

    bench = asyncio.create_task(worker.command("bench", "--seconds", "2", BACKEND=None))
    await until(lambda: not control_plane.is_ready(), 60)
    assert await worker.call() == 503
    assert len(engine.calls) == 1
    engine.release("until the benchmark waits")

    done = await bench
    assert done.returncode == 0, done.stderr
    assert await held == 200
    score = reports(worker)[0]["score"]
    await until(lambda: control_plane.statuses[-1]["max_perf"] == score)
    assert float(worker.indicator.read_text()) == score
    assert worker.service("bencher") == bencher
    assert await worker.call() == 200
