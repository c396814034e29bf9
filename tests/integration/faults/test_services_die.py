"""Each service is killed or frozen under traffic. Afterwards the books must balance."""

import asyncio
import os
import subprocess

import msgspec
import pytest
from redis.asyncio import Redis

from tests.support.engine import READY_LINE
from tests.support.traffic import Traffic, assert_books_balance, status_of
from tests.support.waiting import until
from tests.support.worker import Worker
from workergate.bus.events import Batch
from workergate.bus.redis_bus import Keys
from workergate.bus.writer import Writer


def redis_of(worker):
    return Redis(unix_socket_path=str(worker.directory / "redis.sock"))


async def missed(worker, service):
    return not (await status_of(worker))["services"][service]["alive"]


@pytest.mark.parametrize("name", ["reporter", "bencher", "redis-server"])
async def test_requests_are_served_and_booked_while_a_service_is_killed(
    worker, control_plane, name
):
    async with Traffic(worker) as traffic:
        # A reporter that dies between an acknowledgement and its note of it repeats that report.
        control_plane.fault = "down"
        await until(lambda: control_plane.refused > 2)
        victim = worker.service(name)
        victim.kill()
        await until(lambda: worker.service(name) not in (None, victim))
        control_plane.fault = None
        await traffic.more(100)

    assert set(traffic.statuses) == {200}
    await assert_books_balance(worker, traffic.tickets)
    since_ready = [status for status in control_plane.statuses if status["loadtime"]]
    assert {(status["max_perf"], status["error_msg"]) for status in since_ready} == {(1e9, "")}
    assert len({status["loadtime"] for status in since_ready}) == 1
    assert control_plane.last["num_requests_recieved"] == len(traffic.tickets)


@pytest.mark.parametrize("name", ["reporter", "bencher", "redis-server"])
async def test_requests_are_served_and_booked_while_a_service_is_frozen(
    make_worker, engine, control_plane, name
):
    worker = await make_worker(PROXY_SILENCE_SECONDS=4).start()
    long_request = worker.call_in_background(ticket := worker.ticket(), hold="long")
    async with Traffic(worker) as traffic:
        # A reporter that sleeps through an acknowledgement until it times out repeats that report.
        control_plane.fault = "down"
        await until(lambda: control_plane.refused > 2)
        worker.service(name).suspend()
        await traffic.more()
        control_plane.fault = None
        await traffic.more(380)  # longer than the proxy may be silent
        worker.service(name).resume()
        await traffic.more(100)
    engine.release("long")

    assert (await long_request, set(traffic.statuses)) == (200, {200})
    await assert_books_balance(worker, [ticket, *traffic.tickets])


async def test_statuses_keep_coming_while_redis_is_away(worker, control_plane):
    worker.service("redis-server").suspend()
    await until(lambda: missed(worker, "redis"))
    heard = len(control_plane.statuses)

    await until(lambda: len(control_plane.statuses) > heard)

    assert control_plane.is_ready()


@pytest.mark.core
async def test_a_killed_proxys_requests_close_as_errors(worker, control_plane):
    worker.call_in_background(ticket := worker.ticket(), hold="forever")
    await until(lambda: control_plane.last["cur_load"])

    await worker.restart_proxy()

    assert (await control_plane.deletion_of(ticket))["status"] == "Error"
    await until(lambda: control_plane.last["cur_load"] == 0)
    assert await worker.call() == 200


@pytest.mark.core
async def test_a_proxy_that_is_killed_while_redis_is_away_loses_nothing(worker, control_plane):
    opening = {"auth_data": (session := worker.ticket(cost=10)), "payload": {"lifetime": 3600}}
    async with worker.http.post(f"{worker.url}/session/create", json=opening) as reply:
        claim = {"session_id": (await reply.json())["session_id"], "session_auth": session}
    # A report whose acknowledgement Redis has not stored would be repeated after the kill.
    await until(lambda: control_plane.total("new_load") and not control_plane.last["new_load"])
    worker.service("redis-server").suspend()

    async with Traffic(worker) as traffic:
        await worker.http.post(f"{worker.url}/session/end", json=claim)
        await traffic.more()
    last = worker.ticket(full=True)
    assert await worker.call(last) == 200

    def is_in_the_file():
        records = Writer(None, worker.directory / "unwritten-proxy.v1", 0).left_over
        added = [each for record in records for each in record if each[0] == "XADD"]
        return added and added[-1][-1] == len(traffic.tickets) + 2  # its count of ends

    await until(is_in_the_file)
    worker.kill()
    await worker.start()

    assert await worker.call(last) == 401
    await assert_books_balance(worker, [session, *traffic.tickets, last])
    assert {each["status"] for each in control_plane.deletions} == {"Success"}
    async with worker.http.post(f"{worker.url}/session/health", json=claim) as reply:
        assert await reply.json() == {"ok": False}
    assert not is_in_the_file()


