import subprocess
import tempfile
from pathlib import Path

import aiohttp
import pytest
from hypothesis import settings

from tests.support.control_plane import StandInControlPlane
from tests.support.engine import StandInEngine
from tests.support.waiting import HOST, free_port, is_listening, until
from tests.support.worker import Worker

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def state_dir():
    """Shorter than `tmp_path`, which can be too long for Redis's socket."""
    with tempfile.TemporaryDirectory(prefix="workergate-") as directory:
        yield Path(directory)


@pytest.fixture
async def redis_url(tmp_path):
    """A real, disposable Redis."""
    port = free_port()
    command = ["redis-server", "--bind", HOST, "--port", str(port), "--save", ""]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.DEVNULL) as server:
        try:
            await until(lambda: is_listening(port))
            yield f"redis://{HOST}:{port}"
        finally:
            server.kill()


@pytest.fixture
async def http():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield session


@pytest.fixture
async def engine():
    async with StandInEngine() as stand_in:
        yield stand_in


@pytest.fixture
async def control_plane():
    async with StandInControlPlane() as stand_in:
        yield stand_in


@pytest.fixture
async def make_worker(state_dir, engine, control_plane, http):
    """Makes workers that are not started yet. Their output is shown if the test fails."""
    workers = []

    def make(engine=engine, control_plane=control_plane, **options):
        directory = state_dir / str(len(workers))
        directory.mkdir()
        workers.append(Worker(directory, engine, control_plane, http, **options))
        return workers[-1]

    yield make
    for worker in workers:
        worker.kill()
        print(worker.output()[-20_000:])


@pytest.fixture
async def worker(make_worker):
    return await make_worker().start()
