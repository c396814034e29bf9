"""The real `openai` client, and the command, use the Batch API. The workers are stand-ins."""

import asyncio
import io
import json
import time

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.support.batches import Batches, jsonl, line
from tests.support.router import AUTHORIZED, Held, answers, serving, write_teams
from tests.support.waiting import until

OFFER = serving(
    "a", routes=["/v1/completions", "/draw"], each_route={"repeatable": True}, spare_slots=4
)


async def echo(request):
    prompt = (await request.json())["payload"]["prompt"]
    if prompt == "bad":
        return web.json_response({"error": {"message": "a bad prompt"}}, status=400)
    if request.path == "/draw":
        return web.Response(body=b"\x89PNG", content_type="image/png")
    return web.json_response(
        {"text": prompt, "usage": {"prompt_tokens": 3, "completion_tokens": 2}}
    )


@pytest.fixture
async def api(router):
    async with Batches.at(router.url) as client:
        yield client


async def test_a_batch_has_each_reply_its_counts_and_its_usage(api, router, join, state_dir):
    await join(*[echo] * 300, serves=OFFER)
    lines = [line("bad"), line("picture", "/draw"), *map(line, range(250))]
    expiry = {"anchor": "created_at", "seconds": 3600}

    batch = await api.start(lines, "1h", metadata={"run": "7"}, output_expires_after=expiry)
    assert (batch.status, batch.expires_at - batch.created_at) == ("validating", 3600)
    assert (await api.files.delete(batch.input_file_id)).deleted
    output, errors = await api.results(batch)

    assert output.pop("picture")["response"]["body"] == "data:image/png;base64,iVBORw=="
    assert all(each["response"]["body"]["text"] == name for name, each in output.items())
    assert errors["bad"]["response"]["status_code"] == 400
    batch = await api.batches.retrieve(batch.id)
    openai.types.Batch.model_validate(batch.to_dict())
    assert (batch.model, batch.metadata, batch.usage.total_tokens) == ("a", {"run": "7"}, 1250)
    assert (await router.usage())["default"][1:] == [750, 500]
    file = await api.files.retrieve(batch.output_file_id)
    assert (file.purpose, file.expires_at - file.created_at) == ("batch_output", 3600)
    assert file.bytes == len((await api.files.content(file.id)).content)
    assert (await router.call("/v1/jobs/list", {}))[1]["data"] == []
    assert (await router.call("/v1/jobs/get", {"id": file.id, "token": ""}))[0] == 404
    await until(lambda: not list(state_dir.glob("fleet-jobs.v1/*/batches/*/*")))
    with pytest.raises(openai.BadRequestError, match="it is completed"):
        await api.batches.cancel(batch.id)


async def test_bad_lines_fail_the_batch_before_any_work(api, join):
    worker = await join(serves=OFFER)
    await join(serves=serving("b"))
    good = [line(n, model="a") for n in range(150)]
    bad = [line(7, model="a"), line("x", "/nowhere"), line("y", model="c"), line("z")]

    batch = await api.until(await api.start(jsonl(good) + b"\n{\n" + jsonl(bad)), "failed")

    assert [(each.line, each.code) for each in batch.errors.data] == [
        (152, "invalid_json_line"),
        (153, "duplicate_custom_id"),
        (154, "invalid_url"),
        (155, "model_not_found"),
        (156, "model_not_found"),
    ]
    assert "line 8 has the custom_id '7' too" in batch.errors.data[1].message
    assert not worker.bodies


@pytest.mark.parametrize(("count", "code"), [(0, "empty_file"), (50_001, "too_many_lines")])
async def test_a_file_has_between_1_and_50000_lines(api, count, code):
    batch = await api.until(await api.start(list(map(line, range(count)))), "failed")

    assert [each.code for each in batch.errors.data] == [code]


@pytest.mark.parametrize("status", ["cancelled", "expired"])
async def test_a_batch_that_is_cut_short_keeps_what_was_finished(api, join, status):
    await join(*[held := Held()] * 300, serves=OFFER)
    held.finish(3)
    batch = await api.start(list(map(line, range(700))), "8s" if status == "expired" else "24h")
    shown = await api.until(batch, lambda batch: batch.request_counts.completed == 3)
    assert shown.status == "in_progress"
    if status == "cancelled":
        assert (await api.batches.cancel(batch.id)).status == "cancelling"

    output, errors = await api.results(batch, status)

    assert len(output) == 3
    assert {(each["response"], each["error"]["code"]) for each in errors.values()} == {
        (None, f"batch_{status}")
    }


