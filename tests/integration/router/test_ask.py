"""`workergate ask` and `workergate key`, against the real router and stand-in workers."""

import asyncio

import pytest

from tests.support.engine import sse, start_stream
from tests.support.router import Router, StandInWorker, answers, dies_mid_stream
from tests.support.waiting import HOST, free_port, until
from workergate_router.fleet.fleet import Fleet


def streams(*events):
    async def handler(request):
        stream = await start_stream(request)
        await stream.write_eof(b"".join(map(sse, events)) + b"data: [DONE]\n\n")
        return stream

    return handler


async def test_the_answer_is_printed_and_cannot_steer_the_terminal(router, join):
    pieces = [{"choices": [{"delta": {"content": text}}]} for text in ("Paris\n", "é\x1b[2J")]
    worker = await join(streams(*pieces))

    result = await router.command("ask", "Which", "city?", MODEL_NAME="small")

    assert (result.returncode, result.stdout) == (0, "Paris\né\\x1b[2J\n")
    payload = worker.envelopes()[0]["payload"]
    assert (payload["model"], payload["messages"][0]["content"]) == ("small", "Which city?")


async def test_each_reason_for_getting_no_ticket_is_named(router):
    await router.report("http://worker.invalid", error_msg="CUDA out of memory")
    cases = {
        "Connection refused; start the router": {"ROUTER_PORT": free_port()},
        "the API key is wrong": {"ROUTER_API_KEY": "not-it"},
        "worker 1 failed: CUDA out of memory": {},
    }

    for message, env in cases.items():
        result = await router.command("ask", "hello", **env)
        assert (result.returncode, message in result.stderr) == (1, True), result.stderr


@pytest.mark.parametrize(
    ("handler", "message"),
    [
        (answers(429), "it is busy"),
        (dies_mid_stream, "broke off"),
        (streams({"error": {"message": "context is full"}}), "context is full"),
    ],
)
async def test_a_failed_answer_fails_the_command(router, join, handler, message):
    await join(handler)

    result = await router.command("ask", "hello")

    assert (result.returncode, message in result.stderr) == (1, True), result.stderr


async def test_an_unreachable_worker_is_named(router):
    url = f"http://{HOST}:{free_port()}"
    await router.report(url)

    assert f"cannot reach the worker at {url}" in (await router.command("ask", "hello")).stderr


async def test_wait_outlasts_a_loading_worker(router, join, monkeypatch):
    turned_away = []
    monkeypatch.setattr(Fleet, "why_not_ready", lambda *_, **__: turned_away.append(1) or "loading")
    asking = asyncio.create_task(router.command("ask", "--wait", "60", "hello"))
    await until(lambda: len(turned_away) >= 2 or asking.done())
    assert not asking.done()
    await join()

    assert (await asking).stdout == "word\n"


async def test_wait_outlasts_a_router_that_is_not_listening_yet(tmp_path, http):
    router, attempts = Router(tmp_path, http), []

    def hang_up(_, writer):  # shows that the command has tried, which a closed port would not
        attempts.append(1)
        writer.close()

    async with await asyncio.start_server(hang_up, HOST, router.port):
        asking = asyncio.create_task(router.command("ask", "--wait", "60", "hello"))
        await until(lambda: attempts or asking.done(), 60)
    async with router, StandInWorker() as worker:
        await router.report(worker.url)
        result = await asking

    assert result.stdout == "word\n", result.stderr


async def test_generated_secrets_are_the_ones_that_the_router_takes(tmp_path, http):
    async with Router(tmp_path, http, ROUTER_API_KEY="", MASTER_TOKEN="") as router:
        key = (await router.command("key")).stdout.strip()
        token = (await router.command("key", "--master-token")).stdout.strip()

        assert key != token
        assert (await router.call("/v1/models", headers={"Authorization": f"Bearer {key}"}))[
            0
        ] == 200
        assert (await router.report("http://worker.invalid", mtoken=token))[0] == 200
