"""PYWORKER_REPO, in a container that imitates a stock template: Python 3.10, `vastai`, no Redis."""

import importlib.metadata
import ssl
from pathlib import Path

import pytest
from aiohttp import web

from scripts.base_images import debian_image, derived_image
from scripts.cache import run
from scripts.programs import conda_environment
from tests.support.checkout import commit, copy_checkout
from tests.support.control_plane import StandInControlPlane
from tests.support.engine import StandInEngine
from tests.support.hosting import OPENING
from tests.support.instance import instance
from tests.support.waiting import until
from tests.support.worker import MASTER_TOKEN
from workergate_router.control_plane.certificates import Authority, SigningRequest

pytestmark = pytest.mark.docker

CLONE = "/workspace/vast-pyworker"
COMPLETION = {"prompt": "hello", "max_tokens": 4}
USERS_FILE = """
import iniconfig
from .words import GREETING

async def greet(**_):
    return f"{GREETING} {iniconfig.__name__}"

worker_of(
    HandlerConfig("/v1/completions", benchmark_config=SAMPLE, workload_calculator=lambda _: 7),
    HandlerConfig("/greet", remote_function=greet),
    log_action_config=LogActionConfig(on_load=["while the script runs"]),
).run()
"""


class SigningControlPlane(StandInControlPlane):
    def __init__(self, directory):
        super().__init__()
        self.authority = Authority(directory)
        self.signed = 0

    def routes(self):
        return [*super().routes(), web.post("/api/v0/sign_cert/", self._sign)]

    async def _sign(self, request):
        self.signed += 1
        key = SigningRequest(await request.read()).public_key
        return web.Response(body=self.authority.certify(key, 7, [request.remote]))


@pytest.fixture
def repository(tmp_path):
    return copy_checkout(tmp_path / "repository")


@pytest.fixture
def users_repository(tmp_path):
    """Laid out as Vast's own, and with a package that neither vastai nor workergate brings."""
    folder = tmp_path / "users-repository"
    (folder / "workers/vllm").mkdir(parents=True)
    (folder / "workers/vllm/worker.py").write_text(OPENING + USERS_FILE)
    (folder / "workers/vllm/words.py").write_text("GREETING = 'hello from'")
    (folder / "requirements.txt").write_text("iniconfig\r\n")
    run("git", "init", "--initial-branch", "release", folder)
    commit(folder)
    return folder


@pytest.fixture
async def template(http, tmp_path, repository, users_repository):
    """The container before its worker is launched, with an engine that has loaded."""
    tools = conda_environment("python=3.10", "uv")
    image = derived_image(
        "stock-template",
        debian_image(),
        "RUN apt-get update && apt-get install --yes --no-install-recommends git "
        "&& rm -rf /var/lib/apt/lists/* && git config --system safe.directory '*'",
        f"ENV PATH={tools}/bin:$PATH",
    )
    async with instance(http, online=True, control_plane=SigningControlPlane(tmp_path)) as vast:
        vast.engine = StandInEngine()
        await vast.engine.start(vast.gateway)
        env = {
            "BACKEND": "vllm",
            "MODEL_SERVER_URL": vast.address_of(vast.engine),
            "MODEL_LOG": "/var/log/vllm.log",
            "ROTATE_MODEL_LOG": "true",
            "USE_SSL": "true",
            "PYWORKER_REPO": "/repository",
            "SDK_VERSION": importlib.metadata.version("vastai"),
        }
        script = Path(__file__).parent.parent / "support/vast_launch.sh"
        mounts = {tools: tools, repository: "/repository", script: "/launch.sh"}
        mounts[users_repository] = "/users-repository"
        volumes = [f"{outside}:{inside}:ro" for outside, inside in mounts.items()]
        await vast.start(image, env, command="sleep infinity", init=True, volumes=volumes)
        vast.trust = ssl.create_default_context(
            cadata=vast.control_plane.authority.root_pem.decode()
        )
        yield vast
        await vast.engine.stop()


async def launch(vast, **env):
    """In a process group of its own, as the template's supervisor does."""
    start = "setsid bash /launch.sh >/proc/1/fd/1 2>&1 & echo $! >/launch.pid"
    await vast.shell(start, environment=env)
    await vast.ready(300)


async def terminate(vast):
    await vast.shell("kill -TERM -$(cat /launch.pid)")


async def stopped(vast):
    await until(lambda: "workergate_cli" not in str(vast.container.top()["Processes"]), pause_s=0.5)


async def test_the_worker_starts_drains_updates_and_runs_on_the_system_python(
    template, repository, http
):
    vast, plane = template, template.control_plane
    await vast.shell(f"""
        if command -v redis-server; then exit 1; fi
        git clone --quiet /repository {CLONE} && echo 1234.5 >{CLONE}/.has_benchmark
        echo 'RuntimeError: Engine failed in the last boot' >$MODEL_LOG
    """)

    await launch(vast)

    assert (await vast.answer("/v1/completions", COMPLETION, ssl=vast.trust))["choices"]
    assert plane.last["url"] == "https://192.0.2.7:40123"
    assert plane.signed == 1
    assert plane.last["max_perf"] == 1234.5
    assert "while the script runs" in await vast.shell("cat $MODEL_LOG")
    assert "installing requirements.txt" not in vast.output()
    await vast.shell(f"/workspace/worker-env/bin/python {CLONE}/worker.py status")

    # An update brings new code that needs a new package, which Vast's script does not install.
    with (repository / "requirements.txt").open("a") as requirements:
        print("iniconfig", file=requirements)
    with (repository / "cli/workergate_cli/__init__.py").open("a") as code:
        print("import iniconfig; print('the new code runs', flush=True)", file=code)
    commit(repository)
    update = f"https://{vast.host}:3000/pyworker/update"
    async with http.post(update, headers={"Authorization": MASTER_TOKEN}, ssl=vast.trust) as reply:
        assert reply.status == 200

    held = COMPLETION | {"stream": True, "hold": "open"}
    async with vast.post("/v1/completions", held, ssl=vast.trust) as stream:
        await terminate(vast)
        await until(lambda: not plane.is_ready())
        vast.engine.release("open")
        assert (await stream.read()).endswith(b"data: [DONE]\n\n")
    assert (await plane.deletion_of(vast.ticket))["status"] == "Success"
    await stopped(vast)

    await launch(vast)

    assert "the new code runs" in vast.output()
    assert (await vast.answer("/v1/completions", COMPLETION, ssl=vast.trust))["choices"]

    await terminate(vast)
    await stopped(vast)
    await vast.shell(f"rm -r /workspace/worker-env {CLONE}/.cache")
    await launch(vast, USE_SYSTEM_PYTHON="true")  # which is read-only here, and has no packages

    assert (await vast.answer("/v1/completions", COMPLETION, ssl=vast.trust))["choices"]


async def test_a_users_repository_is_installed_and_hosted(template):
    vast, plane = template, template.control_plane
    engine = {"MODEL_SERVER_URL": f"http://{vast.gateway}", "ENGINE_PORT": str(vast.engine.port)}

    await launch(vast, WORKER_REPO="/users-repository", WORKER_REF="release", **engine)

    assert await vast.answer("/greet", {}, ssl=vast.trust) == {"result": "hello from iniconfig"}
    assert (await vast.answer("/v1/completions", COMPLETION, ssl=vast.trust))["choices"]
    assert (await plane.deletion_of(vast.ticket))["status"] == "Success"
    assert plane.last["max_perf"] > 0
