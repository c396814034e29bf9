"""A built wheel and an install from git, each in an empty environment outside the checkout."""

import asyncio
import sys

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
    return venv


def installed_files(venv):
    """Return the content of each file in our packages."""
    (packages,) = venv.glob("lib/*/site-packages")
    ours = (path for path in packages.glob("workergate*/**/*") if ".dist-info" not in str(path))
    return {path.relative_to(packages): path.read_bytes() for path in ours if path.is_file()}


async def test_both_install_the_same_command_which_benchmarks_and_serves(
    tmp_path, make_worker, http
):
    from_wheel, from_git = [
        await asyncio.to_thread(install, tmp_path / source, source) for source in ("wheel", "git")
    ]
    assert installed_files(from_git) == installed_files(from_wheel) != {}
    assert "workergate" in run(from_git / "bin/workergate", "--version", cwd=tmp_path)
    workergate = from_wheel / "bin/workergate"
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
