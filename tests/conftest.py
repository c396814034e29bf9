import importlib
import os
import subprocess
import tempfile
from pathlib import Path

import aiohttp
import pytest
from hypothesis import settings

from scripts.old_redis import old_redis_folder
from tests.support.control_plane import StandInControlPlane
from tests.support.engine import StandInEngine
from tests.support.vast import StandInVast
from tests.support.waiting import HOST, free_port, is_listening, until
from tests.support.worker import Worker
from workergate.errors import SetupError

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=50)
settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    if metafunc.definition.get_closest_marker("core"):
        metafunc.parametrize("redis_version", ["installed", "6.0"], indirect=True)


@pytest.fixture(autouse=True)
def redis_version(request, monkeypatch):
    """Puts Redis 6.0 first on PATH, for the second run of each `core` test."""
    if getattr(request, "param", None) != "6.0":
        return
    try:
        monkeypatch.setenv("PATH", str(old_redis_folder()), prepend=os.pathsep)
    except SetupError as error:
        if os.environ.get("REQUIRE_DOCKER"):  # as in CI, where nothing may be skipped
            raise
        pytest.skip(f"Redis 6.0 cannot be had: {error}")
    assert b" v=6.0." in subprocess.check_output(["redis-server", "--version"])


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
def anthropic():
    """Import this package late. It takes seconds, which each of xdist's processes would spend."""
    return importlib.import_module("anthropic")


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
async def stand_in_vast():
    async with StandInVast() as stand_in:
        yield stand_in


@pytest.fixture
def worker_class():
    return Worker


@pytest.fixture
async def make_worker(worker_class, state_dir, engine, control_plane, http):
    """Makes workers that are not started yet. Their output is shown if the test fails."""
    workers = []

    def make(engine=engine, control_plane=control_plane, **options):
        directory = state_dir / str(len(workers))
        directory.mkdir()
        workers.append(worker_class(directory, engine, control_plane, http, **options))
        return workers[-1]

    yield make
    for worker in workers:
        await worker.close()
        print(worker.output()[-20_000:])


@pytest.fixture
async def worker(make_worker):
    return await make_worker().start()
