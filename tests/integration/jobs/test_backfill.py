"""A back-fill gets every result, with a client that only submits and fetches."""

import asyncio
import contextlib

import aiohttp
import psutil
from aiohttp import web

from tests.support.engine import StandInEngine
from tests.support.forking import ForkedCommand
from tests.support.router import AUTHORIZED, Router, until_ready
from tests.support.waiting import until
from tests.support.worker import clean_environment

JOBS, CLIENTS = 1000, 8


def kill_tree(pid):
    root = psutil.Process(pid)
    for process in (root, *root.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


async def test_1000_jobs_outlive_a_worker_a_router_and_redis(make_worker, state_dir, http):
    async def echo(request):
        await asyncio.sleep(0.05)
        return web.json_response({"choices": [{"text": (await request.json())["prompt"]}]})

    async def post_until(status, step, body):
        """Repeat a call through outages, as any client does. A lost job would be a 404."""
        while True:
            with contextlib.suppress(aiohttp.ClientError):
                url = f"{router.url}/v1/jobs/{step}"
                async with http.post(url, json=body, headers=AUTHORIZED) as reply:
                    answer = await reply.json()
                if reply.status == status:
                    return answer
                assert reply.status in (500, 503) or answer.get("state") in ("queued", "running"), (
                    answer
                )
            await asyncio.sleep(0.2)

    async def client(names):
        jobs = []
        for name in names:
            payload = {"prompt": name, "max_tokens": 1, "handler": "echo"}
            terms = {"route": "/v1/completions", "payload": payload, "key": name}
            jobs.append(await post_until(202, "submit", terms))
            submitted.append(name)
        return [(await post_until(200, "result", job))["choices"][0]["text"] for job in jobs]

    def start_router():
        log = state_dir / "router.log"
        return ForkedCommand(["router"], clean_environment(router.env), state_dir, log, log)

    def runs():
        return len(lost.calls) + len(kept.calls)

    router, submitted, names = Router(state_dir, http), [], list(map(str, range(JOBS)))
    async with StandInEngine() as lost, StandInEngine() as kept:
        process = start_router()
        try:
            workers = [
                make_worker(engine, REPORT_ADDR=router.url, MAX_CONCURRENCY=4, PROBE_SECONDS=1)
                for engine in (lost, kept)
            ]
            for worker in workers:
                worker.engine.handlers["echo"] = echo
                worker.spawn()
            await until_ready(http, router.url, workers=2)
            clients = asyncio.gather(*(client(names[n::CLIENTS]) for n in range(CLIENTS)))

            await until(lambda: len(submitted) > 300 or clients.done())
            children = psutil.Process(process.pid).children()
            next(each for each in children if each.name() == "redis-server").kill()
            await until(lambda: runs() > 300 or clients.done())
            workers[0].kill()
            await until(lambda: runs() > 500 or clients.done())
            kill_tree(process.pid)
            process.wait()
            process = start_router()

            results = await asyncio.wait_for(clients, 120)
        finally:
            kill_tree(process.pid)
            lines = (state_dir / "router.log").read_text().splitlines()
            print(*(line for line in lines if " request {" not in line), sep="\n")

    assert results == [names[n::CLIENTS] for n in range(CLIENTS)]
    assert JOBS <= runs() <= JOBS + 40  # only those that were running may have run again
