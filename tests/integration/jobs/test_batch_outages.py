"""Each line is in a batch's files once, whatever is lost meanwhile. The engines are stand-ins."""

import asyncio
import collections
import contextlib
import shutil
from pathlib import Path

import openai
import psutil
import pytest
from redis.asyncio import Redis

from tests.support.batches import Batches, jsonl, line
from tests.support.engine import StandInEngine
from tests.support.forking import ForkedCommand
from tests.support.router import Router, StandInWorker, answers, serving, until_ready
from tests.support.waiting import is_listening, until
from tests.support.worker import clean_environment

SAMPLES = Path(__file__).parents[2] / "samples/router"


def tree(process):
    root = psutil.Process(process.pid)
    return [root, *root.children(recursive=True)]


def kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


@pytest.fixture
async def spawn(state_dir):
    """`await spawn(router)` starts it as a process of its own."""
    processes, log = [], state_dir / "router.log"

    async def start(router):
        processes.append(
            ForkedCommand(["router"], clean_environment(router.env), state_dir, log, log)
        )
        await until(lambda: is_listening(router.port))
        return processes[-1]

    yield start
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            kill(tree(process))
    print(*(each for each in log.read_text().splitlines() if " request {" not in each), sep="\n")


async def test_a_batch_outlives_a_worker_a_router_and_all_of_redis(
    make_worker, state_dir, http, redis_url, spawn
):
    def runs():
        return len(lost.calls) + len(kept.calls)

    router = Router(state_dir, http, REDIS_URL=redis_url)
    async with StandInEngine(token_s=0.02) as lost, StandInEngine(token_s=0.02) as kept:
        process = await spawn(router)
        workers = [
            make_worker(each, REPORT_ADDR=router.url, MAX_CONCURRENCY=4) for each in (lost, kept)
        ]
        for worker in workers:
            worker.spawn()
        await until_ready(http, router.url, workers=2)
        async with Batches.at(router.url, retries=8) as api, Redis.from_url(redis_url) as redis:
            batch = await api.start([line(n, max_tokens=1 + n % 3) for n in range(1000)])

            await until(lambda: runs() > 200)
            workers[0].kill()
            await until(lambda: runs() > 400)
            await redis.flushall()
            await until(lambda: runs() > 800, 60)
            kill(tree(process))
            process.wait()
            await spawn(router)
            output, errors = await api.results(batch, seconds=120)
            usage = (await api.batches.retrieve(batch.id)).usage

    assert not errors
    tokens = {
        name: each["response"]["body"]["usage"]["completion_tokens"]
        for name, each in output.items()
    }
    assert tokens == {str(n): 1 + n % 3 for n in range(1000)}
    assert usage.output_tokens == sum(tokens.values())


@pytest.mark.parametrize("in_redis", [False, True])
async def test_another_router_takes_over_and_runs_no_effect_twice(
    state_dir, http, redis_url, spawn, in_redis
):
    async def report():
        while True:
            await second.report(worker.url, serves=offer)
            await asyncio.sleep(1)

    offer, storage = serving("a", spare_slots=4), "redis" if in_redis else state_dir / "jobs"
    first, second = (
        Router(state_dir / name, http, REDIS_URL=redis_url, JOB_STORAGE=storage) for name in "ab"
    )
    async with (
        StandInWorker() as worker,
        Batches.at(first.url) as old,
        Batches.at(second.url) as new,
    ):
        process = await spawn(first)
        await first.report(worker.url, serves=offer)
        batch = await old.start(list(map(line, range(600))))
        await until(lambda: len(worker.bodies) > 250)
        kill(tree(process))

        async with second:
            reporting = asyncio.create_task(report())
            output, errors = await new.results(batch)
            reporting.cancel()

    runs = collections.Counter(payload["prompt"] for payload in worker.payloads())
    assert (set(runs.values()), output.keys() <= runs.keys()) == ({1}, True)
    assert len(errors) <= 20  # those that were running, or whose replies were being stored
    async with Redis.from_url(redis_url) as redis:
        assert not await redis.keys("*blobs:batches/*")