async def test_a_small_batch_that_no_worker_serves_expires(api):
    _, errors = await api.results(await api.start([line(1)], "4s"), "expired", seconds=20)

    assert errors["1"]["error"]["code"] == "batch_expired"


@pytest.mark.parametrize("models", ["a" * 400 + "b" * 400, "ab" * 400], ids=["sorted", "mixed"])
async def test_a_busy_model_holds_back_no_line_for_another(api, join, models):
    await join(*[Held()] * 10, serves=OFFER)
    await join(*[echo] * 400, serves=OFFER | {"models": ["b"]})
    batch = await api.start([line(n, model=model) for n, model in enumerate(models)])

    await api.until(batch, lambda batch: batch.request_counts.completed == 400, seconds=25)

    await api.batches.cancel(batch.id)
    output, _ = await api.results(batch, "cancelled")
    texts = {name: each["response"]["body"]["text"] for name, each in output.items()}
    assert texts == {str(n): str(n) for n, model in enumerate(models) if model == "b"}


async def test_a_line_with_effects_is_not_sent_again(api, join):
    worker = await join(answers(500), serves=serving("a", spare_slots=1))

    _, errors = await api.results(await api.start([line("once")]))

    assert (errors["once"]["response"]["status_code"], len(worker.bodies)) == (500, 1)


async def test_lists_have_pages_that_outlast_a_deletion(api):
    files = [(await api.upload(b"x", f'a;"{n}".jsonl')).id for n in range(5)]
    order = {"input_file_id": files[0], "endpoint": "/v1/completions", "completion_window": "24h"}
    batches = [(await api.batches.create(**order)).id for _ in range(5)]

    assert [each.id async for each in api.batches.list(limit=2)] == batches[::-1]
    assert [each.id async for each in api.files.list(limit=2, order="asc")] == files
    assert not [each async for each in api.files.list(purpose="batch_output")]
    deleted = [(await api.files.delete(each.id)).id async for each in api.files.list(limit=2)]
    assert deleted == files[::-1]
    with pytest.raises(openai.NotFoundError):
        await api.files.content(files[0])


async def test_another_team_finds_nothing(start_router, state_dir):
    write_teams(state_dir)
    url = (await start_router()).url
    async with Batches.at(url, "key-of-red") as red, Batches.at(url, "key-of-blue") as blue:
        batch = await red.start([line(1)])
        file_id, order = (
            batch.input_file_id,
            {"endpoint": "/v1/completions", "completion_window": "1h"},
        )
        calls = [
            *(call(batch.id) for call in (blue.batches.retrieve, blue.batches.cancel)),
            *(
                call(file_id)
                for call in (blue.files.retrieve, blue.files.content, blue.files.delete)
            ),
            blue.batches.create(input_file_id=file_id, **order),
        ]

        results = await asyncio.gather(*calls, return_exceptions=True)

        assert {type(each) for each in results} == {openai.NotFoundError}
        assert (await blue.files.list()).data == (await blue.batches.list()).data == []


