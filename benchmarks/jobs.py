"""What a backlog costs the fleet's job service, and how fast its jobs run."""

import asyncio
import contextlib
import time

from redis.asyncio import Redis

from benchmarks.loads import HEADERS, WITH_ROUTER
from benchmarks.subjects import INSTANT_ENGINE, running
from tests.support.engine import StandInEngine
from tests.support.nginx import nginx
from tests.support.waiting import until

_CLIENTS = 32
_TIMED_JOBS = 1000


class _Fleet:
    def __init__(self, subject):
        self.subject, self.worker, self.submitted = subject, subject.worker, 0

    async def submit(self, count):
        async def client():
            while self.submitted < last:
                self.submitted += 1
                payload = {"prompt": "word " * 50, "max_tokens": 100}
                job = {"route": "/v1/completions", "payload": payload, "key": str(self.submitted)}
                url = f"{self.worker.router_url}/v1/jobs"
                async with self.worker.http.post(url, json=job, headers=HEADERS) as reply:
                    assert reply.status == 202, await reply.text()

        last = self.submitted + count
        await asyncio.gather(*(client() for _ in range(_CLIENTS)))

    async def run_so_far(self):
        url = f"{self.worker.router_url}/fleet"
        async with self.worker.http.get(url, headers=HEADERS) as reply:
            return sum(team["requests"] for team in (await reply.json())["teams"])

    @contextlib.contextmanager
    def engine_away(self):
        """Freeze the worker's proxy, so that the jobs stay queued."""
        (proxy := self.worker.service("proxy")).suspend()
        yield
        proxy.resume()

    async def time_jobs(self):
        """Return the jobs run in a second, and the CPU time that all processes take for each."""

        async def until_run(count):
            async def have_run():
                return await self.run_so_far() >= count

            await until(have_run, 120, pause_s=0.05)
            return await self.run_so_far(), time.monotonic(), self.subject.cpu_s()

        first = await until_run(await self.run_so_far() + 100)
        jobs, took_s, cpu_s = (
            end - start
            for start, end in zip(first, await until_run(first[0] + _TIMED_JOBS), strict=True)
        )
        return jobs / took_s, cpu_s / jobs

    async def time_beside_submissions(self):
        before, began = self.submitted, time.monotonic()
        submitting = asyncio.create_task(self.submit(10**6))
        rate, _ = await self.time_jobs()
        accepted = (self.submitted - before) / (time.monotonic() - began)
        submitting.cancel()
        print(f"{rate:.0f} a second run while {_CLIENTS} clients submit {accepted:.0f}", flush=True)

    async def memory_mb(self):
        async with Redis(unix_socket_path=str(self.worker.directory / "usage.sock")) as redis:
            in_redis = (await redis.info("memory"))["used_memory"]
        return self.worker.service("jobs").memory_info().rss / 1e6, in_redis / 1e6


async def measure_jobs(backlog=100_000):
    await _measure_a_busy_engine()
    await _measure_a_backlog(backlog)


async def _measure_a_busy_engine():
    """This engine has 16 slots, and takes 0.2 s for a job."""
    async with (
        StandInEngine(token_s=0.002) as engine,
        running("workergate", engine, MAX_CONCURRENCY=16, **WITH_ROUTER) as subject,
    ):
        fleet = _Fleet(subject)
        await fleet.submit(1500)
        print(f"an engine with 16 slots gets {(await fleet.time_jobs())[0]:.0f} jobs a second")
        await fleet.time_beside_submissions()


async def _measure_a_backlog(backlog):
    """This engine answers at once, so the CPU sets the pace."""
    async with (
        nginx(INSTANT_ENGINE) as engine,
        running("workergate", engine, **WITH_ROUTER) as subject,
    ):
        fleet = _Fleet(subject)
        await fleet.submit(1)
        service_mb, redis_mb = await fleet.memory_mb()
        print(f"the service at rest: {service_mb:.0f} MB")
        for queued in (1200, backlog):
            with fleet.engine_away():
                began = time.monotonic()
                await fleet.submit(queued)
                accepted = queued / (time.monotonic() - began)
                service, redis = await fleet.memory_mb()
            rate, cpu_s = await fleet.time_jobs()
            print(
                f"{queued:,} queued, at {accepted:.0f} a second: the service has grown by "
                f"{service - service_mb:.0f} MB and Redis by {redis - redis_mb:.0f} MB. "
                f"{rate:.0f} jobs run in a second, for {1e3 * cpu_s:.1f} ms of CPU each",
                flush=True,
            )
        await fleet.time_beside_submissions()
