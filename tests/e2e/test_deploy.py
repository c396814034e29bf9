"""From `workergate deploy` to a real model's answer, with the stand-in for Vast in between."""

import asyncio
import ipaddress

import openai
import pytest

from scripts.base_images import llama_image
from scripts.model import model_file
from tests.support.forking import ForkedCommand
from tests.support.instance import instance
from tests.support.vast import StandInVast
from tests.support.waiting import HOST, free_port, is_listening, until
from tests.support.worker import clean_environment, run_command

pytestmark = pytest.mark.docker

MODEL = "/models/smollm2.gguf"
FILE = """
name: chat
image: {image}
gpus: num_gpus=1
env:
  LLAMA_MODEL: {model}
  LLAMA_ARGS: --alias 'smol lm' -t 1 -np 2
  HF_TOKEN: ${{HF_TOKEN}}
"""
TOKEN = "hf_c81d0b6e5a4f"


async def rent_when_asked(machine, workspace):
    """Do what Vast does for a cold endpoint: start the group's template on a machine."""
    from vastai.utils import parse_env

    vast = machine.control_plane
    await until(lambda: vast.asked("/route/"), 60)
    (group,) = vast.console.groups.values()
    template = vast.console.template_of(group)
    flags = parse_env(template["env"])
    assert (template["runtype"], flags.pop("-p 3000:3000")) == ("args", "1")
    settings = vast.rent(vast.console.endpoints[group["endpoint_id"]]) | {
        "PUBLIC_IPADDR": str(ipaddress.ip_address(machine.gateway) + 1),  # the first container's
        "VAST_TCP_PORT_3000": "3000",
        "USE_SSL": "true",
    }
    volumes = [f"{model_file()}:{MODEL}:ro", f"{workspace}:/workspace/workergate"]
    await machine.start(f"{template['image']}:{template['tag']}", flags | settings, volumes=volumes)


async def test_a_deployed_model_streams_to_openais_client(http, tmp_path, state_dir):
    (workspace := tmp_path / "workspace").mkdir()
    (workspace / ".has_benchmark").write_text("100")  # A benchmark on the CPU takes long.
    async with instance(http, control_plane=StandInVast()) as machine:
        vast = machine.control_plane
        vast.url = machine.address_of(vast)
        image = await machine.build("llama", llama_image())
        (tmp_path / "endpoint.yaml").write_text(FILE.format(image=image, model=MODEL))

        async def workergate(*words):
            done = await run_command(words, vast.env | {"HF_TOKEN": TOKEN}, tmp_path)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        deployed, _ = await asyncio.gather(
            workergate("deploy", "endpoint.yaml", "--yes"), rent_when_asked(machine, workspace)
        )

        assert deployed.endswith("The endpoint chat is serving.\n")
        assert vast.last["url"].startswith("https://")
        assert f"{image}+" in await machine.shell("workergate status")
        assert f"{image}+" in machine.output()
        assert TOKEN in await machine.shell("echo $HF_TOKEN")

        port, log = free_port(), tmp_path / "router.log"
        settings = vast.env | {
            "VAST_ENDPOINTS": "smol lm=chat",
            "ROUTER_PORT": port,
            "STATE_DIR": state_dir,
        }
        router = ForkedCommand(["router"], clean_environment(settings), tmp_path, log, log)
        try:
            await until(lambda: is_listening(port))
            key = (await run_command(["key"], {"STATE_DIR": state_dir}, tmp_path)).stdout.strip()
            client = openai.AsyncOpenAI(base_url=f"http://{HOST}:{port}/v1", api_key=key)
            stream = await client.chat.completions.create(
                model="smol lm",
                messages=[{"role": "user", "content": "What is the capital of France?"}],
                max_tokens=16,
                temperature=0,
                stream=True,
            )
            parts = [choice.delta.content async for chunk in stream for choice in chunk.choices]
            await client.close()
        finally:
            router.kill()
            print(log.read_text())

        assert len(words := list(filter(None, parts))) > 1
        assert "Paris" in "".join(words)
        assert (await vast.deletion_of(vast.asked("/route/")[-1].reply))["status"] == "Success"

        await workergate("undeploy", "endpoint.yaml", "--yes")
        assert vast.workers == vast.console.endpoints == vast.console.templates == {}
