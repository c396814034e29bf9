"""The llama and ollama images on the real engines, in a base that has no Python."""

import asyncio
import json
import shutil
import signal

import pytest

from scripts.base_images import derived_image, llama_image
from scripts.model import model_file
from scripts.programs import conda_environment
from tests.support.instance import instance
from tests.support.waiting import until

pytestmark = pytest.mark.docker

OLLAMA = "ollama=0.24.0=cpu*"
MODEL = "/models/smollm2.gguf"
LLAMA = {"LLAMA_MODEL": MODEL, "LLAMA_ARGS": "-t 1 -np 2 --host 0.0.0.0 --alias 'smol $(lm)'"}
COMPLETION = {"prompt": "The capital of France is", "max_tokens": 8, "temperature": 0}
# A benchmark on the CPU takes long. test_compose.py has one of the real llama.cpp.
KNOWN_SCORE = "mkdir -p /workspace/workergate && echo 100 >/workspace/workergate/.has_benchmark"


@pytest.fixture(scope="module")
def base():
    def copy_ollama(context):
        prefix = conda_environment(OLLAMA)
        shutil.copytree(prefix, context / "ollama", symlinks=True)

    return derived_image(
        "real-engines",
        llama_image(),
        f"# {OLLAMA}",
        "COPY ollama /opt/ollama",
        "RUN ln -s /opt/ollama/bin/ollama /usr/bin/ollama",
        "ENV OLLAMA_HOST=0.0.0.0:11434",
        fill_context=copy_ollama,
    )


@pytest.fixture
async def vast(http):
    async with instance(http) as made:
        yield made


async def start(vast, image, env, on_start=None):
    """With `on_start`, as in Vast's SSH mode, where a shell replaces the entrypoint."""
    options = {"entrypoint": ["sh", "-ec", on_start], "working_dir": "/root"} if on_start else {}
    await vast.start(image, env, volumes=[f"{model_file()}:{MODEL}:ro"], **options)


async def test_llama_answers_and_outlives_the_drain(vast, base, tmp_path):
    (tmp_path / ".has_benchmark").write_text("100")
    volumes = [f"{model_file()}:{MODEL}:ro", f"{tmp_path}:/workspace/workergate"]
    image = await vast.build("llama", base)
    await vast.start(image, LLAMA | {"DRAIN_SECONDS": "120"}, volumes=volumes)
    await vast.ready(300)

    answer = await vast.answer("/v1/completions", COMPLETION)

    assert "Paris" in answer["choices"][0]["text"]
    assert answer["model"] == "smol $(lm)"
    assert await vast.open_ports() <= {3000, 3001}
    await vast.shell("workergate --version && workergate status")

    long_stream = COMPLETION | {"max_tokens": 60, "ignore_eos": True, "stream": True}
    async with vast.post("/v1/completions", long_stream) as reply:
        await reply.content.readline()
        vast.container.kill(signal.SIGTERM)
        *_, last, done = (await reply.content.read()).strip().split(b"\n\n")

    assert json.loads(last.removeprefix(b"data: "))["usage"]["completion_tokens"] == 60
    assert done == b"data: [DONE]"
    assert (await asyncio.to_thread(vast.container.wait))["StatusCode"] == 0
    assert (await vast.control_plane.deletion_of(vast.ticket))["status"] == "Success"
    assert "the engine exited" not in vast.output()


async def test_a_killed_engine_is_reported_and_started_again(vast, base):
    await start(vast, await vast.build("llama", base), LLAMA, f"{KNOWN_SCORE}; workergate-start")
    await vast.ready()
    assert "already running" in await vast.shell("! workergate-start")

    await vast.shell("kill -KILL $(grep -lx llama-server /proc/[0-9]*/comm | cut -d/ -f3)")

    await until(lambda: "the engine exited with status 137" in vast.control_plane.error())
    await until(vast.control_plane.is_ready, 120)
    assert "Paris" in (await vast.answer("/v1/completions", COMPLETION))["choices"][0]["text"]


async def test_a_missing_model_name_is_reported_and_ends_the_container(vast, base):
    await start(vast, await vast.build("llama", base), {})

    assert (await asyncio.to_thread(vast.container.wait))["StatusCode"] == 1
    assert vast.control_plane.error().startswith("MODEL_NAME is not set")


async def test_ollama_serves_a_model_that_it_already_has(vast, base):
    import_model = f"""
        {KNOWN_SCORE}
        printf 'FROM {MODEL}\\nPARAMETER num_thread 1\\n' >Modelfile
        OLLAMA_MODELS=/workspace/ollama/models ollama serve &
        until ollama list; do sleep 0.2; done
        ollama create smol
        kill $!; wait
        exec workergate-start
    """
    await start(vast, await vast.build("ollama", base), {"OLLAMA_MODEL": "smol"}, import_model)
    await vast.ready()

    answer = await vast.answer("/v1/completions", COMPLETION)

    assert "Paris" in answer["choices"][0]["text"]
    assert "Model pull complete: smol" in vast.output()
    assert "Pulling model" not in vast.output()
    assert await vast.open_ports() <= {3000, 3001}


async def test_a_model_that_ollama_cannot_pull_is_reported(vast, base):
    await start(vast, await vast.build("ollama", base), {"MODEL_NAME": "127.0.0.1:9/no/model"})

    await until(lambda: "Failed to pull model: 127.0.0.1:9/no" in vast.control_plane.error(), 60)
