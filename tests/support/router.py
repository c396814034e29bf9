"""The real router inside the test's loop, and a stand-in for a worker that reports to it."""

import asyncio
import collections
import json
import subprocess

import aiohttp
from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from tests.support.engine import sse, start_stream
from tests.support.server import StandInServer
from tests.support.waiting import HOST, free_port, until
from tests.support.worker import MASTER_TOKEN, WORKERGATE, clean_environment, run_command
from workergate.settings import read_router_settings
from workergate.vast.extensions import WORKER_HEADER
from workergate_router import main

API_KEY = "api-key-of-the-tests"
AUTHORIZED = {"Authorization": f"Bearer {API_KEY}"}

_TEXT_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")


class Router:
    def __init__(self, state_dir, http, **env):
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.http = http
        defaults = {"ROUTER_API_KEY": API_KEY, "MASTER_TOKEN": MASTER_TOKEN, "DRAIN_SECONDS": 0.1}
        places = {"STATE_DIR": state_dir, "ROUTER_PORT": self.port, "STATUS_PORT": free_port()}
        env = defaults | places | env
        self.env = {name: str(value) for name, value in env.items()}
        self._stop = asyncio.Event()

    async def __aenter__(self):
        self._stop.clear()
        router = main.Router(read_router_settings(self.env))
        router.listen()
        self._running = asyncio.create_task(router.run(self._stop))
        return self

    async def __aexit__(self, *_):
        self._stop.set()
        await self._running

    async def call(self, path, body=None, headers=AUTHORIZED):
        """The status and JSON of a GET or, with a body (bytes, or else JSON), a POST."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body)
        method = "GET" if body is None else "POST"
        async with self.http.request(method, self.url + path, data=data, headers=headers) as reply:
            return reply.status, await reply.json()

    async def chat(self, **payload):
        return await self.call("/v1/chat/completions", payload)

    async def chat_as(self, team, **payload):
        return await self.call("/v1/chat/completions", payload, key_of(team))

    async def submit(self, terms=None, headers=AUTHORIZED, **payload):
        """The answer to a job that must be accepted."""
        job = {"route": "/v1/chat/completions", "payload": payload} | (terms or {})
        status, made = await self.call("/v1/jobs", job, headers)
        assert status == 202, made
        return made

    async def until_job(self, claim, condition):
        """`condition` is a state, or a function of what /v1/jobs/get says."""

        async def found():
            status, job = await self.call("/v1/jobs/get", claim)
            assert status == 200, job
            return (
                job["state"] == condition if isinstance(condition, str) else condition(job)
            ) and job

        return await until(found, 30, f"job {claim['id']} is {condition}")

    async def usage(self, headers=AUTHORIZED):
        """Each team's requests, input tokens and output tokens."""
        status, page = await self.call("/v1/usage", headers=headers)
        assert status == 200, page
        totals = collections.defaultdict(lambda: [0, 0, 0])
        for row in page["data"]:
            for place, name in enumerate(("requests", "input_tokens", "output_tokens")):
                totals[row["key"]][place] += row[name]
        return dict(totals)

    def post(self, payload, path="/v1/chat/completions", headers=None):
        return self.http.post(self.url + path, json=payload, headers=AUTHORIZED | (headers or {}))

    async def metrics(self):
        """Each sample's value, by its name and its labels' values in the order of their names."""
        async with self.http.get(f"{self.url}/metrics", headers=AUTHORIZED) as reply:
            families = text_string_to_metric_families(await reply.text())
        return {
            (name.removeprefix("workergate_gateway_"), *(labels[n] for n in sorted(labels))): value
            for family in families
            for name, labels, value, *_ in family.samples
        }

    async def until_waiting(self, count):
        async def are_waiting():
            return (await self.metrics())["waiting_requests",] == count

        await until(are_waiting)

    async def report(self, url, headers=None, **fields):
        """Report one of our workers: ready, idle and with the model "a", unless `fields` differ."""
        headers, fields = {WORKER_HEADER: "1"} | (headers or {}), {"serves": serving("a")} | fields
        return await self.report_pyworker(url, headers, **fields)

    async def report_pyworker(self, url, headers=None, **fields):
        """Report a worker with Vast's fields alone."""
        status = {"id": 1, "mtoken": MASTER_TOKEN, "version": "1.1.0", "error_msg": ""}
        return await self.call(
            "/worker_status/", status | {"url": url, "max_perf": 100} | fields, headers
        )

    async def ticket(self, **fields):
        status, ticket = await self.call("/route/", {"endpoint": "local"} | fields)
        assert status == 200, ticket
        return ticket

    async def spawn(self, *arguments, program=WORKERGATE, **env):
        """Start a `workergate` command that has this router's settings."""
        return await asyncio.create_subprocess_exec(
            *program,
            *map(str, arguments),
            env=clean_environment(self.env | env),
            cwd=self.env["STATE_DIR"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    async def command(self, *arguments, **env):
        """Run a `workergate` command that has this router's settings."""
        done = await run_command(arguments, self.env | env, self.env["STATE_DIR"])
        assert "Traceback" not in done.stderr, done.stderr
        return done


def key_of(team):
    return {"Authorization": f"Bearer key-of-{team}"}


def write_teams(state_dir, teams=""):
    """Give the teams red and blue their keys, and write teams.yaml."""
    (state_dir / "router-keys").write_text("red=key-of-red\nblue=key-of-blue\n")
    (state_dir / "teams.yaml").write_text(teams)


async def until_ready(http, router_url, workers):
    async def ready():
        try:
            url = f"{router_url}/get_endpoint_workers/"
            async with http.post(url, json={"id": 1}, headers=AUTHORIZED) as reply:
                return [worker["status"] for worker in await reply.json()] == ["IDLE"] * workers
        except aiohttp.ClientConnectionError:
            return False

    await until(ready, 90)


def vast_client(router_url, key=API_KEY):
    """Vast's own client, with each of its three addresses pointed at the router."""
    from vastai import Serverless  # slow to import, and few tests need it

    class LocalClient(Serverless):
        SSL_CERT_URL = f"{router_url}/static/jvastai_root.cer"

    return LocalClient(api_key=key, autoscaler_url=router_url, webserver_url=router_url)


class StandInWorker(StandInServer):
    """Checks no ticket. Answers with the handlers in `script`, in order, and then with "word"."""

    def __init__(self, *script):
        super().__init__()
        self.script = list(script)
        self.bodies = []
        self.headers = []
        self.awake = asyncio.Event()  # clear it, and it answers nothing
        self.awake.set()

    def routes(self):
        return [web.get("/ping", self._ping), web.post("/{path:.*}", self._post)]

    def payloads(self):
        return [envelope["payload"] for envelope in self.envelopes()]

    async def _ping(self, _):
        await self.awake.wait()
        return web.Response(text="pong")

    def envelopes(self):
        return [json.loads(body) for body in self.bodies]

    async def _post(self, request):
        self.bodies.append(await request.read())
        self.headers.append(request.headers)
        await self.awake.wait()
        if self.script:
            return await self.script.pop(0)(request)
        if not (await request.json())["payload"].get("stream"):
            return web.json_response({"choices": [{"message": {"content": "word"}}]})
        stream = await start_stream(request)
        await stream.write_eof(sse({"choices": [{"delta": {"content": "word"}}]}))
        return stream


def serving(*models, routes=_TEXT_ROUTES, each_route=None, **more):
    """A status's `serves`."""
    usual = {"unwrap": "object", "prompt": ["messages"]} | (each_route or {})
    offered = [{"path": path, **usual} for path in routes]
    return {"models": models, "routes": offered, **more}


class Held:
    """A stand-in worker's handler that answers one open request at each `finish()`."""

    def __init__(self, reply=None):
        self.reply, self.seen, self._ends = reply or {}, [], asyncio.Semaphore(0)

    async def __call__(self, request):
        self.seen.append((await request.json())["payload"].get("n"))
        await self._ends.acquire()
        return web.json_response(self.reply)

    def finish(self, count=1):
        for _ in range(count):
            self._ends.release()


def answers(status, body=None, headers=None):
    async def handler(_):
        return web.json_response(body or {"error": "not now"}, status=status, headers=headers)

    return handler


async def hangs_up(request):
    request.transport.close()
    return web.Response()


async def dies_mid_stream(request):
    stream = await start_stream(request)
    await stream.write(sse({"choices": [{"delta": {"content": "half"}}]}))
    await asyncio.sleep(0.1)
    request.transport.close()
    return stream
