"""Our gateway beside vllm-router and LiteLLM, each in front of one engine.

Only a gateway's own processes count: for ours the router and its Redis, but not the worker. Ours
checks a team's key, counts its usage, and keeps each stream resumable. vllm-router only forwards.
"""

import contextlib
import json
import sys
from pathlib import Path

import aiohttp
import psutil

from benchmarks import loads
from benchmarks.engine import WritingEngine
from benchmarks.figures import Figures, Measure
from benchmarks.subjects import INSTANT_ENGINE, Subject, all_of, not_started, running
from scripts.cache import cached_directory, run, say
from tests.support.nginx import nginx
from tests.support.waiting import HOST, free_port, until
from tests.support.worker import WORKERGATE

GATEWAYS = ("workergate", "vllm-router", "LiteLLM")
REQUEST = Measure("CPU per small request", "µs")
CHUNK = Measure("CPU per stream chunk", "µs")
MEMORY = Measure("Memory at rest", "MB")

_PACKAGES = {"vllm-router": "vllm-router==0.1.17", "litellm": "litellm[proxy]==1.108.22"}
# LiteLLM would fetch each of these from the internet.
_LITELLM_DOWNLOADS = (
    *("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS"),
    *("BLOG_POSTS", "POLICY_TEMPLATES"),
)
# LiteLLM would fall behind with more, and chunks that pile up cost less each.
_CONNECTIONS, _STREAMS, _CHUNKS = 32, 30, 150


async def compare_gateways(rounds):
    figures = Figures("Gateway")
    async with nginx(INSTANT_ENGINE) as engine, all_of(_gateway, GATEWAYS, engine) as gateways:
        for name, it in gateways.items():
            figures.add(MEMORY, name, it.memory_mb())
        for name, it in [*gateways.items()] * rounds:
            cost = await loads.small_requests(it, _CONNECTIONS, seconds=3, body=loads.PAYLOAD)
            figures.add(REQUEST, name, 1e6 * cost)
    async with WritingEngine() as engine, all_of(_gateway, GATEWAYS, engine) as gateways:
        for name, it in [*gateways.items()] * rounds:
            cost = await loads.stream_chunks(it, engine, _STREAMS, _CHUNKS, seconds=4.5)
            figures.add(CHUNK, name, 1e6 * cost)
    return figures


@contextlib.asynccontextmanager
async def _gateway(name, engine):
    async with contextlib.AsyncExitStack() as stack:
        # It lends the gateway a folder, a port and an HTTP client.
        place = await stack.enter_async_context(not_started(engine))
        if name == "workergate":
            _start_router(place)
            behind = running(name, engine, REPORT_ADDR=place.router_url, CONTAINER_ID=1)
            await stack.enter_async_context(behind)
        else:
            (_start_litellm if name == "LiteLLM" else _start_vllm_router)(place)
        await until(lambda: _serves(place), 120, f"{name} serves", pause_s=0.25)
        yield Subject(place.router_url, psutil.Process(place.process.pid), place)


async def _serves(place):
    if place.process.poll() is not None:
        raise RuntimeError(f"a gateway has ended:\n{place.output()}")
    url = f"{place.router_url}/v1/completions"
    with contextlib.suppress(aiohttp.ClientConnectionError):
        async with place.http.post(url, json=loads.PAYLOAD, headers=loads.HEADERS) as reply:
            return reply.ok


def _start_router(place):
    (place.directory / "router-keys").write_text(f"ours={loads.KEY}\nother=sk-of-another-team\n")
    (place.directory / "teams.yaml").write_text("ours: {share: 3}\nother: {share: 1}\n")
    place.env = {name: place.env[name] for name in ("STATE_DIR", "ROUTER_PORT", "MASTER_TOKEN")}
    place.spawn([*WORKERGATE, "router"])


def _start_vllm_router(place):
    workers = ["--worker-urls", place.engine.url, "--policy", "round_robin"]
    metrics = ["--prometheus-host", HOST, "--prometheus-port", str(free_port())]
    _start_peer(place, "vllm-router", [*workers, *metrics, "--log-level", "warning"], {})


def _start_litellm(place):
    model = loads.PAYLOAD["model"]
    engine = {"api_base": f"{place.engine.url}/v1", "api_key": "none"}
    served = {"model": f"text-completion-openai/{model}"} | engine
    config = place.directory / "litellm.json"
    config.write_text(json.dumps({"model_list": [{"model_name": model, "litellm_params": served}]}))
    env = {f"LITELLM_LOCAL_{name}": "True" for name in _LITELLM_DOWNLOADS}
    env |= {"LITELLM_MASTER_KEY": loads.KEY, "LITELLM_MODE": "PRODUCTION"}
    _start_peer(place, "litellm", ["--config", config], env)


def _start_peer(place, program, arguments, env):
    address = ["--host", HOST, "--port", str(place.env["ROUTER_PORT"])]
    place.env = env | {"HF_HUB_OFFLINE": "1"}
    place.spawn([_installed(program), *address, *arguments])


def _installed(program):
    """Return the program, which is installed into an environment of its own on first use."""
    package = _PACKAGES[program]

    def install(directory):
        say(f"Installing {package}")
        uv = (Path(sys.executable).with_name("uv"), "--quiet", "--system-certs")
        run(*uv, "venv", "--python", sys.executable, directory)
        # Without compiled modules, its first start would take more memory than the next.
        options = ("--python", directory, "--compile-bytecode", "--only-binary", ":all:")
        run(*uv, "pip", "install", *options, package)

    version = package.partition("==")[2]
    return cached_directory(f"{program}-{version}", install) / "bin" / program
