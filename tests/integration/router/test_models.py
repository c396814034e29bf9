"""Routing by model and route, between the real clients and stand-in workers."""

import asyncio

import openai
import pytest
from aiohttp import FormData

from tests.support.engine import sse, start_stream
from tests.support.router import API_KEY, AUTHORIZED, Router, answers, serving
from tests.support.waiting import until

HELLO = {"messages": [{"role": "user", "content": "hello"}], "max_tokens": 4}


@pytest.fixture
async def claude(router, anthropic):
    async with anthropic.AsyncAnthropic(base_url=router.url, api_key=API_KEY) as real:
        yield real


async def test_each_model_is_listed_and_served_by_its_own_workers(router, join, claude):
    first, second = await join(serves=serving("a", "a-lora")), await join(serves=serving("org/b"))

    async with openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=API_KEY) as client:
        listed = [model.id async for model in client.models.list()]
        assert (await client.models.retrieve("org/b")).id == "org/b"
        for name in listed * 2:
            await client.chat.completions.create(model=name, **HELLO)
        with pytest.raises(openai.NotFoundError, match="a, a-lora, org/b") as refusal:
            await client.chat.completions.create(model="c", **HELLO)

    assert listed == ["a", "a-lora", "org/b"] == [m.id async for m in claude.models.list()]
    assert [payload["model"] for payload in first.payloads()] == ["a", "a-lora"] * 2
    assert [payload["model"] for payload in second.payloads()] == ["org/b"] * 2
    assert refusal.value.code == "model_not_found"
    assert (await router.ticket(model="org/b"))["url"] == second.url


async def test_a_request_waits_for_its_model_across_a_restart_of_the_router(state_dir, http, join):
    async with Router(state_dir, http) as before:
        first = await join(serves=serving("a"), to=before)
        second = await join(serves=serving("b"), to=before)

    async with Router(state_dir, http) as after:
        await after.report(first.url, id=1, serves=serving("a"))
        waiting = asyncio.create_task(after.chat(model="b"))
        await after.until_waiting(1)
        assert (await after.chat(model="a"))[0] == 200
        await after.report(second.url, id=2, serves=serving("b"))
        assert (await waiting)[0] == 200

    assert (first.payloads(), second.payloads()) == ([{"model": "a"}], [{"model": "b"}])


async def test_a_model_is_known_across_restarts_until_the_operator_removes_it(
    state_dir, http, join
):
    (state_dir / "router-keys").write_text("team=the-teams-key")
    async with Router(state_dir, http) as first:
        worker = await join(serves=serving("old"), to=first)
        await first.report(worker.url, serves=serving("new"))

    async with (
        Router(state_dir, http, GATEWAY_RETRY_SECONDS=0) as router,
        openai.AsyncOpenAI(base_url=f"{router.url}/v1", api_key=API_KEY) as client,
    ):
        assert [model.id async for model in client.models.list()] == ["new", "old"]
        await router.report(worker.url, serves=serving("new"))
        assert [(await router.chat(model=name))[0] for name in ("old", "local")] == [503, 200]
        with pytest.raises(openai.PermissionDeniedError):
            await client.with_options(api_key="the-teams-key").models.delete("old")
        with pytest.raises(openai.ConflictError):
            await client.with_options(max_retries=0).models.delete("new")
        assert (await client.models.delete("old")).deleted

    async with Router(state_dir, http) as last:
        assert [model["id"] for model in (await last.call("/v1/models"))[1]["data"]] == ["new"]


async def test_a_model_is_listed_with_its_shortest_context(router, join, claude):
    await join(serves=serving("a", context_lengths={"a": 4096}))
    await join(serves=serving("a", "a-lora", context_lengths={"a": 8192, "a-lora": 8192}))
    await join(serves=serving("b"))

    listed = (await router.call("/v1/models"))[1]["data"]

    assert [model.get("max_model_len") for model in listed] == [4096, 8192, None]
    assert (await claude.models.retrieve("a")).lifecycle == "active"


async def test_anthropics_client_reads_the_request_id(anthropic, claude, join):
    await join(answers(200, {"type": "message"}), answers(400), serves=serving("a"))

    assert (await claude.messages.create(model="a", **HELLO))._request_id
    with pytest.raises(anthropic.BadRequestError) as refusal:
        await claude.messages.create(model="a", **HELLO)

    assert refusal.value.request_id == refusal.value.response.headers["X-Request-Id"]


async def test_a_route_goes_only_to_the_workers_that_serve_it(router, join):
    chat = await join(serves=serving("a"))
    own = await join(answers(418, {"mine": 1}), serves=serving(routes=["/paint"]))

    assert await router.call("/paint", {"model": "sdxl"}) == (418, {"mine": 1})
    assert (await router.call("/paint"))[0] == 405
    assert (await router.call("/v1/rerank", {}))[0] == 404
    assert (await router.call("/paint", {}, headers={}))[0] == 401
    assert (len(chat.bodies), len(own.bodies)) == (0, 1)


