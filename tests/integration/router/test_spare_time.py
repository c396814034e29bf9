"""Real workers give a batch their spare time. Their engines, and Vast, are stand-ins."""

import asyncio
import collections

import pytest

from tests.support.batches import COMPLETIONS, Batches, line
from tests.support.engine import StandInEngine
from tests.support.router import until_ready, write_teams
from tests.support.waiting import until
from workergate.vast.extensions import SPARE_HEADER


@pytest.fixture
def fleet(start_router, make_worker, http, state_dir):
    async def start(*engines, **settings):
        write_teams(state_dir)
        router = await start_router()
        for engine in engines:
            make_worker(engine, REPORT_ADDR=router.url, **settings).spawn()
        await until_ready(http, router.url, workers=len(engines))
        return router

    return start


def held(count, hold="lines"):
    return [line(n, hold=hold) for n in range(count)]


@pytest.mark.parametrize("limit", [4, None])
async def test_live_requests_stop_lines_that_then_run_again(fleet, limit):
    async with StandInEngine(slots=4) as engine:
        router = await fleet(engine, MAX_CONCURRENCY=limit)
        async with Batches.at(router.url) as api:
            batch = await api.start(held(12))
            await until(lambda: engine.running == 4)

            async def knows_the_slots():
                return (await router.call("/fleet"))[1]["workers"][0]["concurrency"] == 4

            await until(knows_the_slots)
            for _ in range(5):  # more often than a line has attempts
                await until(lambda: engine.running == 4)
                live = router.call(COMPLETIONS, {"prompt": "live", "max_tokens": 1})
                assert (await asyncio.wait_for(live, 20))[0] == 200
            assert not any(call.abandoned for call in engine.calls[:3])
            engine.release("lines")
            output, _ = await api.results(batch)

    assert len(output) == 12
    assert sum(call.abandoned for call in engine.calls) >= 5
    assert (await router.usage())["default"][0] == 12 + 5


async def test_lines_give_way_to_a_ticket_under_a_latency_target_and_outlive_a_drain(
    start_router, make_worker, http
):
    router = await start_router()
    settings = {"REPORT_ADDR": router.url, "MAX_CONCURRENCY": 2, "SLO_TTFT_SECONDS": 1}
    async with StandInEngine() as first, StandInEngine() as second, Batches.at(router.url) as api:
        stopping = make_worker(first, DRAIN_SECONDS=2, **settings)
        stopping.spawn()
        await until_ready(http, router.url, workers=1)
        batch = await api.start(held(8))
        await until(lambda: first.running == 2)

        envelope = {"auth_data": await router.ticket(), "payload": {"prompt": "live"}}
        async with http.post(stopping.url + COMPLETIONS, json=envelope) as reply:
            assert reply.status == 200
        second.release("lines")
        make_worker(second, **settings).spawn()
        stopping.process.terminate()

        assert len((await api.results(batch))[0]) == 8


async def test_lines_that_cannot_be_stopped_leave_a_slot(fleet, engine):
    router = await fleet(engine, BACKEND="llama", MAX_CONCURRENCY=4)
    async with Batches.at(router.url) as api:
        batch = await api.start(held(12))
        await until(lambda: engine.running == 3)

        live = router.call(COMPLETIONS, {"prompt": "live", "max_tokens": 1})
        assert (await asyncio.wait_for(live, 20))[0] == 200
        engine.release("lines")
        await api.results(batch)

    assert len(engine.calls) == 13


async def test_of_workers_with_one_slot_one_stays_free(fleet):
    async with StandInEngine() as first, StandInEngine() as second:
        router = await fleet(first, second, BACKEND="llama", MAX_CONCURRENCY=1)
        async with Batches.at(router.url) as api:
            await api.start(held(12))
            await until(lambda: first.running or second.running)

            for _ in range(4):
                live = router.call(COMPLETIONS, {"prompt": "live", "max_tokens": 1})
                assert (await asyncio.wait_for(live, 20))[0] == 200

            assert first.running + second.running == 1


