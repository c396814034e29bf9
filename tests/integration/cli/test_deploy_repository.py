"""A profile in a git repository is deployed, and a worker runs with the template's variables.

tests/e2e/test_stock_template.py covers the steps by which a stock image starts that worker.
"""

import pytest
from aiohttp import web

from scripts.cache import run
from tests.support.checkout import commit
from tests.support.hosting import ask
from tests.support.server import StandInServer
from tests.support.waiting import HOST, free_port, until
from tests.support.worker import run_command
from workergate import __version__
from workergate_cli.deploy.flags import variables_in

TOKEN = "ghp_77e1c09a4b"
FILE = """
name: mine
gpus: num_gpus=1
repository:
  url: http://me:${{GIT_TOKEN}}@127.0.0.1:{port}/
  ref: {ref}
  profile: toy/toy.yaml
  workergate: http://127.0.0.1:{port}/
"""


class GitHost(StandInServer):
    """Serves a repository as plain files, which git can clone."""

    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def routes(self):
        return [web.static("/", self.folder / ".git")]

    def publish(self, *tag):
        commit(self.folder)
        identity = ("-c", "user.name=test", "-c", "user.email=test@localhost")
        for name in tag:
            run("git", "-C", self.folder, *identity, "tag", "--no-sign", "-m", name, name)
        run("git", "-C", self.folder, "update-server-info")
        return run("git", "-C", self.folder, "rev-parse", "HEAD").strip()


@pytest.fixture
async def host(tmp_path):
    run("git", "init", "--initial-branch", "main", tmp_path / "origin")
    await run_command(["init", "origin/toy"], {}, tmp_path)
    async with GitHost(tmp_path / "origin") as made:
        yield made


async def test_workers_run_the_commit_that_was_deployed(host, stand_in_vast, make_worker, tmp_path):
    vast = stand_in_vast

    async def deploy(ref):
        (tmp_path / "endpoint.yaml").write_text(FILE.format(port=host.port, ref=ref))
        words = ["deploy", "endpoint.yaml", "--yes", "--no-wait"]
        done = await run_command(words, vast.env | {"GIT_TOKEN": TOKEN}, tmp_path)
        assert TOKEN not in done.stdout + done.stderr
        return done

    def deployed():
        (group,) = vast.console.groups.values()
        return variables_in(vast.console.template_of(group)["env"])

    first = host.publish("v1")
    (host.folder / "toy/server.py").write_text("raise SystemExit('a bad version')")
    second = host.publish()

    assert "has no branch or tag 'v2'" in (await deploy("v2")).stderr
    await deploy("main")
    assert deployed()["WORKER_REF"] == second
    await deploy("v1")
    assert deployed()["WORKER_REF"] == first

    own = {"BACKEND": None, "MODEL_LOG": None, "MODEL_SERVER_URL": f"http://{HOST}:{free_port()}"}
    worker = make_worker(score=None, BENCHMARK_SECONDS=1, **own, **deployed())
    worker.spawn()
    await until(worker.control_plane.is_ready, 60)

    assert await ask(worker, "/predict", text="abc") == (200, {"text": "cba"})
    version = f"workergate {__version__}, {host.url}/@{first[:12]}+"
    assert version in (await worker.command("status")).stdout
    assert version in worker.output()
    assert TOKEN not in worker.output()
