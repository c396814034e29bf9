"""A profile's async hooks, and its routes' own queues and limits."""

import asyncio

from tests.support.hosting import ask
from tests.support.waiting import until

HOOKS = """
import asyncio, pathlib
from workergate.hooks import PayloadError, Reply

async def parse(payload, settings):
    if "refuse" in payload:
        raise PayloadError("as asked")
    if "waits" in payload:
        pathlib.Path("waiting").touch()
        try:
            await asyncio.Event().wait()
        finally:
            pathlib.Path("cancelled").touch()
    return {"max_tokens": 3}

async def weigh(payload, settings):
    await asyncio.sleep(0)
    return 11 * payload["max_tokens"]

async def respond(reply, payload, settings):
    return Reply(200, b"%d" % payload["max_tokens"])
"""


def with_profile(worker, text):
    (worker.directory / "mine.py").write_text(HOOKS)
    (worker.directory / "mine.yaml").write_text(f"health: {{route: /health}}\n{text}")
    worker.env |= {"ENGINE_PROFILE": "mine.yaml", "BENCHMARK_SECONDS": 1}
    return worker


async def test_async_hooks_are_measured_and_hold_up_no_other_request(make_worker, control_plane):
    profile = """
routes:
  /run: {parse: "mine:parse", workload: "mine:weigh", response: "mine:respond",
         benchmark: {payload: {}}}
"""
    worker = await with_profile(make_worker(score=None), profile).start()
    waiting = asyncio.create_task(ask(worker, "/run", waits=True))
    await until((worker.directory / "waiting").exists)

    assert await ask(worker, "/run") == (200, 3)
    await until(lambda: control_plane.total("cur_perf") == 33)
    status, refusal = await ask(worker, "/run", refuse=True)
    assert (status, refusal["error"]) == (422, "payload: as asked")

    waiting.cancel()
    await until((worker.directory / "cancelled").exists)


async def test_each_route_has_its_own_queue_and_limit(make_worker, engine, control_plane):
    profile = """
score: 10
max_concurrency: 2
max_queue_time: 1000
routes:
  /shared: {}
  /serial: {parallel: false}
  /also-serial: {parallel: false}
  /parallel: {parallel: true}
  /impatient: {parallel: true, max_queue_time: 5}
"""
    worker = await with_profile(make_worker(), profile).start()
    routes = ["/shared"] * 3 + ["/serial", "/also-serial"] + ["/parallel"] * 4
    calls = [worker.call_in_background(route=route, hold="all") for route in routes]

    await until(lambda: control_plane.last["num_requests_working"] == len(routes))
    await until(lambda: engine.open == 2 + 1 + 4)
    assert await worker.call(route="/impatient") == 429
    assert engine.most_open == 7

    engine.release("all")
    assert await asyncio.gather(*calls) == [200] * len(routes)
