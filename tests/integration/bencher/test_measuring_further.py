"""A score whose sweep ran out of time is measured further while the worker is idle."""

import json

from tests.support.traffic import status_of
from tests.support.waiting import until

NOTE = (
    "the time ran out at 2 at once while throughput was still growing, so the score may be low; "
    "a worker measures further when idle"
)


async def with_a_low_score(make_worker, seconds=2):
    """Return a worker whose engine does up to 8,000 a second, and which has stored 50."""
    worker = make_worker(score=None, BENCHMARK_SECONDS=2, MAX_CONCURRENCY=4)
    worker.engine.token_s = 0.0005
    await worker.start()
    worker.kill()
    details = worker.directory / ".has_benchmark.json"
    low = {"score": 50, "seconds": seconds, "notes": [NOTE], "can_yield": True}
    details.write_text(json.dumps(json.loads(details.read_text()) | low))
    worker.indicator.write_text("50")
    return await worker.start()


async def test_an_idle_worker_raises_the_score_and_stays_ready(make_worker, control_plane):
    worker = await with_a_low_score(make_worker)
    first = len(control_plane.statuses)

    await until(lambda: control_plane.statuses[-1]["max_perf"] > 1000, 90)

    assert all(status["max_perf"] for status in control_plane.statuses[first:])
    assert not any(status["new_load"] for status in control_plane.statuses)
    assert float(worker.indicator.read_text()) > 1000
    assert "ran out" not in (await status_of(worker))["warning"]


async def test_a_request_is_served_and_calls_the_measurement_off(make_worker, engine):
    worker = await with_a_low_score(make_worker)
    engine.token_s = 1000
    await until(lambda: engine.open, 90)
    measuring, engine.token_s = engine.calls[-1], 0

    assert await worker.call() == 200

    assert measuring.abandoned  # before the request took a slot
    assert worker.indicator.read_text() == "50"


async def test_the_next_sweep_is_longer_than_the_one_that_gave_the_score(make_worker):
    worker = await with_a_low_score(make_worker, seconds=8)

    await until(lambda: "measuring further" in worker.output(), 90)

    assert "for up to 32 s" in worker.output()
