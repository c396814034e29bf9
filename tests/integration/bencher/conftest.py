"""`workergate bencher` alone, on a real Redis. The test hears its signals and plays the proxy."""

import asyncio

import psutil
import pytest

from tests.support.forking import ForkedCommand
from tests.support.waiting import until
from tests.support.worker import clean_environment, store_score
from workergate.bus.redis_bus import RedisBus
from workergate.bus.signals import EngineMetrics, EngineState, ProxyState
from workergate.settings import read_settings


class Bencher:
    def __init__(self, directory, engine, redis_url):
        self.directory = directory
        self.model_log = directory / "model.log"
        self.model_log.touch()
        self.output = directory / "output.log"
        self.output.touch()
        self.indicator = directory / ".has_benchmark"
        self.env = {
            "BACKEND": "vllm",
            "MODEL_NAME": "stand-in",
            "MODEL_SERVER_URL": engine.url,
            "MODEL_LOG": self.model_log,
            "STATE_DIR": directory,
            "REDIS_URL": redis_url,
            "PROBE_SECONDS": 0.2,
            "BENCHMARK_SECONDS": 2,
            "MAX_CONCURRENCY": 4,
        }
        self.bus = RedisBus(read_settings(clean_environment(self.env)))
        self.states, self.engine_metrics = [], []
        self.proxy = {}  # the fields of its heartbeat
        self.process = None

    def start(self, score=None, **env):
        if score:
            store_score(self.directory, score)
        self.env |= env
        self.states.clear()
        self.process = ForkedCommand(
            ["bencher"], clean_environment(self.env), self.directory, self.output, self.output
        )

    async def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            await asyncio.sleep(0.1)  # its last signals are still on their way to `states`

    async def reaches(self, phase, seconds=60):
        def latest():
            return self.states and self.states[-1].phase == phase and self.states[-1]

        return await until(latest, seconds, f"the phase {phase}")

    async def heartbeats(self, count):
        wanted = len(self.states) + count
        await until(lambda: len(self.states) >= wanted)

    def phases(self):
        return {state.phase.value for state in self.states}

    def children(self):
        return psutil.Process(self.process.pid).children()

    def log(self, line):
        with self.model_log.open("a") as file:
            print(line, file=file)

    def hear(self, signal):
        if isinstance(signal, EngineState):
            self.states.append(signal)
        elif isinstance(signal, EngineMetrics):
            self.engine_metrics.append(signal)

    async def play_proxy(self):
        while True:
            await self.bus.publish(ProxyState(started_at=1, **self.proxy))
            await asyncio.sleep(0.1)


@pytest.fixture
async def bencher(tmp_path, engine, redis_url):
    made = Bencher(tmp_path, engine, redis_url)
    tasks = [asyncio.create_task(job) for job in (made.bus.listen(made.hear), made.play_proxy())]
    yield made
    await made.kill()
    print(made.output.read_text(errors="replace"))
    for task in tasks:
        task.cancel()
    await made.bus.redis.aclose()
