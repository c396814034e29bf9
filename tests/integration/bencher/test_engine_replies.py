"""What the bencher makes of a user's engine: its streams, its workload hook and its `about`."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from tests.support.waiting import until
from workergate.profiles.loader import load_profile
from workergate.settings import read_settings
from workergate_bencher.measure.client import engine_client

PROFILE = """\
health: {route: /health}
about: {route: /about, fields: [arguments]}
routes:
  /chat:
    workload: %s
    tokens: {prompt: [messages], limit: [max_tokens]}
    benchmark: {payload: "workergate.engines.openai:chat_sample"}
"""
BY_LIMIT = "{first_of: [max_tokens], default: 500}"
HOOKS = """\
def answer(payload, settings):
    return payload["max_tokens"]

def both(payload, settings):
    return payload["max_tokens"] + len(payload["messages"][-1]["content"]) / 4
"""
READING_S = 0.05


@pytest.fixture
async def own(tmp_path):
    async def chat(request):
        reply = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await reply.prepare(request)
        await reply.write(b'data: {"choices":[{"delta":{"role":"assistant","content":""}}]}\n\n')
        await asyncio.sleep(READING_S)
        await reply.write(b'data: {"choices":[{"delta":{"content":"a"}}]}\n\ndata: [DONE]\n\n')
        return reply

    statuses = [503, 503]

    async def about(_):
        return web.json_response({"arguments": "few"}, status=statuses.pop() if statuses else 200)

    async def health(_):
        return web.Response()

    def environment(workload=BY_LIMIT):
        (tmp_path / "own_weights.py").write_text(HOOKS)
        (tmp_path / "own.yaml").write_text(PROFILE % workload)
        url = str(server.make_url(""))
        return {"ENGINE_PROFILE": str(tmp_path / "own.yaml"), "MODEL_SERVER_URL": url}

    app = web.Application()
    app.add_routes([web.post("/chat", chat), web.get("/about", about), web.get("/health", health)])
    async with TestServer(app) as server:
        yield environment


def client_of(env):
    settings = read_settings(env)
    return engine_client(load_profile(settings), settings)


async def test_the_first_token_is_the_first_event_with_text(own):
    async with client_of(own()) as client:
        call = await client.send_prompt(10, 2)

    assert call.first_byte_at - call.began_at >= READING_S


@pytest.mark.parametrize(
    ("workload", "is_timed"),
    [(BY_LIMIT, True), ("own_weights:answer", True), ("own_weights:both", False), ("500", False)],
)
async def test_long_prompts_are_timed_only_where_the_workload_is_the_answer(
    own, workload, is_timed
):
    async with client_of(own(workload)) as client:
        assert (client.full_size is not None) == is_timed


async def test_about_is_asked_until_it_answers_and_replaces_no_part_of_ours(own, bencher):
    def setup():
        details = json.loads((bencher.directory / ".has_benchmark.json").read_text())
        return details["fingerprint"]["engine"]

    bencher.start(BACKEND=None, BENCHMARK_SECONDS=1, **own())
    await bencher.reaches("ready")

    assert await until(lambda: setup().get("reported arguments")) == "few"
    assert setup()["arguments"].startswith("sha256:")
