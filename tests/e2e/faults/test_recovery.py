"""Lost data, full disks, an absent control plane, and the whole bundle stopping, under traffic."""

import asyncio

import pytest

from tests.e2e.faults.bundle import POLL_S, SERVICES, fetch
from tests.support.waiting import until

pytestmark = pytest.mark.docker


async def test_redis_comes_back_without_its_data(bundle, traffic):
    stream = await traffic.open_stream()
    safe = await traffic.checkpoint()

    async with bundle.without("redis", "killed"):
        unacknowledged = traffic.results.keys() - safe - {stream}
        await bundle.on_disks("echo garbage >redis/appendonlydir/appendonly.aof.manifest")
        await traffic.until_served()
    await bundle.until_ready()
    await traffic.until_served()
    await traffic.checkpoint(but=unacknowledged)
    await bundle.until_reported(
        lambda status: stream in status["working_request_idxs"], "the stream is still open"
    )
    await traffic.release(stream)

    await traffic.assert_exact_books(repeats=True, lost=unacknowledged)
    assert set(traffic.results.values()) == {200}


async def test_a_full_disk_delays_the_books_and_loses_nothing(bundle, traffic):
    stream = await traffic.open_stream()

    await bundle.on_disks("for disk in *; do ! cat /dev/zero >$disk/filler; done")
    try:
        redis = bundle.container("redis")
        failed = b"aof_last_write_status:err"
        await until(lambda: failed in redis.exec_run("redis-cli info").output, pause_s=0.5)
        await traffic.until_answered(200, 40)
        await traffic.release(stream)
    finally:
        await bundle.on_disks("rm */filler")

    await traffic.assert_exact_books()
    assert set(traffic.results.values()) == {200}


@pytest.mark.parametrize("fault", ["paused", "disconnected"])
async def test_a_benchmark_that_is_interrupted_still_ends_in_a_score(bundle, traffic, fault):
    async def is_benchmarking():
        return (await fetch("GET", f"{bundle.engine_url}/state"))["open"]

    async with bundle.without("bencher", "killed"):
        await bundle.on_disks("rm state/.has_benchmark")
    await traffic.until_answered(503, 3)
    await until(is_benchmarking, pause_s=POLL_S)

    async with bundle.without("bencher", fault):
        await traffic.until_answered(503, 60)
    await traffic.until_served()

    await traffic.assert_exact_books()
    await bundle.on_disks("grep -q '[1-9]' state/.has_benchmark")


async def test_every_container_restarts_by_itself_after_a_crash(bundle, traffic):
    def started_at(service):
        return bundle.container(service).attrs["State"]["StartedAt"]

    stream = await traffic.open_stream()
    safe = await traffic.checkpoint()
    before = {service: started_at(service) for service in SERVICES}

    for service in SERVICES:
        # From within, because Docker takes its own `kill` for a wish to stop the container.
        crash = bundle.container(service).exec_run
        await asyncio.to_thread(crash, ["sh", "-c", "kill -KILL -1"])
    await until(
        lambda: all(started_at(service) != before[service] for service in SERVICES), pause_s=POLL_S
    )
    unflushed = traffic.results.keys() - safe - {stream}
    await bundle.until_ready()
    await traffic.until_served()

    await traffic.assert_exact_books(
        repeats=True, lost=unflushed | traffic.refused_by_a_new_proxy()
    )
    assert set((await traffic.settlements())[stream]) == {"Error"}


async def test_stop_finishes_streams_and_reports_in_order_and_start_resumes(bundle, traffic):
    stream = await traffic.open_stream()

    stopping = asyncio.create_task(bundle.run_compose("stop"))
    try:
        await traffic.until_answered(503, 10)
        assert {bundle.container(service).status for service in SERVICES} == {"running"}
        await traffic.release(stream)
        await stopping

        assert traffic.results[stream] == 200
        await traffic.assert_exact_books()
        assert (await bundle.records())["statuses"][-1]["max_perf"] == 0
        states = {service: bundle.container(service).attrs["State"] for service in SERVICES}
        order = sorted(SERVICES, key=lambda service: states[service]["FinishedAt"])
        assert order[0] == "proxy"
        assert order.index("bencher") < order.index("engine")
        assert order.index("reporter") < order.index("redis")
        assert [states[service]["ExitCode"] for service in SERVICES[:4]] == [0, 0, 0, 0]
    finally:
        await stopping
        await bundle.run_compose("start")
    await bundle.until_ready()


async def test_a_backlog_outlives_a_restart_of_the_whole_bundle(bundle, traffic):
    await fetch("POST", f"{bundle.records_url}/down")
    try:
        await bundle.until_status(lambda status: status["backlog"] > 20, "a backlog builds up")
        await bundle.run_compose("stop")
        await bundle.run_compose("start")
        await traffic.until_answered(503, 3)
    finally:
        await fetch("POST", f"{bundle.records_url}/up")
    await traffic.until_served()

    await traffic.assert_exact_books(repeats=True, lost=traffic.refused_by_a_new_proxy())