async def test_teams_share_the_spare_time_and_an_earlier_deadline_goes_first(fleet):
    async with StandInEngine(slots=2, token_s=0.05) as engine:
        router = await fleet(engine, MAX_CONCURRENCY=2)
        async with (
            Batches.at(router.url, "key-of-red") as red,
            Batches.at(router.url, "key-of-blue") as blue,
        ):
            for _ in range(3):
                await red.start([line(n, prompt="red", max_tokens=2) for n in range(500)])
            await until(lambda: len(engine.calls) > 20)
            await blue.start([line(n, prompt="blue") for n in range(500)])
            await until(lambda: engine.prompts().count("blue") > 110)
            counts = collections.Counter(engine.prompts()[-120:])

            await red.results(await red.start([line("urgent")], "1h"), seconds=20)

    assert 1.4 < counts["blue"] / counts["red"] < 2.8  # red's lines take twice as long


async def test_vast_hears_of_a_batch_only_what_its_deadline_needs(
    start_router, stand_in_vast, make_worker
):
    vast, endpoint = stand_in_vast, stand_in_vast.add_endpoint("chat")
    router = await start_router(VAST_ENDPOINTS="a=chat", **vast.env)

    def tickets():
        return {call.reply["request_idx"] for call in vast.asked("/route/") if call.reply}

    def told(name):
        return sum(status.get(name, 0) for status in vast.statuses)

    async with Batches.at(router.url) as api, StandInEngine(token_s=0.002) as engine:
        lines = [line(n, max_tokens=10) for n in range(200)]
        batch = await api.start(lines)
        await until(lambda: len(vast.asked("/route/")) > 3)
        assert len(tickets()) == 1  # with no worker, it asks for one
        engine.model = "a"
        await make_worker(
            engine, vast, MODEL_NAME="a", MAX_CONCURRENCY=4, **vast.rent(endpoint)
        ).start()

        assert len((await api.results(batch))[0]) == 200
        await until(lambda: told("new_load"))
        assert len(tickets()) <= 5
        assert told("new_load") + told("rej_load") <= 10 * len(tickets())

        engine.token_s = 0.05  # so these would take 25 s
        await api.until(await api.start(lines, "10s"), "expired")
        assert len(tickets()) > 20
        await until(lambda: told("new_load") > 100)


async def test_a_batch_that_is_behind_asks_vast_past_lines_that_can_wait(
    start_router, stand_in_vast
):
    vast = stand_in_vast
    vast.add_endpoint("chat")
    router = await start_router(VAST_ENDPOINTS="a=chat", **vast.env)

    def tickets():
        return {call.reply["request_idx"] for call in vast.asked("/route/") if call.reply}

    async with Batches.at(router.url) as api:
        await api.start(list(map(line, range(50))))
        await until(tickets)  # this one keeps a worker

        await api.start(list(map(line, range(50))), "30s")

        await until(lambda: len(tickets()) > 1, 20)


async def test_lines_that_are_load_keep_no_live_request_out(make_worker, engine, control_plane):
    worker = make_worker(ENGINE_PROFILE="mine.yaml", MAX_CONCURRENCY=4)
    (worker.directory / "mine.yaml").write_text(
        "{score: 0.01, max_queue_time: 5, health: {route: /health}, routes: {/v1/completions: {}}}"
    )
    await worker.start()

    async def send_line():
        payload = {"prompt": "line", "hold": "it"}
        envelope = {"auth_data": worker.ticket(), "payload": payload}
        headers = {SPARE_HEADER: "due, load"}
        async with worker.http.post(worker.url + COMPLETIONS, json=envelope, headers=headers):
            pass

    sending = asyncio.create_task(send_line())
    await until(lambda: control_plane.last["cur_load"])

    assert await worker.call() == 200

    engine.release("it")
    await sending


async def test_a_line_calls_off_the_benchmark_that_follows_a_first_score(fleet):
    async with StandInEngine(4, 0.0005) as engine:
        router = await fleet(engine, score=None, MAX_CONCURRENCY=4)
        await until(lambda: not engine.open)
        engine.token_s = 1000
        await until(lambda: engine.open, 90)
        measuring, engine.token_s = engine.calls[-1], 0

        async with Batches.at(router.url) as api:
            output, _ = await api.results(await api.start([line(n) for n in range(3)]))

    assert (len(output), measuring.abandoned) == (3, True)
