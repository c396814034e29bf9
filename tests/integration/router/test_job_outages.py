"""The fleet's jobs come through stops, outages and a lack of room."""

import asyncio
import time

from redis.asyncio import Redis

from tests.support.router import Held, Router, answers, key_of, serving, write_teams
from tests.support.waiting import until
from workergate.jobs.places import fleet_config
from workergate.settings import read_router_settings
from workergate_jobs.main import open_store
from workergate_jobs.records import Job


async def test_a_stopping_router_stores_the_result_that_it_has_waited_for(
    state_dir, http, redis_url, join
):
    held, router = Held({"n": 1}), Router(state_dir, http, REDIS_URL=redis_url, DRAIN_SECONDS=20)

    async def answer_while_storing_is_slow():
        async with Redis.from_url(redis_url) as redis:
            await redis.client_pause(1500)
        held.finish()

    async with router:
        await join(held, to=router)
        job = await router.submit({"attempts": 1})
        await until(lambda: held.seen)
        answering = asyncio.create_task(answer_while_storing_is_slow())
    await answering

    async with router:
        assert (await router.until_job(job, lambda job: job["ended_at"]))["error"] is None
        assert await router.call("/v1/jobs/result", job) == (200, {"n": 1})


async def test_a_large_result_waits_for_its_storage(start_router, redis_url, join):
    router = await start_router(REDIS_URL=redis_url, JOB_STORAGE="redis")
    await join(held := Held({"image": "x" * 3_000_000}), to=router)
    job = await router.submit({"attempts": 1})
    await until(lambda: held.seen)

    async with Redis.from_url(redis_url) as redis:
        await redis.config_set("min-replicas-to-write", 1)  # it now refuses every write
        held.finish()
        await asyncio.sleep(0.5)
        await redis.config_set("min-replicas-to-write", 0)

    assert (await router.until_job(job, lambda job: job["ended_at"]))["error"] is None
    assert await router.call("/v1/jobs/result", job) == (200, held.reply)


async def test_jobs_that_redis_has_lost_are_never_unknown(start_router, redis_url):
    async def lose_the_last_changes():
        await redis.delete(*[key for key in await redis.keys() if b"restored" not in key])
        await redis.script_flush()  # as any restart does

    router = await start_router(REDIS_URL=redis_url)
    job = await router.submit({"key": "once"})

    async with Redis.from_url(redis_url) as redis:
        await until(lambda: redis.keys("*restored"))
        for lose in (redis.flushall, lose_the_last_changes):
            await lose()
            assert (await router.call("/v1/jobs/get", job))[0] == 200
            await lose()
            assert (await router.submit({"key": "once"}))["id"] == job["id"]


async def test_a_stray_file_among_the_records_harms_no_job(state_dir, http, join):
    async with Router(state_dir, http, ROUTER_MODELS="a") as router:
        job = await router.submit()
    (record,) = state_dir.glob("fleet-jobs.v1/*/records/*")
    record.with_suffix(".bak").write_bytes(record.read_bytes())
    record.with_name("folder").mkdir()

    async with Router(state_dir, http) as router:
        await router.submit({"key": "waits for the search"})
        await join(to=router)

        assert (await router.until_job(job, lambda job: job["ended_at"]))["error"] is None


async def test_results_that_fill_the_room_delay_their_own_team_and_fail_no_job(
    start_router, state_dir, join
):
    write_teams(state_dir)
    router = await start_router(JOB_STORAGE_MB=1, ROUTER_MODELS="a")
    red = [await router.submit(None, key_of("red")) for _ in range(14)]
    large = answers(200, {"text": "x" * 80_000})
    await join(*[large] * 15, to=router, serves=serving("a", concurrency=1))

    async def problems():
        return (await router.call("/fleet"))[1]["problems"]

    assert "the jobs of red wait for room" in (await until(problems))[0]
    await router.until_job(await router.submit(None, key_of("blue")), "succeeded")
    await router.until_job(red[-1], "queued")
    for job in red:
        assert (await router.until_job(job, lambda job: job["ended_at"]))["error"] is None
        await router.call("/v1/jobs/delete", job)


async def test_a_job_waits_for_its_route_at_a_router_that_has_never_seen_it(
    state_dir, http, redis_url, join
):
    shared = {"REDIS_URL": redis_url, "JOB_STORAGE": "redis", "GATEWAY_RETRY_SECONDS": 0.1}
    pictures = serving("b", routes=["/draw"])
    (state_dir / "second").mkdir()
    async with Router(state_dir, http, **shared) as first:
        await join(*[answers(503, {"cause": "draining"})] * 99, to=first, serves=pictures)
        job = await first.submit({"route": "/draw"})
    async with Router(state_dir / "second", http, **shared) as second:
        await join(to=second)

        async def has_been_turned_away():
            return any(name[0] == "requests_total" for name in await second.metrics())

        await until(has_been_turned_away)
        await join(to=second, serves=pictures)

        assert (await second.until_job(job, lambda job: job["ended_at"]))["error"] is None


async def test_a_router_whose_clock_is_ahead_takes_no_job_from_another(
    state_dir, redis_url, monkeypatch
):
    settings = read_router_settings({"STATE_DIR": str(state_dir)})
    store, _, _ = await open_store(fleet_config(settings, redis_url, "test:", "fleet"))
    script, now = asyncio.create_task(store.script.run()), time.time()
    job = Job(id="1", token="t", route="/r", created_at=now, deadline_at=now + 600)
    await store.add(job, None)
    await store.beat("punctual", 10)
    await store.claim("punctual", "claim", job.lane, 1)

    monkeypatch.setattr(time, "time", lambda: now + 60)

    assert (await store.beat("early", 10))[0] == {}
    await asyncio.sleep(0.02)
    assert (await store.beat("early", 0.01))[0] == {"1": "claim+"}
    script.cancel()
