"""Calling a worker's job routes, and a receiver of what it delivers."""

import asyncio
import base64
import contextlib
import json
from dataclasses import dataclass

import aiohttp
from aiohttp import web

from tests.support.server import StandInServer
from tests.support.waiting import HOST, until

SECRET = "whsec_" + base64.b64encode(b"the secret of the tests").decode()
SERIAL = {"MAX_CONCURRENCY": 1, "JOB_ALLOWED_HOSTS": HOST}


def order(terms=None, **payload):
    payload = {"prompt": "hello", "max_tokens": 10} | payload
    return {"route": "/v1/completions", "payload": payload} | (terms or {})


async def post(worker, step, body):
    async with worker.http.post(f"{worker.url}/jobs/{step}", json=body) as reply:
        return reply.status, await reply.json()


async def offer(worker, terms=None, ticket=None, **payload):
    envelope = {"auth_data": ticket or worker.ticket(), "payload": order(terms, **payload)}
    return await post(worker, "submit", envelope)


async def submit(worker, terms=None, ticket=None, **payload):
    """The claim to a job that must be accepted."""
    status, made = await offer(worker, terms, ticket, **payload)
    assert status == 202, made
    return {"id": made["id"], "token": made["token"]}


async def until_job(worker, claim, condition):
    """`condition` is a state, or a function of what /jobs/get says."""

    async def found():
        with contextlib.suppress(aiohttp.ClientError):
            status, job = await post(worker, "get", claim)
            assert status in (200, 503), job
            if status == 503:  # Redis is not back yet
                return None
            holds = job["state"] == condition if isinstance(condition, str) else condition(job)
            return holds and job

    return await until(found, 60, f"job {claim['id']} is {condition}")


def blobs_of(worker):
    """The names of the files of a worker's jobs, such as records/ID."""
    return [f"{f.parent.name}/{f.name}" for f in worker.directory.glob("worker-jobs.v1/*/*")]


@dataclass
class Arrival:
    method: str
    path: str
    headers: dict
    body: bytes


class Receiver(StandInServer):
    """Answers with the statuses in `script`, in order, and then with `status`."""

    def __init__(self, *script, delays_s=None):
        super().__init__()
        self.delays_s = delays_s or {}  # by method or path
        self.script = list(script)
        self.status = 200
        self.headers = {"Location": f"{self.url}/moved"}
        self.tries = []
        self.taken = []
        self.webhook = {"url": f"{self.url}/hook", "secret": SECRET}

    def routes(self):
        return [web.route("*", "/{path:.*}", self._take)]

    def hooks(self):
        return [json.loads(each.body) for each in self.taken if each.method == "POST"]

    async def _take(self, request):
        if delay_s := self.delays_s.get(request.method) or self.delays_s.get(request.path):
            await asyncio.sleep(delay_s)
        headers = {name.lower(): value for name, value in request.headers.items()}
        arrival = Arrival(request.method, request.raw_path, headers, await request.read())
        self.tries.append(arrival)
        status = self.script.pop(0) if self.script else self.status
        if status == 200:
            self.taken.append(arrival)
        return web.Response(status=status, headers=self.headers)
