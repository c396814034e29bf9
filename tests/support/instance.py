"""A container that plays a Vast instance, with a stand-in control plane at its gateway."""

import asyncio
import contextlib
import secrets
import subprocess
from urllib.parse import urlsplit

import docker

from scripts.cache import locked
from tests.support.control_plane import StandInControlPlane
from tests.support.waiting import until
from tests.support.worker import MASTER_TOKEN, WORKERGATE


def run_build(*arguments, **options):
    command = [*WORKERGATE, "build", *arguments]
    return subprocess.run(command, capture_output=True, text=True, **options)


def build_image(engine, base, **options):
    """One at a time, so that builds on the same base share its layers."""
    tag = f"workergate-test/{engine}:{secrets.token_hex(4)}"
    with locked(f"build-on-{base.rpartition(':')[2]}"):
        done = run_build(engine, "--base", base, "--tag", tag, **options)
    assert done.returncode == 0, done.stderr[-4000:]
    return tag


class Instance:
    def __init__(self, client, network, control_plane, http):
        self.client = client
        self.network = network
        self.gateway = network.attrs["IPAM"]["Config"][0]["Gateway"]
        self.control_plane = control_plane
        self.http = http
        self.container = None
        self.built = []

    async def build(self, engine, base, **options):
        self.built.append(await asyncio.to_thread(build_image, engine, base, **options))
        return self.built[-1]

    def address_of(self, server):
        return f"http://{self.gateway}:{server.port}"

    async def start(self, image, env=(), **options):
        environment = {
            "CONTAINER_ID": "7",
            "PUBLIC_IPADDR": "192.0.2.7",  # as on Vast, not the container's own address
            "VAST_TCP_PORT_3000": "40123",
            "REPORT_ADDR": self.address_of(self.control_plane),
            "MASTER_TOKEN": MASTER_TOKEN,
            "USE_SSL": "false",  # the stand-in signs no certificate
            "BENCHMARK_SECONDS": "2",
        } | dict(env)
        self.container = self.client.containers.create(
            image, environment=environment, network=self.network.name, **options
        )
        await asyncio.to_thread(self.container.start)
        self.container.reload()
        self.host = self.container.attrs["NetworkSettings"]["Networks"][self.network.name][
            "IPAddress"
        ]

    async def ready(self, seconds=120):
        """Waits for a new status that says so, and stops early at an error."""
        plane, heard = self.control_plane, len(self.control_plane.statuses)

        def has_verdict():
            return len(plane.statuses) > heard and (plane.is_ready() or plane.error())

        try:
            await until(has_verdict, seconds, "the worker is ready")
        except AssertionError:
            print(await self.shell("curl --silent 127.0.0.1:9300/status || true"))
            raise
        assert plane.error() == ""

    def post(self, route, payload, **options):
        url = self.control_plane.last["url"]
        self.ticket = self.control_plane.ticket(url)
        envelope = {"auth_data": self.ticket, "payload": payload}
        inner = f"{urlsplit(url).scheme}://{self.host}:3000"
        return self.http.post(inner + route, json=envelope, **options)

    async def answer(self, route, payload, **options):
        async with self.post(route, payload, **options) as reply:
            assert reply.ok, await reply.text()
            return await reply.json()

    async def shell(self, script, **options):
        done = await asyncio.to_thread(self.container.exec_run, ["sh", "-ec", script], **options)
        assert done.exit_code == 0, done.output.decode()
        return done.output.decode()

    async def open_ports(self):
        """The TCP ports that listen beyond loopback."""
        ports = set()
        for row in (await self.shell("cat /proc/net/tcp*")).splitlines():
            _, local, _, state, *_ = row.split()
            address, _, port = local.partition(":")
            if state == "0A" and not address.endswith(("7F", "01000000")):
                ports.add(int(port, 16))
        return ports

    def output(self):
        return self.container.logs().decode(errors="replace") if self.container else ""


@contextlib.asynccontextmanager
async def instance(http, *, online=False, control_plane=None):
    """Unless `online`, it can reach nothing but this machine."""
    client = docker.from_env(timeout=120)
    created = client.networks.create(f"workergate-test-{secrets.token_hex(4)}", internal=not online)
    made = Instance(client, created, control_plane or StandInControlPlane(), http)
    try:
        await made.control_plane.start(made.gateway)
        yield made
    finally:
        print(made.output()[-20_000:])
        if made.container:
            made.container.remove(force=True, v=True)
        for tag in made.built:
            client.images.remove(tag, noprune=True)  # its layers speed up the next build
        await made.control_plane.stop()
        created.remove()
        client.close()
