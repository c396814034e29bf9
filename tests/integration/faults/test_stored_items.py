"""What is in Redis: an earlier release's data, another worker's, and items that cannot be used."""

import base64
import json
import shutil
from pathlib import Path

import msgspec
import pytest
from redis.asyncio import Redis

from tests.support.control_plane import StandInControlPlane
from tests.support.engine import StandInEngine
from tests.support.traffic import Traffic, assert_books_balance, status_of
from tests.support.waiting import until
from workergate.bus.redis_bus import Keys

FORMAT_1 = Path(__file__).parents[2] / "samples/format-1/redis.json"
pytestmark = pytest.mark.core


@pytest.fixture
async def redis(redis_url):
    async with Redis.from_url(redis_url, protocol=2) as client:
        yield client


async def set_aside(worker, count):
    async def counted():
        status = await status_of(worker)
        return status["set_aside"] == count and status

    assert "set aside in Redis" in (await until(counted))["warning"]


async def test_the_books_stored_in_format_1_are_delivered(make_worker, redis, redis_url):
    for key, stored in json.loads(FORMAT_1.read_text()).items():
        if "string" in stored:
            await redis.set(key, base64.b64decode(stored["string"]))
        for member in stored.get("zset", ()):
            await redis.zadd(key, {base64.b64decode(member): 0})
        for entry_id, entry in stored.get("stream", {}).items():
            await redis.xadd(key, {k: base64.b64decode(v) for k, v in entry.items()}, id=entry_id)

    plane = (await make_worker(REDIS_URL=redis_url, CONTAINER_ID=7).start()).control_plane

    # Three were waiting to be deleted, two were still events, and one is a session of that boot.
    await until(lambda: plane.total("cur_perf") == 5 * 10 + 250 and len(plane.deletions) == 6)
    assert sorted((d["request_idx"], d["success"]) for d in plane.deletions) == [
        (index, True) for index in range(1, 7)
    ]
    assert await redis.zcard(Keys("7").used_tickets) == 3


async def test_workers_that_share_a_redis_stay_apart_and_leave_its_owner_alone(
    make_worker, redis, redis_url
):
    await redis.hset("rq:job:benchmark", "data", "the owner's")
    shared = {"REDIS_URL": redis_url, "BENCHMARK_SECONDS": 1, "MAX_CONCURRENCY": 1}
    shared["WORKLOAD_MODE"] = "requested"
    first = await make_worker(CONTAINER_ID=1, score=None, **shared).start()
    async with StandInEngine() as engine, StandInControlPlane() as plane:
        engine.healthy = False
        second = make_worker(engine, plane, CONTAINER_ID=2, score=5, **shared)
        second.spawn()
        await until(lambda: engine.probes > 8 and plane.statuses)
        assert not plane.is_ready()
        engine.healthy = True
        await until(plane.is_ready)

        async with Traffic(first) as one, Traffic(second) as other:
            pass

        await assert_books_balance(first, one.tickets)
        await assert_books_balance(second, other.tickets)
        assert plane.last["max_perf"] == 5 != first.control_plane.last["max_perf"]
    assert await redis.hgetall("rq:job:benchmark") == {b"data": b"the owner's"}


async def test_a_second_worker_with_the_same_id_stops_until_the_first_is_gone(
    make_worker, redis_url
):
    first = await make_worker(CONTAINER_ID=1, REDIS_URL=redis_url).start()
    async with StandInControlPlane() as plane:
        second = make_worker(control_plane=plane, CONTAINER_ID=1, REDIS_URL=redis_url)
        async with Traffic(first) as traffic:
            for command in ("up", "proxy", "reporter", "bencher"):
                done = await second.command(command)
                said = done.stdout + done.stderr
                assert (done.returncode, "Traceback" in said) == (1, False), said
                assert f"the worker at {first.url} already has the id 1" in said

        await assert_books_balance(first, traffic.tickets)
        assert (set(traffic.statuses), plane.deletions, plane.is_ready()) == ({200}, [], False)
        assert not any(status["error_msg"] for status in plane.statuses)
        first.kill()
        await second.start()
        assert await second.call() == 200


async def test_the_file_of_unwritten_requests_in_format_1_is_delivered(make_worker):
    worker = make_worker()
    shutil.copy(FORMAT_1.with_name("unwritten-proxy.v1"), worker.directory)

    plane = (await worker.start()).control_plane

    await until(lambda: len(plane.deletions) == 3)
    assert {each["status"] for each in plane.deletions} == {"Success"}


async def test_items_that_cannot_be_read_are_set_aside(make_worker, redis, redis_url):
    keys = Keys("7")
    await redis.set(keys.ledger, b"\xc1")
    await redis.set(keys.sessions, "[" * 2000 + "]" * 2000)
    await redis.xadd(keys.events, {"what": "ever"}, id="5-1")
    await redis.xadd(keys.events, {"batch": msgspec.msgpack.encode([[[1, 9]]])}, id="5-2")
    await redis.xadd(keys.deletions, {"ends": "?"}, id="9-0")
    worker = await make_worker(REDIS_URL=redis_url, CONTAINER_ID=7).start()

    async with Traffic(worker) as traffic:
        for signal in (b"\xc1", msgspec.msgpack.encode({"type": "of a later release"})):
            assert await redis.publish(keys.signals, signal) == 3
        await traffic.more()

    await assert_books_balance(worker, traffic.tickets)
    await set_aside(worker, 5)
    assert "restarting" not in worker.output()


async def test_a_deletion_that_is_always_refused_holds_up_no_other(worker, control_plane):
    refused = worker.ticket()
    control_plane.refuses = {refused["request_idx"]}

    async with Traffic(worker) as traffic:
        assert await worker.call(refused) == 200
        await set_aside(worker, 1)

    await until(lambda: len(control_plane.deletions) == len(traffic.tickets))
    deleted = sorted(each["request_idx"] for each in control_plane.deletions)
    assert deleted == [ticket["request_idx"] for ticket in traffic.tickets]
