"""`workergate up` as real processes, between a stand-in engine and a stand-in control plane."""

import asyncio
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import msgspec
import psutil

from tests.support.engine import READY_LINE
from tests.support.forking import ForkedCommand, can_fork_with
from tests.support.waiting import HOST, free_port, is_listening, until
from workergate.bus.signals import PROMPT_TOKEN_WORKLOAD, Costs

WORKERGATE = [sys.executable, "-m", "workergate_cli"]
MASTER_TOKEN = "master-token-of-the-tests"


def clean_environment(env):
    """None of the developer's own settings, so that no default can reach a real control plane."""
    inherited = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    return inherited | {name: str(value) for name, value in env.items() if value is not None}


def store_score(directory, score, **costs):
    """Write the files of a benchmark that has measured these costs.

    `score` is the rate of answer tokens. Unless `costs` says otherwise, it is the reported score
    too, and prompts are estimated at no tokens, so a request weighs exactly its `max_tokens`.
    """
    costs = costs or {"prompt_token": PROMPT_TOKEN_WORKLOAD, "tokens_per_byte": 0}
    costs = Costs(score=score, **{"saturating": 8} | costs)
    report = {"score": costs.first_score, "costs": costs}
    (directory / ".has_benchmark.json").write_bytes(msgspec.json.encode(report))
    (directory / ".has_benchmark").write_text(str(costs.first_score))


async def run_command(arguments, env, cwd):
    """Run a forked `workergate ARGUMENTS` to its end."""
    with tempfile.TemporaryDirectory() as folder:
        outputs = Path(folder, "stdout"), Path(folder, "stderr")
        process = ForkedCommand(arguments, clean_environment(env), cwd, *outputs)
        try:
            await until(lambda: process.poll() is not None, 150, f"{arguments} ends")
        finally:
            process.kill()
        texts = [output.read_text() for output in outputs]
    return subprocess.CompletedProcess(arguments, process.poll(), *texts)


class Worker:
    """A worker that has a stored score with measured costs, as after its first benchmark.

    With `score=None` it has yet to run that benchmark. `env` adds to its settings, where None
    unsets one.
    """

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
        if score is not None:
            store_score(directory, score)
            if self.env.get("WORKLOAD_MODE") == "requested":
                self.with_bare_score()

    def store_costs(self, **costs):
        """Replace the costs that were stored with the score."""
        store_score(self.directory, float(self.indicator.read_text()), **costs)
        return self

    def with_bare_score(self):
        """Keep only the number, as the PyWorker stores it. That selects the `requested` mode."""
        (self.directory / ".has_benchmark.json").unlink(missing_ok=True)
        return self

    def spawn(self, command=None):
        """Start `command`, or else `workergate up`, which is forked where that is possible."""
        env, log = clean_environment(self.env), self.directory / "output.log"
        if command is None and can_fork_with(env):
            self.process = ForkedCommand(["up"], env, self.directory, log, log)
            return
        with log.open("ab") as output:
            self.process = subprocess.Popen(
                command or [*WORKERGATE, "up"],
                env=env,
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
        return await run_command(arguments, self.env | env, self.directory)

    def processes(self):
        if self.process is None or self.process.poll() is not None:
            return []
        try:
            root = psutil.Process(self.process.pid)
            return [root, *root.children(recursive=True)]
        except psutil.NoSuchProcess:  # it has just ended, and the fork server has reaped it
            return []

    def service(self, name):
        """The live "proxy", "reporter", "bencher", "router", "jobs" or "redis-server"."""
        for child in psutil.Process(self.process.pid).children(recursive=name == "jobs"):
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

    async def close(self):
        self.kill()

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