async def test_a_frozen_router_that_wakes_spoils_no_output(state_dir, http, redis_url, spawn):
    def written():
        sizes = {}
        for path in state_dir.glob("jobs/**/results/*"):
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
        return {path: size for path, size in sizes.items() if size > 100_000}

    first, second = (
        Router(state_dir / name, http, REDIS_URL=redis_url, JOB_STORAGE=state_dir / "jobs")
        for name in "ab"
    )
    async with (
        StandInWorker(*[answers(200, {"text": "x" * 10**6})] * 60) as worker,
        Batches.at(first.url) as old,
        Batches.at(second.url) as new,
    ):
        process = await spawn(first)
        await first.report(worker.url, serves=serving("a", spare_slots=4))
        batch = await old.start(list(map(line, range(60))))
        frozen = tree(process)
        await until(written, 60, pause_s=0.002)
        for each in frozen:
            each.suspend()

        async with second:
            before = written()
            if all(path.suffix == ".draft" for path in before):  # else the freeze came too late
                await until(lambda: written() not in ({}, before), 60, pause_s=0.002)
            for each in frozen:
                each.resume()
            output, _ = await new.results(batch)

            assert len(output) == 60
            assert len((await new.files.list(purpose="batch_output")).data) == 1
            await until(lambda: len(written()) == 1)


async def test_half_an_output_that_redis_has_forgotten_is_removed(
    state_dir, http, redis_url, spawn
):
    def files():
        return list(state_dir.glob("fleet-jobs.v1/*/results/*"))

    router = Router(state_dir, http, REDIS_URL=redis_url)
    process = await spawn(router)
    async with (
        StandInWorker(*[answers(200, {"text": "x" * 10**6})] * 30) as worker,
        Batches.at(router.url, retries=8) as api,
        Redis.from_url(redis_url) as redis,
    ):
        await router.report(worker.url, serves=serving("a", spare_slots=4))
        batch = await api.start(list(map(line, range(30))))
        service = tree(process)[1:]
        await until(lambda: len(files()) > 1, 60, pause_s=0.002)
        kill(service)
        await redis.flushall()

        assert len((await api.results(batch))[0]) == 30
        await until(lambda: len(files()) == 2, 10)


async def test_a_batch_in_format_1_keeps_what_it_had_finished(state_dir, http):
    """The sample's deadline has passed, and Redis knows nothing of it."""
    shutil.copytree(SAMPLES / "fleet-jobs.v1", state_dir / "fleet-jobs.v1")
    async with (
        Router(state_dir, http, FLEET_NAME="sample") as router,
        Batches.at(router.url) as api,
    ):
        (batch,) = (await api.batches.list()).data

        output, errors = await api.results(batch, "expired")

        assert (await api.batches.retrieve(batch.id)).usage.input_tokens == 3
    assert output["served"]["response"]["body"]["text"] == "word"
    assert errors.pop("refused")["response"]["status_code"] == 400
    assert errors.keys() == {"running", "waiting"}


@pytest.mark.parametrize("count", [50_000, 200])
async def test_the_largest_file_takes_under_100_mb(state_dir, http, spawn, count):
    def memory_mb():
        return sum(each.memory_full_info().pss for each in tree(process)) / 1e6

    async def watch():
        while True:
            seen.append(memory_mb())
            await asyncio.sleep(0.1)

    path, router = state_dir / "large.jsonl", Router(state_dir, http)
    with path.open("wb") as file:
        for n in range(count):
            file.write(jsonl([line(n, prompt="x" * (200 * 2**20 // count - 120))]))
    process = await spawn(router)
    async with StandInWorker() as worker, Batches.at(router.url) as api:
        seen, watching = [], asyncio.create_task(watch())
        with path.open("rb") as file:
            batch = await api.start(file)
        await api.until(batch, "in_progress")
        await router.report(worker.url, serves=serving("a", spare_slots=8))
        await api.until(batch, lambda batch: batch.request_counts.completed > 20)
        with contextlib.suppress(openai.BadRequestError):  # it may have ended
            await api.batches.cancel(batch.id)
        batch = await api.until(batch, lambda batch: batch.output_file_id)
        await api.results(batch, batch.status)
        watching.cancel()

    print(f"added {max(seen) - seen[0]:.0f} MB")
    assert batch.request_counts.total == count
    assert max(seen) - seen[0] < 100
