"""Jobs from Vast's real client, with containers killed while they are queued."""

import asyncio
import collections
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.e2e.faults.bundle import POLL_S, SERVICES, fetch
from tests.support.jobs import order, post, until_job
from tests.support.router import vast_client
from tests.support.server import StandInServer
from tests.support.waiting import until
from workergate_router.control_plane.certificates import Authority

pytestmark = pytest.mark.docker

AT_ONCE, QUEUED = 64, 6
WORKLOAD = 10


class Autoscaler(StandInServer):
    """What Vast's client asks of the control plane, with the tickets of the bundle's own."""

    def __init__(self, ticket, indexes, folder):
        super().__init__()
        self._ticket = ticket
        self._indexes = indexes
        self._root = Authority(folder).root_pem
        self.issued = []

    def routes(self):
        async def endpoints(_):
            endpoint = {"id": 1, "endpoint_name": "test", "api_key": "key"}
            return web.json_response({"results": [endpoint | {"user_id": 0, "created_at": 0}]})

        async def route(_):
            self.issued.append(index := next(self._indexes))
            return web.json_response(self._ticket | {"reqnum": index, "request_idx": index})

        async def root(_):
            return web.Response(body=self._root)

        return [
            web.get("/api/v0/endptjobs/", endpoints),
            web.get("/static/jvastai_root.cer", root),
            web.post("/route/", route),
        ]


@pytest.mark.parametrize("killed", [("redis", "reporter", "bencher"), SERVICES], ids="+".join)
async def test_queued_jobs_run_once_and_the_books_agree(bundle, traffic, http, tmp_path, killed):
    await traffic.assert_exact_books()
    earlier = len((await bundle.records())["statuses"])
    worker, name = SimpleNamespace(url=bundle.url, http=http), "+".join(killed)
    ticket = await fetch("GET", f"{bundle.records_url}/ticket?url={bundle.url}")
    jobs = []
    async with (
        Autoscaler(ticket, bundle.request_indexes, tmp_path) as plane,
        vast_client(plane.url) as client,
    ):
        endpoint = await client.get_endpoint("test")
        for number in range(AT_ONCE + QUEUED):
            held = {"hold": name} if number < AT_ONCE else {}
            terms = order(prompt=f"{name} {number}", max_tokens=WORKLOAD, **held)
            jobs.append((await endpoint.request("/jobs/submit", terms, timeout=30))["response"])
    await bundle.until_reported(
        lambda status: status["cur_load"] == WORKLOAD * len(jobs), "every job is load"
    )
    assert (await until_job(worker, jobs[-1], "queued"))["position"] == QUEUED

    containers = [bundle.container(service) for service in killed]
    for container in containers:
        await asyncio.to_thread(container.kill)
    for container in reversed(containers):
        await asyncio.to_thread(container.start)
    if survive := "proxy" not in killed:
        await fetch("POST", f"{bundle.engine_url}/release/{name}")

    due = ["succeeded" if survive else "failed"] * AT_ONCE + ["succeeded"] * QUEUED
    for job, state in zip(jobs, due, strict=True):
        await until_job(worker, job, state)
    assert (await post(worker, "result", jobs[-1]))[1]["usage"]["completion_tokens"] == WORKLOAD
    prompts = (await fetch("GET", f"{bundle.engine_url}/state"))["prompts"]
    runs = collections.Counter(each for each in prompts if str(each).startswith(f"{name} "))
    assert list(runs.values()) == [1] * (len(jobs) if survive else QUEUED)

    async def books():
        records = await bundle.records()
        statuses = records["statuses"][earlier:]
        mine = [each for each in records["deletions"] if each["request_idx"] in plane.issued]
        served = sum(status["cur_perf"] for status in statuses)
        is_whole = len(mine) >= len(jobs) and served >= WORKLOAD * due.count("succeeded")
        return is_whole and not statuses[-1]["cur_load"] and (mine, served)

    deletions, served = await until(books, 60, pause_s=POLL_S)
    assert sorted((each["request_idx"], each["status"]) for each in deletions) == [
        (index, "Success" if state == "succeeded" else "Error")
        for index, state in zip(plane.issued, due, strict=True)
    ]
    assert served == WORKLOAD * due.count("succeeded")
