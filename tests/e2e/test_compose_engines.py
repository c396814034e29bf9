"""The engine container's command and health check for each GPU engine, on a stand-in base."""

import contextlib
import json
import uuid

import aiohttp
import docker
import pytest

from scripts.cache import CHECKOUT
from scripts.containers import TEST_IMAGE, Compose
from tests.support.engine_base import FILES
from tests.support.profiles import body_of, prepare, profile_of, routes_of, sample_of
from tests.support.waiting import until
from workergate.runtime.files import replace_file

pytestmark = pytest.mark.docker

OVERRIDE = """
services:
  engine:
    deploy: !reset null
    ulimits: !reset null
    environment:
      PYTHONPATH: /usr/lib/python3/dist-packages
    volumes: %s
"""


@pytest.fixture(scope="module")
def override(tmp_path_factory):
    """Takes the GPU away, and puts the stand-in's programs into the services' image."""
    Compose({"SERVICES_IMAGE": TEST_IMAGE}).prepare_images(with_engine=False)
    directory = tmp_path_factory.mktemp("stand-in")
    mounts = ["./tests/support:/stand-ins/tests/support:ro"]
    for number, (path, text) in enumerate(FILES.items()):
        replace_file(directory / str(number), text.encode(), 0o755)
        mounts.append(f"{directory}/{number}:/{path}:ro")
    (directory / "override.yaml").write_text(OVERRIDE % json.dumps(mounts))
    return directory / "override.yaml"


@pytest.mark.parametrize("backend", ["sglang", "trtllm", "tgi", "wan", "comfyui"])
async def test_the_engine_answers_beyond_loopback_and_is_healthy(override, http, backend):
    variables = {
        "COMPOSE_PROJECT_NAME": f"workergate-test-{uuid.uuid4().hex[:8]}",
        "BACKEND": backend,
        "MODEL_NAME": "stand-in",
        "ENGINE_IMAGE": TEST_IMAGE,
    }
    compose = Compose(variables, [CHECKOUT / "compose.yaml", override])
    route = routes_of(BACKEND=backend)[profile_of(BACKEND=backend).benchmark_route]
    request = prepare(route, sample_of(route))

    async def answers(address):
        with contextlib.suppress(aiohttp.ClientError):
            url = f"http://{address}:18000{route.engine_path}"
            headers = {"Content-Type": request.content_type}
            async with http.post(url, data=body_of(request), headers=headers) as reply:
                assert reply.ok, await reply.text()
                return True

    with contextlib.closing(docker.from_env()) as client:
        try:
            compose.output("up", "--detach", "--no-build", "engine")
            engine = client.containers.get(f"{compose.project}-engine-1")
            (network,) = engine.attrs["NetworkSettings"]["Networks"].values()

            await until(lambda: answers(network["IPAddress"]), 60, pause_s=0.2)

            _, *health_check = engine.attrs["Config"]["Healthcheck"]["Test"]
            assert engine.exec_run(health_check).exit_code == 0
        finally:
            print(compose.output("logs", "engine"))
            compose.output("down", "--volumes", "--timeout", "0")
