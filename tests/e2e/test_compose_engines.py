"""The engine container's command and health check for each GPU engine, on a stand-in base."""

import json
import uuid

import pytest

from scripts.cache import CHECKOUT
from scripts.containers import TEST_IMAGE, Compose
from tests.support.engine_base import FILES
from tests.support.waiting import until
from workergate.errors import SetupError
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
async def test_the_engine_starts_and_listens_beyond_loopback(override, backend):
    variables = {
        "COMPOSE_PROJECT_NAME": f"workergate-test-{uuid.uuid4().hex[:8]}",
        "BACKEND": backend,
        "MODEL_NAME": "stand-in",
        "ENGINE_IMAGE": TEST_IMAGE,
    }
    compose = Compose(variables, [CHECKOUT / "compose.yaml", override])
    _, *check = compose.services()["engine"]["healthcheck"]["test"]

    def healthy_at_its_network_address():
        try:
            compose.output("exec", "engine", *[w.replace("18000", "engine:18000") for w in check])
        except SetupError:
            return False
        return True

    try:
        compose.output("up", "--detach", "--no-build", "engine")
        await until(healthy_at_its_network_address, 60)
    finally:
        print(compose.output("logs", "engine"))
        compose.output("down", "--volumes", "--timeout", "0")
