"""A hosted worker.py whose engine logs a fatal line, or whose callback hangs."""

import asyncio

from aiohttp import web

from tests.support.engine import READY_LINE
from tests.support.hosting import ask, hosting
from tests.support.traffic import status_of
from tests.support.waiting import until

TRACEBACK = "Traceback (most recent call last):"
WITHOUT_HEALTH = """
    sample = BenchmarkConfig(dataset=[{"prompt": "sample", "handler": "sample"}], runs=1)
    worker_of(
        HandlerConfig("/serial", benchmark_config=sample),
        model_healthcheck_url=None,
        log_action_config=LogActionConfig(on_load=["startup complete"], on_error=["Traceback"]),
    ).run()
"""
BLOCKING = """
    import time

    def parse(payload):
        if payload.get("hang"):
            open("hangs", "w").close()
        while os.path.exists("hangs"):
            time.sleep(0.05)
        return payload

    worker_of(HandlerConfig("/parsed", benchmark_config=SAMPLE, request_parser=parse)).run()
"""


def answering(status, gate=None):
    async def handler(_):
        if gate:
            await gate.wait()
        return web.json_response({}, status=status)

    return handler


def errors(control_plane):
    return {status["error_msg"] for status in control_plane.statuses} - {""}


async def test_a_bad_requests_traceback_is_tested_in_turn_and_costs_no_request(
    make_worker, engine, control_plane
):
    engine.handlers = {"sample": answering(200, gate := asyncio.Event()), "bad": answering(500)}
    worker = await hosting(make_worker(), WITHOUT_HEALTH).start()

    assert (await ask(worker, "/serial", handler="bad"))[0] == 500
    worker.log(TRACEBACK)
    await until(lambda: "sample" in engine.prompts())
    behind = asyncio.create_task(ask(worker, "/serial"))

    async def it_waits():
        return (await status_of(worker))["waiting"] == 1

    await until(it_waits)
    gate.set()

    assert (await behind)[0] == 200
    assert engine.most_open == 1
    assert errors(control_plane) == set()


async def test_a_broken_engine_fails_the_worker_until_it_answers(
    make_worker, engine, control_plane
):
    engine.handlers["sample"] = answering(500)
    worker = await hosting(make_worker(PROBE_SECONDS=0.5), WITHOUT_HEALTH).start()

    worker.log(f"{TRACEBACK}\nRuntimeError: CUDA error")
    error = await until(control_plane.error)
    assert "/serial answered 500" in error
    assert "RuntimeError: CUDA error" in error
    assert (await ask(worker, "/serial"))[0] == 503

    engine.handlers["sample"] = answering(200)
    await until(control_plane.is_ready)
    assert (await ask(worker, "/serial"))[0] == 200


async def test_a_traceback_from_before_the_worker_started_is_tested_too(make_worker, engine):
    engine.handlers["sample"] = answering(200)
    worker = hosting(make_worker(), WITHOUT_HEALTH)
    worker.log(f"{READY_LINE}\n{TRACEBACK}")
    worker.spawn()

    await until(lambda: "sample" in engine.prompts(), 60)
    await until(worker.control_plane.is_ready)


async def test_a_hanging_callback_fails_the_worker_and_frees_the_requests_behind_it(
    make_worker, engine, control_plane
):
    worker = await hosting(make_worker(STALL_SECONDS=3), BLOCKING).start()
    stuck = asyncio.create_task(ask(worker, "/parsed", hang=True))
    await until((hangs := worker.directory / "hangs").exists)

    behind = await asyncio.gather(*(ask(worker, "/parsed") for _ in range(5)))

    assert [status for status, _ in behind] == [503] * 5
    assert (await stuck)[0] == 500, "or its client would send it to the next worker"
    assert "a callback has blocked the worker's file" in await until(control_plane.error)
    assert engine.calls == []

    hangs.unlink()
    await until(control_plane.is_ready)
    assert (await ask(worker, "/parsed"))[0] == 200


async def test_a_burst_of_slow_callbacks_is_no_hang(make_worker, control_plane):
    code = """
        import time

        def parse(payload):
            time.sleep(0.5)
            return payload

        worker_of(HandlerConfig("/slow", benchmark_config=SAMPLE, request_parser=parse)).run()
    """
    worker = await hosting(make_worker(STALL_SECONDS=4), code).start()

    answers = await asyncio.gather(*(ask(worker, "/slow") for _ in range(20)))

    assert ({status for status, _ in answers}, errors(control_plane)) == ({200}, set())
