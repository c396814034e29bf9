"""Named keys, and what /metrics says of them. Workers are stand-ins."""

import asyncio

import pytest

from tests.support.engine import sse, start_stream
from tests.support.router import API_KEY, answers, serving
from tests.support.waiting import until
from workergate.errors import SetupError

CHAT = "/v1/chat/completions"

USAGE = {"usage": {"prompt_tokens": 7, "completion_tokens": 30}}


async def until_status(router, key, status):
    async def is_answered():
        return (await router.call("/v1/models", headers={"x-api-key": key}))[0] == status

    await until(is_answered)


async def test_keys_come_and_go_with_their_file(router, state_dir, caplog):
    file = state_dir / "router-keys"
    file.write_text("search=key-of-search\nbilling=key-of-billing\n")
    await until_status(router, "key-of-search", 200)

    file.write_text("search=key-of-searchnew=key-of-new\n")
    await until_status(router, "key-of-billing", 401)
    await until_status(router, "key-of-search", 200)
    assert "line 1" in caplog.text
    assert "key-of" not in caplog.text

    file.unlink()
    await until_status(router, "key-of-search", 401)
    await until_status(router, API_KEY, 200)


async def test_a_router_starts_with_the_right_lines_of_a_file(start_router, state_dir, caplog):
    saved = "\ufeffsearch=key-of-search\r\n".encode() + "# café\r\nno key\r\n".encode("cp1252")
    saved += "late=key-by-powershell\r\n".encode("utf-16-le")
    (state_dir / "router-keys").write_bytes(saved)

    await until_status(await start_router(), "key-of-search", 200)

    assert "line 3" in caplog.text


async def test_a_file_in_utf_16_is_named_and_changes_no_key(start_router, state_dir, caplog):
    (file := state_dir / "router-keys").write_text("search=key-of-search")
    router = await start_router()

    file.write_text("search=key-of-search", encoding="utf-16")

    await until(lambda: "save it as UTF-8" in caplog.text)
    await until_status(router, "key-of-search", 200)


async def test_a_named_file_must_exist(start_router, state_dir):
    with pytest.raises(SetupError, match=r"cannot read .*typo"):
        await start_router(ROUTER_KEYS_FILE=state_dir / "typo")


async def test_a_named_key_never_learns_another(start_router, state_dir):
    (state_dir / "router-keys").write_text("search=key-of-search")
    router = await start_router()

    _, reply = await router.call("/api/v0/endptjobs/?api_key=key-of-search", headers={})

    assert reply["results"][0]["api_key"] == "key-of-search"


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/route/", {"endpoint": "local"}),
        ("/get_endpoint_workers/", {"id": 1}),
        (CHAT, {}),
    ],
)
async def test_only_the_operator_is_told_why_a_worker_failed(start_router, state_dir, path, body):
    (state_dir / "router-keys").write_text("search=key-of-search")
    router = await start_router(GATEWAY_RETRY_SECONDS=0)
    await router.report("http://worker.invalid", error_msg="cannot encode 'a salary'", max_perf=0)

    _, for_team = await router.call(path, body, {"x-api-key": "key-of-search"})
    _, for_operator = await router.call(path, body)

    assert "the router's log has the cause" in str(for_team)
    assert "salary" not in str(for_team)
    assert "salary" in str(for_operator)


async def test_health_is_open_and_metrics_are_not(router, join):
    await join()

    assert await router.call("/health", headers={}) == (200, {"status": "ok", "ready_workers": 1})
    assert (await router.call("/metrics", headers={}))[0] == 401