async def test_a_frozen_proxys_requests_are_settled_once(make_worker, engine, control_plane):
    worker = await make_worker(PROXY_SILENCE_SECONDS=3).start()
    call = worker.call_in_background(frozen := worker.ticket(), hold="late")
    await until(lambda: control_plane.last["cur_load"])

    worker.service("proxy").suspend()
    assert (await control_plane.deletion_of(frozen))["status"] == "Error"
    await until(lambda: (control_plane.last["cur_load"], control_plane.last["max_perf"]) == (0, 0))
    worker.service("proxy").resume()
    engine.release("late")

    later = worker.ticket()
    assert [await call, await worker.call(later)] == [200, 200]
    await control_plane.deletion_of(later)
    await until(lambda: control_plane.total("cur_perf"))
    assert (len(control_plane.deletions), control_plane.total("new_load")) == (2, 20)


async def test_a_proxy_whose_events_return_before_its_heartbeat_keeps_its_new_requests(
    make_worker, engine, control_plane
):
    """After a cut in the network, the heartbeat may still be waiting on a dead connection."""
    worker = await make_worker(PROXY_SILENCE_SECONDS=4).start()
    async with redis_of(worker) as redis:
        await redis.execute_command("ACL SETUSER default -publish")
        await until(lambda: control_plane.last["max_perf"] == 0)

        call = worker.call_in_background(ticket := worker.ticket(), hold="new")
        await until(lambda: control_plane.last["cur_load"] or control_plane.deletions)
        await redis.execute_command("ACL SETUSER default +publish")
    engine.release("new")

    assert await call == 200
    assert (await control_plane.deletion_of(ticket))["status"] == "Success"


@pytest.mark.parametrize("reporter_too", [False, True])
async def test_open_requests_are_announced_again_when_redis_has_lost_its_data(
    worker, engine, control_plane, reporter_too
):
    used = worker.ticket(full=True)
    call = worker.call_in_background(used, hold="open")
    await until(lambda: control_plane.last["cur_load"])

    if reporter_too:
        worker.service("reporter").kill()
    async with redis_of(worker) as redis:
        await redis.flushall()
    heard = len(control_plane.statuses)
    await until(lambda: any(status["cur_load"] == 10 for status in control_plane.statuses[heard:]))
    engine.release("open")

    assert await call == 200
    assert (await control_plane.deletion_of(used))["status"] == "Success"
    await until(lambda: control_plane.last["cur_load"] == 0)
    await worker.restart_proxy()
    assert await worker.call(used) == 401
    assert len(control_plane.deletions) == 1


async def test_a_dead_engine_gets_502_then_an_error_and_the_worker_recovers(
    make_worker, engine, control_plane
):
    worker = await make_worker(PROBE_SECONDS=1).start()
    cut = worker.call_in_background(ticket := worker.ticket(), hold="forever")
    await until(lambda: engine.open)

    await engine.stop()

    assert await cut == 502
    assert (await control_plane.deletion_of(ticket))["status"] == "Error"
    await until(control_plane.error)
    async with worker.post() as reply:
        assert (reply.status, reply.headers["Retry-After"]) == (503, "2")
    await engine.start()
    worker.log(READY_LINE)
    await until(control_plane.is_ready)
    assert await worker.call() == 200


@pytest.mark.parametrize("fault", ["down", "garbage", "slow"])
async def test_nothing_is_lost_to_a_faulty_control_plane(worker, control_plane, fault):
    async with Traffic(worker) as traffic:
        control_plane.fault, control_plane.delay_s = (None, 0.7) if fault == "slow" else (fault, 0)
        await traffic.more(200)
        control_plane.fault = None

    assert set(traffic.statuses) == {200}
    await assert_books_balance(worker, traffic.tickets)