async def test_a_worker_cannot_offer_a_path_that_would_end_the_request_line(router):
    status, _ = await router.report(
        "http://w.invalid", serves=serving(routes=["/a HTTP/1.1\r\nX: y"])
    )

    assert status == 400


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_follow_up_reaches_the_worker_that_holds_the_response(router, join, streamed):
    async def responds(request):
        if not streamed:
            return await answers(200, {"id": "resp_1", "output": [{"id": "msg_1"}]})(request)
        stream = await start_stream(request)
        await stream.write(sse({"type": "response.created", "response": {"id": "resp_1"}}))
        await asyncio.sleep(0.05)
        return stream

    holder, other = await join(responds, serves=serving("a")), await join(serves=serving("a"))
    async with router.post({"input": "hi"}, "/v1/responses") as reply:
        await reply.read()
    await router.report(holder.url, id=1, serves=serving("a"), cur_load=1e6)

    for follows in ("resp_1", "resp_1", "resp_unknown"):
        await router.call("/v1/responses", {"previous_response_id": follows})

    assert (len(holder.bodies), len(other.bodies)) == (3, 1)


async def test_a_conversation_stays_with_its_cache_until_the_wait_outweighs_it(router, join):
    workers = [await join(serves=serving("a")) for _ in range(2)]
    talks = [[{"role": "user", "content": f"{name} " * 1000}] for name in ("one", "two")]

    async def go_on(talk):
        talk.append({"role": "user", "content": "and then?"})
        await router.chat(messages=talk)

    for talk in (talks[0], talks[1], talks[1], talks[0], talks[0], talks[1]):
        await go_on(talk)
    subjects = [{p["messages"][0]["content"][:3] for p in each.payloads()} for each in workers]
    assert subjects == [{"one"}, {"two"}]

    await router.report(workers[0].url, id=1, serves=serving("a"), cur_load=10_000)
    await go_on(talks[0])
    assert [len(worker.bodies) for worker in workers] == [3, 4]


@pytest.mark.parametrize(
    ("sent", "raised", "kind"),
    [
        (answers(400, {"error": {"message": "m"}}), "BadRequestError", "invalid_request"),
        (answers(500, {"error": "m"}), "InternalServerError", "api"),
        (
            answers(400, {"type": "error", "error": {"type": "own_error", "message": "m"}}),
            "BadRequestError",
            "own",
        ),
    ],
)
async def test_anthropics_client_gets_errors_in_its_shape(
    anthropic, claude, join, sent, raised, kind
):
    worker = await join(sent, serves=serving("a"))

    with pytest.raises(getattr(anthropic, raised)) as refusal:
        await claude.messages.create(model="a", **HELLO)

    assert refusal.value.body == {
        "type": "error",
        "error": {"type": f"{kind}_error", "message": "m"},
    }
    assert len(worker.bodies) == 1


async def test_anthropics_client_is_told_of_a_wrong_key(anthropic, claude):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        await claude.with_options(api_key="wrong").messages.create(model="a", **HELLO)

    assert refusal.value.body["error"]["type"] == "authentication_error"


async def test_a_form_is_routed_by_its_model(router, join):
    workers = [await join(serves=serving(name, routes=["/v1/upload"])) for name in "ab"]
    form = FormData({"model": "b"}, quote_fields=False)
    for name in ("1.png", "2.png"):
        form.add_field("image[]", b"\xff", filename=name)

    async with router.http.post(f"{router.url}/v1/upload", data=form, headers=AUTHORIZED):
        await until(lambda: workers[1].bodies)

    url = "data:application/octet-stream;name={}.png;field=image%5B%5D;base64,/w=="
    images = [url.format(n) for n in (1, 2)]
    assert workers[1].payloads() == [{"model": "b", "image": images}]


@pytest.mark.parametrize(
    ("boundary", "body"),
    [
        ("", b"--b\r\n"),
        ("; boundary=b", b""),
        ("; boundary=b", b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\ncut'),
        ("; boundary=b", b"--b\r\n\r\nno name\r\n--b--\r\n"),
        ("; boundary=b", b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\xff\r\n--b--'),
        ("; boundary=b", b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n' * 1001),
    ],
    ids=range(6),
)
async def test_a_broken_form_is_refused(router, join, boundary, body):
    worker = await join()
    headers = AUTHORIZED | {"Content-Type": f"multipart/form-data{boundary}"}

    status, reply = await router.call("/v1/completions", body, headers)

    assert (status, "form" in reply["error"]["message"], worker.bodies) == (400, True, [])