async def test_usage_is_counted_by_model_and_key(start_router, join, state_dir):
    async def streams_without_usage(request):
        stream = await start_stream(request)
        for _ in range(3):
            await stream.write(sse({"choices": [{"delta": {"content": "word"}}]}))
            await asyncio.sleep(0.01)
        return stream

    (state_dir / "router-keys").write_text("search=key-of-search")
    router, search = await start_router(), {"Authorization": "Bearer key-of-search"}
    script = answers(200, USAGE), answers(200, USAGE), answers(400, USAGE), streams_without_usage
    await join(*script, to=router)

    for _ in range(3):
        await router.call(CHAT, {"model": "whatever"}, search)
    async with router.post({"messages": "x" * 398}) as reply:
        await reply.read()

    found = await router.metrics()
    assert {key: n for key, n in found.items() if key[0].endswith("_total")} == {
        ("requests_total", "search", "a", CHAT, "200"): 2,
        ("requests_total", "search", "a", CHAT, "400"): 1,
        ("requests_total", "default", "a", CHAT, "200"): 1,
        ("tokens_total", "search", "prompt", "a", "engine"): 14,
        ("tokens_total", "search", "answer", "a", "engine"): 60,
        ("tokens_total", "default", "prompt", "a", "estimate"): 100,
        ("tokens_total", "default", "answer", "a", "estimate"): 3,
    }
    assert found["request_seconds_count", "search", "a"] == 2
    assert found["first_byte_seconds_count", "default", "a"] == 1


def tokens_in(found):
    return {key[2::2]: n for key, n in found.items() if key[0] == "tokens_total"}


def with_tokens(**route):
    offered = {"path": CHAT, "prompt": ["messages"], "copies": ["n"], **route}
    rates = {"per_byte": 0.5, "per_event": 1, "per_answer": 70}
    return serving("a") | {"routes": [offered], "token_rates": rates, "context_lengths": {"a": 900}}


@pytest.mark.parametrize(
    ("route", "reply", "counted"),
    [
        ({}, USAGE | {"ids": [1] * 500_000}, {("prompt", "engine"): 7, ("answer", "engine"): 30}),
        ({"usage_of_one": True}, USAGE, {("prompt", "engine"): 7, ("answer", "estimate"): 120}),
        ({}, {}, {("prompt", "estimate"): 200, ("answer", "estimate"): 280}),
    ],
    ids=["a long reply", "an engine that counts one answer", "no counts"],
)
async def test_a_whole_reply_counts_by_the_engine_or_by_the_workers_estimate(
    router, join, route, reply, counted
):
    await join(answers(200, reply), serves=with_tokens(**route))

    await router.call(CHAT, {"messages": "x" * 398, "n": 4})

    assert tokens_in(await router.metrics()) == counted


@pytest.mark.parametrize(("length", "tokens"), [(398, 200), (100_000, 900)])
async def test_a_prompt_counts_when_its_client_leaves_before_the_reply(
    router, join, length, tokens
):
    has_it = asyncio.Event()

    async def reads_slowly(_):
        has_it.set()
        await asyncio.Event().wait()

    await join(reads_slowly, serves=with_tokens())
    call = asyncio.create_task(router.call(CHAT, {"messages": "x" * length}))
    await has_it.wait()
    call.cancel()

    async def is_counted():
        return tokens_in(await router.metrics()) == {("prompt", "estimate"): tokens}

    await until(is_counted)


async def test_no_clients_text_becomes_a_label(start_router, join):
    router = await start_router(GATEWAY_RETRY_SECONDS=0)

    async def send_novelties():
        await router.call("/v1/novel", {"model": "novel"})
        await router.chat(model="novel")
        await router.call(CHAT, {}, {"Authorization": "Bearer novel"})

    await send_novelties()
    for name in "ab":
        await join(serves=serving(name), to=router)
        await send_novelties()

    found = await router.metrics()
    assert sum(n for key, n in found.items() if key[0] == "requests_total") == 4
    assert "novel" not in str(found)


@pytest.mark.parametrize(("last", "status"), [(b"data: [DONE]\n\n", "200"), (sse({}), "499")])
async def test_a_client_that_hangs_up_at_the_last_event_was_served(router, join, last, status):
    async def lingers(request):
        await (await start_stream(request)).write(last)
        await asyncio.Event().wait()

    await join(lingers)
    async with router.post({}) as reply:
        await reply.content.readexactly(len(last))

    async def is_counted():
        return ("requests_total", "default", "a", CHAT, status) in await router.metrics()

    await until(is_counted)
