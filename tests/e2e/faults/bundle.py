"""The bundle's containers between the two stand-ins, and what can be done to them."""

import asyncio
import contextlib
import itertools
import uuid
from pathlib import Path
from urllib.parse import urlencode

import aiohttp
import docker

from scripts.cache import CHECKOUT
from scripts.containers import TEST_IMAGE, Compose
from tests.support.waiting import HOST, free_port, until

SERVICES = ("proxy", "bencher", "reporter", "redis", "engine")
POLL_S = 0.2  # for conditions that ask a container; its reports come once a second


class Bundle:
    def __init__(self, **settings):
        names = ("WORKER_PORT", "STATUS_PORT", "ENGINE_PORT", "RECORDS_PORT")
        ports = {name: str(free_port()) for name in names}
        urls = (f"http://{HOST}:{port}" for port in ports.values())
        self.url, self._status_url, self.engine_url, self.records_url = urls
        variables = ports | {
            "COMPOSE_PROJECT_NAME": f"workergate-test-{uuid.uuid4().hex[:8]}",
            "SERVICES_IMAGE": TEST_IMAGE,
            "BACKEND": "vllm",
            "MODEL_NAME": "stand-in",
            "REPORT_ADDR": "http://control-plane:8000",
            "WORKER_HOST": HOST,
            "BENCHMARK_SECONDS": "3",
            "WORKLOAD_MODE": "requested",  # so that the sums are known beforehand
            "PROBE_SECONDS": "1.5",
            "PROXY_SILENCE_SECONDS": "6",
        }
        files = [CHECKOUT / "compose.yaml", Path(__file__).with_name("compose.yaml")]
        self.compose = Compose(variables | settings, files)
        self.request_indexes = itertools.count(1)
        self._docker = docker.from_env()
        self._records = {"statuses": [], "deletions": []}

    def up(self):
        self.compose.prepare_images()
        self.compose.output("--profile", "outside", "up", "--detach", "--no-build")

    def remove(self):
        self.compose.output("--profile", "outside", "down", "--volumes", "--timeout", "0")
        self._docker.close()

    def container(self, service):
        return self._docker.containers.get(f"{self.compose.project}-{service}-1")

    @contextlib.asynccontextmanager
    async def without(self, service, fault):
        container = self.container(service)
        names = container.attrs["NetworkSettings"]["Networks"]
        networks = [self._docker.networks.get(name) for name in names]
        begin, end = {
            "killed": (container.kill, container.start),
            "paused": (container.pause, container.unpause),
            "disconnected": (
                lambda: [each.disconnect(container) for each in networks],
                lambda: [each.connect(container, aliases=[service]) for each in networks],
            ),
        }[fault]
        await asyncio.to_thread(begin)
        try:
            yield
        finally:
            await asyncio.to_thread(end)

    async def run_compose(self, *arguments):
        return await asyncio.to_thread(self.compose.output, *arguments)

    async def on_disks(self, script):
        """Runs a shell script in the folder that holds the three volumes."""
        run = self.container("control-plane").exec_run
        status, output = await asyncio.to_thread(run, ["sh", "-ec", script], workdir="/disks")
        assert status == 0, output

    async def status(self):
        """Empty while the reporter is away."""
        with contextlib.suppress(aiohttp.ClientError, asyncio.TimeoutError):
            return await fetch("GET", f"{self._status_url}/status")
        return {}

    async def until_status(self, condition, what):
        async def holds():
            status = await self.status()
            return status and condition(status)

        await until(holds, 60, what, POLL_S)

    async def until_ready(self):
        def all_is_well(status):
            return status["ready"] and all(part["alive"] for part in status["services"].values())

        await self.until_status(all_is_well, "the worker is ready, and every service is heard")

    async def records(self):
        """Return all that the control plane has been told. Only what is new is fetched."""
        known = self._records
        had = {name: len(items) for name, items in known.items()}
        news = await fetch("GET", f"{self.records_url}/records?{urlencode(had)}")
        for name, items in news.items():
            known[name][had[name] :] = items
        return known

    async def until_reported(self, condition, what):
        async def holds():
            statuses = (await self.records())["statuses"]
            return statuses and condition(statuses[-1])

        await until(holds, 60, what, POLL_S)


async def fetch(method, url):
    timeout = aiohttp.ClientTimeout(5)
    async with aiohttp.request(method, url, timeout=timeout, raise_for_status=True) as reply:
        return await reply.json()
