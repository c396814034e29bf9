"""What the status port shows to callers other than the operator."""

import pytest
from aiohttp import web

from tests.support.jobs import submit
from tests.support.traffic import status_of
from tests.support.waiting import is_listening, until

PROMPT = "a-teams-prompt"
PATHS = ("/", "/status", "/metrics", "/history", "/ready", "/live")


async def test_only_the_key_shows_what_an_engine_or_a_client_has_written(worker, engine, http):
    async def refusal(_):
        return web.Response(status=400, text=PROMPT)

    async def is_quoted_in(part):
        return PROMPT in str((await status_of(worker))[part])

    engine.handlers["refusal"] = refusal
    await submit(worker, handler="refusal")
    await until(lambda: is_quoted_in("jobs"))
    engine.healthy = False
    worker.log(f"RuntimeError: Engine choked on {PROMPT}")
    await until(lambda: is_quoted_in("last_report"))

    for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": "Bearer é"}):
        for path in PATHS:
            async with http.get(worker.status_url + path, headers=headers) as reply:
                assert reply.status in (200, 503)
                assert PROMPT not in await reply.text(), path
    elsewhere = worker.directory / "elsewhere"
    assert PROMPT in (await worker.command("doctor")).stdout
    assert PROMPT in (await worker.command("status", MASTER_TOKEN=None)).stdout
    assert PROMPT in (await worker.command("status", STATE_DIR=elsewhere)).stdout
    stranger = (await worker.command("status", STATE_DIR=elsewhere, MASTER_TOKEN=None)).stdout
    assert ("failed" in stranger, PROMPT in stranger, "#key" in stranger) == (True, False, False)


@pytest.mark.parametrize(
    ("settings", "foreign"),
    [
        ({}, 403),
        ({"STATUS_HOST": "0.0.0.0", "STATUS_PUBLISHED_HOST": "127.0.0.1"}, 403),
        ({"STATUS_PUBLISHED_HOST": "0.0.0.0"}, 200),
    ],
)
async def test_on_loopback_another_sites_name_is_refused(make_worker, http, settings, foreign):
    worker = make_worker(**settings)
    worker.spawn()
    await until(lambda: is_listening(worker.env["STATUS_PORT"]))

    async def answers(*hosts):
        found = set()
        for host in hosts:
            async with http.get(f"{worker.status_url}/status", headers={"Host": host}) as reply:
                found.add(reply.status)
        return found

    own = ("127.0.0.1:9300", "[::1]:1", "LOCALHOST.", "reporter:9300", "host.docker.internal")
    assert await answers(*own) == {200}
    assert await answers("example.com", "localhost.example.com:1", "127.0.0.1.example") == {foreign}
