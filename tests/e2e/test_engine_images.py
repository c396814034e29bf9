"""Each image whose engine needs a GPU, on a stand-in base with a stand-in engine; and the two that
need no engine of another's. test_real_engine_images.py has llama and ollama.
"""

import asyncio
import os
import sys
from random import Random

import pytest

from scripts.base_images import derived_image, python_image
from scripts.cache import CHECKOUT, run
from tests.support.engine_base import engine_base
from tests.support.instance import instance, run_build
from tests.support.stand_in_engines import STAND_INS
from tests.support.waiting import HOST, free_port, until
from tests.support.worker import WORKERGATE
from workergate.hooks import Sample
from workergate.profiles.loader import load_profile, read_built_in
from workergate.profiles.routes import load_routes
from workergate.settings import read_settings

pytestmark = pytest.mark.docker

SETTINGS = {"MODEL_NAME": "stand-in", "COMFY_MODEL": "sd3"}


@pytest.fixture(scope="module")
def base():
    return engine_base()


@pytest.fixture
async def vast(http):
    async with instance(http) as made:
        yield made


def sample_request(engine):
    settings = read_settings(SETTINGS | {"BACKEND": engine})
    profile = load_profile(settings)
    route = load_routes(profile, settings)[profile.benchmark_route]
    return profile.benchmark_route, route.sample_payload(Sample(Random(0), 0.02))


def one_engine_for_each_launch():
    """Engines with the same `launch` section have the same image, apart from BACKEND."""
    names = sorted(STAND_INS.keys() - {"llama", "ollama"})
    return list({repr(read_built_in(name).launch): name for name in names}.values())


@pytest.mark.parametrize("engine", one_engine_for_each_launch())
async def test_the_image_gets_ready_and_answers(vast, base, engine):
    stand_ins = f"{CHECKOUT}/tests/support:/stand-ins/tests/support:ro"
    await vast.start(await vast.build(engine, base), SETTINGS, volumes=[stand_ins])
    await vast.ready()

    async with vast.post(*sample_request(engine)) as reply:
        assert reply.status == 200
        assert await reply.read()
    assert (await vast.control_plane.deletion_of(vast.ticket))["status"] == "Success"
    assert await vast.open_ports() <= {3000, 3001}


async def test_the_null_image_holds_a_session_and_leaves_the_bases_python_alone(vast, base):
    await vast.start(await vast.build("null", base))
    await vast.ready()

    assert (await vast.answer("/session/create", {"lifetime": 60}))["session_id"]
    assert "No module named" in await vast.shell("! python3 -c 'import aiohttp'")


async def test_an_installed_wheel_builds_an_image(vast, base, tmp_path):
    install = ("-m", "uv", "pip", "install", "--system-certs", "--python", sys.executable)
    run(sys.executable, *install, "--no-deps", "--target", tmp_path, CHECKOUT)
    (tmp_path / "workergate/config/from-the-wheel").touch()
    (tmp_path / "workergate/config/.env").write_text("HF_TOKEN=private")
    elsewhere = {"cwd": "/", "env": os.environ | {"PYTHONPATH": str(tmp_path)}}

    await vast.start(await vast.build("hello_world", base, **elsewhere))
    await vast.ready()

    answer = await vast.answer("/generate", {"prompt": "one two", "max_response_tokens": 5})
    assert answer["text"] == "two one"
    shipped = (await vast.shell("ls -A /opt/workergate/packages/workergate/config")).split()
    assert "from-the-wheel" in shipped
    assert ".env" not in shipped


async def test_the_image_of_ones_own_model_has_its_dockerfile_and_restarts_it(vast, base, tmp_path):
    run(*WORKERGATE, "init", folder := tmp_path / "mine")
    (folder / "Dockerfile").write_text(f"FROM {base}\n")
    launch = "launch: {dockerfile: Dockerfile, command: 'python server.py {host} {port}'}"
    (folder / "other.yaml").write_text(f"extends: ./mine.yaml\n{launch}")
    tag = f"{vast.network.name}:1"
    await asyncio.to_thread(run, *WORKERGATE, "build", folder / "other.yaml", "--tag", tag)
    vast.built += [tag, f"{tag}-base"]
    await vast.start(tag)
    await vast.ready()

    await vast.shell("kill -KILL $(grep -l 'server[.]py' /proc/[0-9]*/cmdline | cut -d/ -f3)")

    assert "the engine exited with status 137" in await until(vast.control_plane.error)
    await until(vast.control_plane.is_ready, 60)
    assert await vast.answer("/predict", {"text": "abc"}) == {"text": "cba"}
    assert await vast.open_ports() <= {3000, 3001}
    await vast.shell("test -x /usr/local/bin/stand-in")  # which only that base has
    await vast.shell("test -f /workspace/workergate/.has_benchmark")


def test_a_dockerfile_that_copies_everything_gets_no_key(base, tmp_path):
    (tmp_path / "m.yaml").write_text("launch: {dockerfile: Dockerfile, command: x}\nscore: 1")
    (tmp_path / "Dockerfile").write_text(
        f"FROM {base}\nCOPY . /it\nRUN echo = $(ls -A /it) =; false"
    )
    (tmp_path / ".env").write_text("HF_TOKEN=private")

    assert "= Dockerfile m.yaml =" in run_build(tmp_path / "m.yaml").stderr


@pytest.mark.parametrize(
    ("options", "cpu_max", "threads"),
    [
        (["--cpus=1.5"], "", "1"),
        (["--tmpfs=/sys/fs/cgroup"], "400000 100000", "4"),
        (["--tmpfs=/sys/fs/cgroup"], "50000 100000", "1"),
        (["--tmpfs=/sys/fs/cgroup"], "max 100000", "32"),
    ],
)
def test_llama_has_no_more_threads_than_its_cpu_quota(options, cpu_max, threads):
    script = f"""
        [ -z '{cpu_max}' ] || echo '{cpu_max}' >/sys/fs/cgroup/cpu.max
        printf '#!/bin/sh\\necho $LLAMA_ARG_THREADS' >/server && chmod +x /server
        OMP_NUM_THREADS=64 LEAVE_HALF_THE_CORES=yes sh /images/serve-llama.sh /server m
    """  # `nproc` prints OMP_NUM_THREADS
    docker = "docker", "run", "--rm", "--network=none", f"--volume={CHECKOUT}/images:/images:ro"

    assert run(*docker, *options, python_image(), "sh", "-ec", script).strip() == threads


def test_a_base_that_cannot_be_pulled_is_named():
    missing = f"{HOST}:{free_port()}/engine:1"

    done = run_build("vllm", "--base", missing)

    assert done.returncode == 1
    assert done.stderr.splitlines()[-1].startswith(f"Error: cannot pull {missing} (")


def test_a_base_that_cannot_take_the_runtime_says_why():
    without_apt = derived_image("no-apt", python_image(), "RUN rm /usr/bin/apt-get")

    done = run_build("vllm", "--base", without_apt)

    assert done.returncode == 1
    assert "the base has no apt-get; use one built on Debian or Ubuntu" in done.stderr
    assert done.stderr.splitlines()[-1].startswith("Error: cannot build workergate-vllm on ")
