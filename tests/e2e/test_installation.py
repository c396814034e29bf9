"""A built wheel and an install from git, each in an empty environment outside the checkout."""

import asyncio
import sys

import pytest
from uv import find_uv_bin

from scripts.cache import CHECKOUT, run
from tests.support.checkout import copy_checkout
from tests.support.engine import READY_LINE
from tests.support.waiting import until
from tests.support.worker import clean_environment


def uv(*arguments):
    run(find_uv_bin(), "--system-certs", *arguments)


def install(directory, source):
    repository = copy_checkout(directory / "repository")
    package = f"git+{repository.as_uri()}"
    if source == "wheel":
        uv("build", "--out-dir", directory / "dist", repository)  # by way of the source archive
        (package,) = directory.glob("dist/*.whl")
    venv = directory / "venv"
    uv("venv", "--python", sys.executable, venv)
    pins = CHECKOUT / "images/requirements.lock"
    uv("pip", "install", "--python", venv, "--constraint", pins, package)
    repository.rename(directory / "gone")
    return venv / "bin/workergate"


@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_the_installed_command_benchmarks_and_serves(tmp_path, make_worker, http, source):
    workergate = await asyncio.to_thread(install, tmp_path, source)
    worker = make_worker(score=None, BENCHMARK_SECONDS=2)

    worker.spawn([workergate, "up"])
    worker.log(READY_LINE)
    await until(worker.control_plane.is_ready, 90)

    ticket = worker.ticket()
    assert await worker.call(ticket) == 200
    assert (await worker.control_plane.deletion_of(ticket))["status"] == "Success"
    async with http.get(worker.status_url) as page:
        assert (page.status, page.content_type) == (200, "text/html")
    assert "comfyui-json" in run(workergate, "engines", cwd=tmp_path, env=clean_environment({}))
