"""A server behind a route with `files` reads the same form as when a client calls it directly."""

import asyncio
import base64
import hashlib
import json
import random
import subprocess

import openai
import pytest
import requests
from aiohttp import web

from tests.support.router import API_KEY, AUTHORIZED, until_ready
from tests.support.server import StandInServer
from tests.support.waiting import until

PROFILE = """
health: {route: /health}
routes:
  /v1/images/edits:
    files: [image, mask]
    benchmark: {payload: {image: sample.png, prompt: __RANDOM_WORDS_3__}}
"""
PATH = "/v1/images/edits"
LARGE = random.Random(0).randbytes(3_000_000)
TEXTS = [
    *(("prompt", "é\r\n\N{GRINNING FACE} "), ("id", "007"), ("price", "1.50"), ("on", "true")),
    *(("options", '{"a": [1.0, null]}'), ("empty", ""), ("tag", "a"), ("tag", "b"), ("n[]", "1")),
]
FILES = [
    ("image", ('a "b"; é.PNG', LARGE, "Image/PNG")),
    ("image", ("猫" * 85, b"\r\n--\r\n", 'video/webm; codecs="vp8,opus"')),
    ("mask", ("empty, 100%25", b"")),
]


class FormServer(StandInServer):
    """It answers with the parts that aiohttp's parser finds."""

    def routes(self):
        return [web.get("/health", self._health), web.post(PATH, self._describe)]

    async def _health(self, _):
        return web.Response()

    async def _describe(self, request):
        parts = [
            [part.name, part.filename, part.headers.get("Content-Type"), digest(await part.read())]
            async for part in await request.multipart()
        ]
        return web.json_response(parts)


def digest(content):
    return content.decode() if len(content) < 100 else hashlib.sha256(content).hexdigest()


@pytest.fixture
async def server():
    async with FormServer() as running:
        yield running


def by_requests(url, _):
    return requests.post(url + PATH, TEXTS, files=FILES, headers=AUTHORIZED, timeout=30).json()


def by_curl(url, folder):
    (file := folder / 'é "a".bin').write_bytes(LARGE)
    command = ["curl", "--silent", "--oauth2-bearer", API_KEY, url + PATH, "--form-escape"]
    command += ["-F", f"image=@{file}", "-F", "mask=@/dev/null;type=text/csv; charset=utf-8"]
    command += [word for text in TEXTS for word in ("--form-string", "=".join(text))]
    return json.loads(subprocess.check_output(command))


def by_openai(url, _):
    with openai.OpenAI(base_url=f"{url}/v1", api_key=API_KEY) as client:
        images = [("a\\b.png", LARGE), ("b.jpg", b"b")]
        reply = client.images.with_raw_response.edit(image=images, prompt="007", n=2)
        return json.loads(reply.content)


async def test_forms_tickets_and_jobs_bring_the_same_files(make_worker, server, http, tmp_path):
    env = {"REPORT_ADDR": None, "ROUTER_API_KEY": API_KEY, "BENCHMARK_SECONDS": 1}
    worker = make_worker(server, score=None, ENGINE_PROFILE="mine.yaml", BACKEND=None, **env)
    (worker.directory / "mine.yaml").write_text(PROFILE)
    (worker.directory / "sample.png").write_bytes(b"sample")
    worker.spawn()
    await until_ready(http, worker.router_url, workers=1)

    for client in (by_requests, by_curl, by_openai):
        direct = await asyncio.to_thread(client, server.url, tmp_path)
        assert digest(LARGE) in [part[3] for part in direct]
        assert await asyncio.to_thread(client, worker.router_url, tmp_path) == direct

    async def post(url, body):
        async with http.post(url, json=body, headers=AUTHORIZED) as reply:
            return reply.status < 300 and await reply.json()

    url = f"data:image/png;name=%C3%A9%22.png;base64,{base64.b64encode(LARGE).decode()}"
    payload = {"image": [url], "id": "007"}
    parts = [["image", 'é".png', "image/png", digest(LARGE)], ["id", None, None, "007"]]
    ticket = await post(f"{worker.router_url}/route/", {"endpoint": "local", "cost": 100})
    assert await post(ticket["url"] + PATH, {"auth_data": ticket, "payload": payload}) == parts
    job = await post(f"{worker.router_url}/v1/jobs", {"route": PATH, "payload": payload})
    assert await until(lambda: post(f"{worker.router_url}/v1/jobs/result", job)) == parts
