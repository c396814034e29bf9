"""`workergate up` as real processes, between a stand-in engine and a stand-in control plane."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from tests.support.engine import READY_LINE
from tests.support.waiting import HOST, free_port, is_listening, until

WORKERGATE = [sys.executable, "-m", "workergate_cli"]
MASTER_TOKEN = "master-token-of-the-tests"


def clean_environment(env):
    """None of the developer's own settings, so that no default can reach a real control plane."""
    inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    return inherited | {name: str(value) for name, value in env.items() if value is not None}


class Worker:
    """`env` adds to the settings; None unsets one. `score=None` makes it run its benchmark."""

    def __init__(self, directory: Path, engine, control_plane, http, score=1e9, **env):
        self.directory = directory
        self.engine = engine
        self.control_plane = control_plane
        self.http = http
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self.model_log = directory / "model.log"
        self.model_log.touch()
        self.indicator = directory / ".has_benchmark"
        if score is not None:
            self.indicator.write_text(str(score))
        self.env = {
            "BACKEND": "vllm",
            "MODEL_NAME": "stand-in",
            "MODEL_SERVER_URL": engine.url,
            "MODEL_LOG": self.model_log,
            "STATE_DIR": directory,
            "REPORT_ADDR": control_plane.url,
            "MASTER_TOKEN": MASTER_TOKEN,
            "WORKER_PORT": self.port,
            "STATUS_PORT": free_port(),
            "ROUTER_PORT": free_port(),
        } | env
        self.status_url = f"http://{HOST}:{self.env['STATUS_PORT']}"
        self.router_url = f"http://{HOST}:{self.env['ROUTER_PORT']}"
        self.process = None
        self._calls = []

    def store_costs(self, **costs):
        """As if the score had been measured together with them."""
        score = float(self.indicator.read_text())
        report = {"score": score, "costs": {"score": score, "saturating": 8, **costs}}
        (self.directory / ".has_benchmark.json").write_text(json.dumps(report))
        return self

    def spawn(self, command=(*WORKERGATE, "up")):
        with (self.directory / "output.log").open("ab") as output:
            self.process = subprocess.Popen(
                command,
                env=clean_environment(self.env),
                cwd=self.directory,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )

    async def start(self):
        """Spawn it and wait until the stand-in control plane hears that it is ready."""
        heard = len(self.control_plane.statuses)
        self.spawn()
        plane = self.control_plane
        try:
            await until(lambda: is_listening(self.port), 60)
            self.log(READY_LINE)
            await until(lambda: len(plane.statuses) > heard and plane.is_ready(), 60)
        except AssertionError:
            print(self.output())  # after a fixture's failure, pytest hides what teardown prints
            raise
        return self

    async def command(self, *arguments, **env):
        """Run another `workergate` command with this worker's settings."""
        return await asyncio.to_thread(
            subprocess.run,
            [*WORKERGATE, *arguments],
            env=clean_environment(self.env | env),
            cwd=self.directory,
            capture_output=True,
            text=True,
            timeout=150,
        )

    def processes(self):
        if self.process is None or self.process.poll() is not None:
            return []
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def service(self, name):
        """The live child that is "proxy", "reporter", "bencher", "router" or "redis-server"."""
        for child in psutil.Process(self.process.pid).children():
            with contextlib.suppress(psutil.Error):
                alive = child.status() != psutil.STATUS_ZOMBIE
                if alive and (name in child.cmdline() or name == child.name()):
                    return child
        return None

    async def restart_proxy(self, how="kill"):
        """Wait until the next one admits."""
        starts = self.output().count("admitting requests")
        getattr(self.service("proxy"), how)()
        await until(lambda: self.output().count("admitting requests") > starts)
        await until(self.control_plane.is_ready)

    def kill(self):
        for call in self._calls:
            call.cancel()
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        if self.process:
            self.process.wait()

    def log(self, line):
        with self.model_log.open("a") as file:
            print(line, file=file)

    def output(self):
        path = self.directory / "output.log"
        return path.read_text(errors="replace") if path.exists() else ""

    def ticket(self, **options):
        return self.control_plane.ticket(self.url, **options)

    def post(self, ticket=None, route="/v1/completions", session_id=None, **payload):
        """A request of workload 10, unless `max_tokens` says otherwise."""
        envelope = {
            "auth_data": ticket or self.ticket(),
            "payload": {"prompt": "hello", "max_tokens": 10} | payload,
            "session_id": session_id,
        }
        return self.http.post(self.url + route, json=envelope)

    async def call(self, ticket=None, **options):
        """The status of a request whose reply was read to its end."""
        async with self.post(ticket, **options) as reply:
            await reply.read()
            return reply.status

    def call_in_background(self, ticket=None, **options):
        task = asyncio.create_task(self.call(ticket, **options))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        self._calls.append(task)
        return task
