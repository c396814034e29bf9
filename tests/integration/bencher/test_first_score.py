"""A new worker serves on a first score, and runs the full benchmark while it is idle."""

import json

import pytest

from tests.support.traffic import status_of
from tests.support.waiting import until

pytestmark = pytest.mark.timeout(300)


def stored(worker):
    return json.loads((worker.directory / ".has_benchmark.json").read_text())


async def new_worker(make_worker, **env):
    """Return a serving worker that had no score. Its engine does up to 8,000 a second."""
    worker = make_worker(score=None, MAX_CONCURRENCY=4, **env)
    worker.engine.token_s = 0.0005
    return await worker.start()


async def next_benchmark_request(engine):
    """Return a request of the benchmark in service. The engine never answers it."""
    await until(lambda: not engine.open)
    engine.token_s = 1000
    await until(lambda: engine.open, 90)
    engine.token_s = 0
    return engine.calls[-1]


async def test_the_full_benchmark_follows_a_restart_and_is_no_load(make_worker, control_plane):
    worker = await new_worker(make_worker)
    assert (await status_of(worker))["score_is_first"]
    assert "a first estimate" in (await worker.command("status")).stdout
    worker.kill()
    first = stored(worker)

    await worker.start()
    heard = len(control_plane.statuses)
    assert stored(worker) == first
    await until(lambda: not stored(worker)["is_first"], 150)

    assert first["is_first"]
    assert all(status["max_perf"] for status in control_plane.statuses[heard:])
    assert not any(status["new_load"] or status["cur_load"] for status in control_plane.statuses)
    await until(lambda: float(worker.indicator.read_text()) == stored(worker)["score"])


async def test_a_number_that_is_written_during_the_full_benchmark_stays(make_worker):
    worker = await new_worker(make_worker)
    await until(lambda: "measuring further" in worker.output(), 90)

    worker.indicator.write_text("77")

    await until(lambda: "counts after a restart" in worker.output(), 150)
    assert worker.indicator.read_text() == "77"


async def test_a_request_calls_the_full_benchmark_off(make_worker, engine):
    worker = await new_worker(make_worker)
    measuring = await next_benchmark_request(engine)

    assert await worker.call() == 200

    assert measuring.abandoned
    assert stored(worker)["is_first"]


async def test_a_bencher_that_is_killed_while_it_measures_holds_no_client(make_worker, engine):
    worker = await new_worker(make_worker)
    measuring = await next_benchmark_request(engine)

    worker.service("bencher").kill()

    assert await worker.call() == 200
    await until(lambda: measuring.abandoned)
    await next_benchmark_request(engine)
    assert stored(worker)["is_first"]


async def test_a_failed_full_benchmark_is_only_a_warning_and_a_new_model_gets_its_own(
    make_worker, engine, control_plane
):
    worker = await new_worker(make_worker, MODEL_NAME=None)
    heard = len(control_plane.statuses)
    engine.lacks.add("/v1/completions")

    await until(lambda: "so the score stays" in worker.output(), 90)

    assert (await status_of(worker))["state"] == "ready"
    assert all(each["max_perf"] for each in control_plane.statuses[heard:])
    assert not any(each["error_msg"] for each in control_plane.statuses)
    engine.lacks.clear()
    engine.model = "another"
    await until(lambda: worker.output().count("measuring further") == 2, 90)


async def test_a_first_score_that_cannot_be_stored_is_refined_too(make_worker):
    worker = make_worker(score=None, MAX_CONCURRENCY=4)
    (worker.directory / ".has_benchmark.json").mkdir()

    await worker.start()

    await until(lambda: "measuring further" in worker.output(), 60)
    assert "cannot keep the score" in worker.output()


async def test_bench_replaces_a_first_score(make_worker):
    worker = await new_worker(make_worker)

    result = await worker.command("bench", "--seconds", "2")

    assert result.returncode == 0, result.stderr
    assert not stored(worker)["is_first"]
