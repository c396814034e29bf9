"""What is measured: workergate, Vast's worker and a bare nginx, each in front of one engine."""

import collections
import contextlib
import re
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import psutil
from aiohttp import web

from tests.support.control_plane import StandInControlPlane
from tests.support.engine import READY_LINE
from tests.support.nginx import KEEP_FOR_EVER, nginx
from tests.support.waiting import HOST, is_listening, until
from tests.support.worker import WORKERGATE, Worker

PYWORKER = "PyWorker"
PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
INSTANT_ENGINE = """
    location = /metrics { return 404; }
    location / { default_type application/json; return 200
        '{"choices":[{"text":"ok"}],"usage":{"prompt_tokens":250,"completion_tokens":100}}'; }
"""
BARE_PROXY = """
    location / {
        proxy_pass http://engine; proxy_http_version 1.1; proxy_set_header Connection "";
        proxy_buffering off; proxy_request_buffering off;
    }
"""


class CountingControlPlane(StandInControlPlane):
    """Keeps the number of deletions only: a million of them would make it the bottleneck."""

    deleted = 0

    async def _report(self, request):
        if request.path == "/worker_status/":
            return await super()._report(request)
        body = await request.read()
        self.deleted += body.count(b'"request_idx"')
        return web.json_response({})


@dataclass
class Subject:
    url: str
    root: psutil.Process
    worker: Worker  # not started under nginx, where it only makes the tickets
    listening_after_s: float = 0

    def processes(self):
        return [self.root, *self.root.children(recursive=True)]

    def cpu_s(self):
        """With that of children that have ended, such as Redis's rewrites."""
        return sum(sum(process.cpu_times()[:4]) for process in self.processes())

    def memory_mb(self):
        return memory_of(self.processes()) / 1e6


def memory_of(processes):
    """Return the bytes that these processes would hold on a machine of their own.

    PSS alone would pass a part of each library to whatever else has it loaded. So a file counts in
    full, once, with the most pages that one of them has.
    """
    anonymous, files = 0, collections.Counter()
    for process in processes:
        rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
        anonymous += 1024 * int(re.search(r"Pss_Anon: +(\d+)", rollup)[1])
        for mapped in process.memory_maps():
            files[mapped.path] = max(files[mapped.path], mapped.rss - mapped.anonymous)
    return anonymous + files.total()


@contextlib.asynccontextmanager
async def not_started(engine, **options):
    """Yield a worker with a folder and a control plane of its own. What it spawns ends with it."""
    with tempfile.TemporaryDirectory() as directory:
        async with (
            CountingControlPlane() as control_plane,
            aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0, ssl=False)) as http,
        ):
            worker = Worker(Path(directory), engine, control_plane, http, **options)
            try:
                yield worker
            finally:
                worker.kill()


async def start(name, worker):
    """Start the PyWorker or `workergate up`, and return the seconds until it listens."""
    if name == PYWORKER:
        mapped = {f"VAST_TCP_PORT_{worker.port}": worker.port}
        worker.env |= {"CONTAINER_ID": 1, "PUBLIC_IPADDR": HOST} | mapped
    began = time.monotonic()
    worker.spawn(PEER if name == PYWORKER else [*WORKERGATE, "up"])
    await until(lambda: is_listening(worker.port), pause_s=0.005)
    return time.monotonic() - began


@contextlib.asynccontextmanager
async def running(name, engine, **env):
    """`name` is PYWORKER, "nginx" or "workergate". Any other is ours without measured costs."""
    async with not_started(engine, **env) as worker:
        if name == "nginx":
            server = engine.url.removeprefix("http://")
            pool = f"upstream engine {{ server {server}; keepalive 1024; {KEEP_FOR_EVER} }}"
            async with nginx(BARE_PROXY, pool) as proxy:
                worker.url = proxy.url
                yield Subject(proxy.url, psutil.Process(proxy.pid), worker)
            return
        if name == "workergate":
            worker.store_costs(prompt_token=0.1)
        else:
            worker.with_bare_score()
        if worker.env.get("USE_SSL"):
            worker.url = worker.url.replace("http:", "https:")
        listening_after_s = await start(name, worker)
        worker.log(READY_LINE)
        if "REPORT_ADDR" in env:
            await until(lambda: "the control plane knows" in worker.output(), 60)
        else:
            await until(worker.control_plane.is_ready, 60)
        yield Subject(worker.url, psutil.Process(worker.process.pid), worker, listening_after_s)


@contextlib.asynccontextmanager
async def all_of(run, names, engine):
    """Yield `run(name, engine)` for each name, all running, so that they can take turns."""
    async with contextlib.AsyncExitStack() as stack:
        yield {name: await stack.enter_async_context(run(name, engine)) for name in names}