async def test_wrong_calls_are_refused_and_leave_nothing(api, router, join, http, state_dir):
    await join(serves=OFFER)
    for terms, words in (
        ({"window": "24"}, "such as 90s"),
        ({"window": "31d"}, "between"),
        ({"metadata": {"k" * 65: ""}}, "metadata"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            await api.start([line(1)], **terms)
    with pytest.raises(openai.BadRequestError, match="give `batch`"):
        await api.files.create(file=b"x", purpose="fine-tune")
    with pytest.raises(openai.BadRequestError, match="3600"):
        await api.upload(b"x", expires_after={"anchor": "created_at", "seconds": 1})
    start = b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nhalf'
    headers = AUTHORIZED | {"Content-Type": "multipart/form-data; boundary=b"}
    async with http.post(f"{router.url}/v1/files", data=start, headers=headers) as reply:
        assert reply.status == 400
    for length, status in ((300_000_000, b"413"), (1_000_000, None)):  # the second client leaves
        reader, writer = await asyncio.open_connection("127.0.0.1", router.port)
        head = "".join(f"{name}: {text}\r\n" for name, text in headers.items())
        writer.write(
            f"POST /v1/files HTTP/1.1\r\nHost: x\r\n{head}Content-Length: {length}\r\n\r\n".encode()
        )
        writer.write(start + b"x" * 900_000)
        if status:
            assert status in await reader.readline()
        else:
            await until(lambda: list(state_dir.glob("fleet-jobs.v1/*/results/*.draft")))
        writer.close()

    await until(lambda: len(list(state_dir.glob("fleet-jobs.v1/*/results/*"))) == 3)
    assert (len((await api.files.list()).data), (await api.batches.list()).data) == (3, [])


async def test_files_need_room(start_router, http):
    router = await start_router(JOB_STORAGE_MB=1)

    async def without_a_length():
        yield b"x" * 500_000

    async with Batches.at(router.url) as api:
        file = await api.upload(io.BytesIO(b"x" * 500_000))
        form = aiohttp.FormData({"purpose": "batch"})
        form.add_field("file", without_a_length(), filename="x")
        async with http.post(f"{router.url}/v1/files", data=form, headers=AUTHORIZED) as reply:
            assert reply.status == 429
        await api.files.delete(file.id)
        await api.upload(b"x" * 500_000)


async def test_a_reply_that_finds_no_room_waits_for_it(start_router, join):
    router = await start_router(JOB_STORAGE_MB=4)
    worker = await join(*[answers(200, {"text": "x" * 330_000})] * 20, serves=OFFER, to=router)
    async with Batches.at(router.url) as api:
        in_the_way = await api.upload(b"x" * 2_950_000)
        batch = await api.start(list(map(line, range(4))))
        await until(lambda: len(worker.bodies) >= 4)

        async def is_full():
            return "wait for room" in str((await router.call("/fleet"))[1]["problems"])

        await until(is_full)
        await api.files.delete(in_the_way.id)
        output, _ = await api.results(batch)

    assert len(output) == 4


async def test_a_batch_leaves_half_of_its_teams_rate(start_router, state_dir, join):
    write_teams(state_dir, "default: {requests_per_minute: 10}")
    router = await start_router()
    await join(serves=OFFER, to=router)
    async with Batches.at(router.url) as api:
        batch = await api.start(list(map(line, range(20))))
        await api.until(batch, lambda batch: batch.request_counts.completed == 5)

    statuses = [(await router.call("/v1/completions", {}))[0] for _ in range(6)]

    assert statuses == [200] * 5 + [429]


async def test_workers_are_needed_only_as_far_as_the_deadline_says(start_router, join):
    async def slow(_):
        await asyncio.sleep(0.4)
        return web.json_response({})

    async def needed():
        return (await router.metrics())["workers_needed", "a"]

    async def is_needed(condition):
        return condition(await needed())

    router = await start_router(ROUTER_MODELS="a")
    async with Batches.at(router.url) as api:
        assert await needed() == 0
        relaxed = await api.start(list(map(line, range(5000))))
        await until(lambda: is_needed(lambda count: count == 1))
        await join(*[slow] * 1000, serves=OFFER | {"concurrency": 4}, to=router)
        shown = await api.until(relaxed, lambda batch: batch.request_counts.completed > 20)
        assert await needed() == 1
        assert time.time() + 200 < shown.expected_end_at < time.time() + 3000

        # At 0.08 s of the worker's time each, these would keep 4 workers busy for 100 s.
        urgent = await api.start(list(map(line, range(5000))), "2m")
        await until(lambda: is_needed(lambda count: 5 <= count <= 12))
        for batch in (urgent, relaxed):
            await api.batches.cancel(batch.id)
        await until(lambda: is_needed(lambda count: count == 0))


async def test_the_command_saves_replies_and_failures_and_can_follow_again(router, join, state_dir):
    await join(*[echo] * 9, serves=OFFER)
    (state_dir / "good.jsonl").write_bytes(b"\xef\xbb\xbf" + jsonl([line(1, "/draw"), line(2)]))
    (state_dir / "mixed.jsonl").write_bytes(jsonl([line(3), line("bad")]))
    (state_dir / "refused.jsonl").write_bytes(jsonl([line("bad")]))
    (state_dir / "wrong.jsonl").write_bytes(jsonl([line(4), line(4)]))

    def ids(name):
        return sorted(
            json.loads(each)["custom_id"] for each in (state_dir / name).read_text().splitlines()
        )

    done = await router.command("batch", "run", "good.jsonl", "--output", "out.jsonl")
    assert (done.returncode, ids("out.jsonl")) == (0, ["1", "2"])

    batch_id = (await router.command("batch", "run", "mixed.jsonl", "--detach")).stdout
    done = await router.command("batch", "follow", batch_id, "-o", "again.jsonl")
    assert (done.returncode, ids("again.jsonl"), ids("again.errors.jsonl")) == (1, ["3"], ["bad"])

    await router.command("batch", "run", "good.jsonl", "-o", "again.jsonl")
    assert not (state_dir / "again.errors.jsonl").exists()
    await router.command("batch", "run", "refused.jsonl", "-o", "again.jsonl")
    assert (ids("again.jsonl"), ids("again.errors.jsonl")) == ([], ["bad"])

    done = await router.command("batch", "run", "wrong.jsonl", "-o", "none.jsonl")
    assert (done.returncode, "line 2: line 1 has" in done.stderr) == (1, True)
    assert (
        "overwrite"
        in (await router.command("batch", "run", "good.jsonl", "-o", "good.jsonl")).stderr
    )
    listed = (await router.command("batch", "list")).stdout.splitlines()
    assert listed[3].endswith("completed, 1 of 2 done, 1 failed")


async def test_the_command_names_the_wrong_line_and_takes_any_line_end(router, join, state_dir):
    await join(echo, echo, serves=OFFER)
    (state_dir / "typo.jsonl").write_bytes(jsonl([line(1, "/v1/completion"), line(2)]))
    (state_dir / "mac.jsonl").write_bytes(jsonl([line(1), line(2)]).replace(b"\n", b"\r"))

    typo = await router.command("batch", "run", "typo.jsonl", "-o", "out.jsonl")
    mac = await router.command("batch", "run", "mac.jsonl", "-o", "out.jsonl")

    assert "line 1: " in typo.stderr
    assert "2 of 2 replies" in mac.stderr


async def test_outputs_that_differ_after_a_dot_keep_their_own_errors(router, join, state_dir):
    await join(echo, echo, serves=OFFER)
    for number, name in enumerate(("bad", "good"), 1):
        (state_dir / "in.jsonl").write_bytes(jsonl([line(name)]))
        await router.command("batch", "run", "in.jsonl", "-o", f"replies.{number}")

    assert [each.name for each in state_dir.glob("*.errors.jsonl")] == ["replies.1.errors.jsonl"]


async def test_the_command_deletes_only_an_ended_batchs_files(api, router, join, state_dir):
    batch = await api.start([line(1), line("bad")])
    assert "has not ended" in (await router.command("batch", "delete", batch.id)).stderr
    await join(echo, echo, serves=OFFER)
    await api.results(batch)

    for _ in range(2):
        assert (await router.command("batch", "delete", batch.id)).returncode == 0

    assert [each.id for each in (await api.files.list()).data] == [batch.input_file_id]
    assert (await router.command("batch", "follow", batch.id, "-o", "gone.jsonl")).returncode == 1
    assert not list(state_dir.glob("gone*"))


async def test_lines_go_to_their_own_model_once_it_has_joined(api, join):
    held = Held()
    await join(*[held] * 120, serves=OFFER)
    batch = await api.start([line(n, model="b") for n in range(120)])
    await until(lambda: held.seen)

    late = await join(*[echo] * 120, serves=OFFER | {"models": ["b"]})
    held.finish(120)
    await api.results(batch)

    assert len(late.bodies) > 60  # the others were on their way to the fleet's only model


async def test_lines_wait_for_an_expected_model_whatever_their_route(start_router, join):
    router = await start_router(ROUTER_MODELS="a")
    async with Batches.at(router.url) as api:
        batch = await api.start([line(1, "/draw", model="a")], endpoint="/draw")
        await api.until(batch, "in_progress")

        await join(echo, serves=OFFER, to=router)
        output, errors = await api.results(batch)

    assert (list(output), list(errors)) == (["1"], [])
