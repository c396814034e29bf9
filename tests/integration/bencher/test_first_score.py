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


async def test_a_request_calls_the_full_benchmark_off(make_worker, engine):
    worker = await new_worker(make_worker)
    await until(lambda: not engine.open)
    engine.token_s = 1000
    await until(lambda: engine.open, 90)
    measuring, engine.token_s = engine.calls[-1], 0

    assert await worker.call() == 200

    assert measuring.abandoned
    assert stored(worker)["is_first"]


async def test_bench_replaces_a_first_score(make_worker):
    worker = await new_worker(make_worker)

    result = await worker.command("bench", "--seconds", "2")

    assert result.returncode == 0, result.stderr
    assert not stored(worker)["is_first"]