async def test_a_reporter_that_starts_without_redis_reports_no_made_up_load(worker, control_plane):
    worker.call_in_background(hold="open")
    await until(lambda: control_plane.last["cur_load"])
    loadtime, heard = control_plane.last["loadtime"], len(control_plane.statuses)

    worker.service("redis-server").suspend()
    worker.service("reporter").kill()
    await until(lambda: not control_plane.is_ready())
    worker.service("redis-server").resume()
    await until(control_plane.is_ready)

    ready = [status for status in control_plane.statuses[heard:] if status["max_perf"]]
    assert {(status["loadtime"], status["cur_load"]) for status in ready} == {(loadtime, 10)}


async def test_a_strangers_entry_in_the_stream_does_not_silence_the_proxy(worker):
    async with redis_of(worker) as redis:
        entry = {"batch": msgspec.msgpack.encode(Batch()), "ends_before": 0, "ends_after": 0}
        await redis.xadd(Keys().events, entry, id=f"{2**50}-1")

    async with Traffic(worker) as traffic:
        await traffic.more()

    await assert_books_balance(worker, traffic.tickets)
    assert "has a newer entry" in worker.output()


async def test_a_redis_file_beyond_repair_is_set_aside(worker):
    worker.kill()
    (worker.directory / "appendonlydir/appendonly.aof.manifest").write_text("garbage")

    await worker.start()

    assert (worker.directory / "damaged-redis-data").is_dir()


@pytest.mark.parametrize("torn_tail", [b"", bytes(4096)], ids=["killed", "power cut"])
@pytest.mark.core
async def test_the_backlog_survives_the_death_of_the_whole_worker(worker, control_plane, torn_tail):
    control_plane.fault = "down"
    async with Traffic(worker) as traffic:
        await traffic.more()

    async def stored():
        async with redis_of(worker) as redis:
            return int(await redis.get(Keys().backlog)) == len(traffic.tickets)

    await until(stored)
    children = worker.processes()[1:]
    worker.process.kill()
    await until(lambda: not any(c.is_running() and c.status() != "zombie" for c in children))
    with max(worker.directory.rglob("*.aof")).open("ab") as file:  # the newest of its files
        file.write(torn_tail)
    control_plane.fault = None
    await worker.start()

    await assert_books_balance(worker, traffic.tickets)


async def test_redis_is_emptied_of_what_has_been_acknowledged(worker):
    tickets = [worker.ticket() for _ in range(2500)]
    for start in range(0, len(tickets), 100):
        assert set(await asyncio.gather(*map(worker.call, tickets[start : start + 100]))) == {200}

    await assert_books_balance(worker, tickets)
    async with redis_of(worker) as redis:

        async def small():
            return sum([len(await redis.dump(key)) for key in await redis.keys()]) < 2000

        await until(small)


@pytest.fixture
def small_disk(state_dir):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", state_dir]).returncode:
        pytest.skip("mounting a small disk needs root; the container tests fill one too")
    yield state_dir
    subprocess.run(["umount", "--lazy", state_dir], check=True)


@pytest.mark.core
@pytest.mark.parametrize("stops", [False, True], ids=["serving", "stopped meanwhile"])
async def test_a_full_disk_loses_nothing(small_disk, engine, control_plane, http, stops):
    worker = Worker(small_disk, engine, control_plane, http)
    filler = small_disk / "filler"

    async def holding():
        return (await status_of(worker))["backlog"] > 150

    try:
        await worker.start()
        async with Traffic(worker) as traffic:
            space = os.statvfs(small_disk)
            subprocess.run(["dd", "if=/dev/zero", f"of={filler}", f"bs={space.f_bsize}"])
            await until(holding)
        if stops:
            worker.process.terminate()
            await until(lambda: worker.process.poll() == 0)
        filler.unlink()
        if stops:
            await worker.start()
        assert set(traffic.statuses) == {200}
        await assert_books_balance(worker, traffic.tickets)
    finally:
        worker.kill()
        print(worker.output())
