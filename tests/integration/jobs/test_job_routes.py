"""Submitting, following, fetching and cancelling, through `workergate up`."""

import asyncio
import json

from aiohttp import web

from tests.support.engine import sse, start_stream
from tests.support.hosting import hosting
from tests.support.jobs import SERIAL, blobs_of, offer, order, post, submit, until_job
from tests.support.stand_in_engines import STAND_INS
from tests.support.traffic import status_of
from tests.support.waiting import is_listening, until


async def result_of(worker, claim):
    async with worker.http.post(f"{worker.url}/jobs/result", json=claim) as reply:
        return reply.status, reply.content_type, await reply.read()


async def test_jobs_and_requests_share_one_queue_and_one_load(make_worker, engine, control_plane):
    worker = await make_worker(**SERIAL).start()
    first = await submit(worker, ticket=(ticket := worker.ticket()), prompt="a", hold="a")
    second = await submit(worker, prompt="b")
    request = worker.call_in_background(prompt="c")
    await until(lambda: control_plane.last["cur_load"] == 30)
    last = await submit(worker, prompt="d", max_tokens=5)
    await until(lambda: control_plane.last["cur_load"] == 35)

    positions = [(await post(worker, "get", each))[1]["position"] for each in (first, second, last)]
    assert positions == [None, 1, 3]
    status, refusal = await post(worker, "result", first)
    assert (status, refusal["state"], control_plane.deletions) == (409, "running", [])
    engine.release("a")

    ended = await until_job(worker, last, "succeeded")
    assert (await request, engine.prompts()) == (200, ["a", "b", "c", "d"])
    assert ended["created_at"] < ended["started_at"] <= ended["ended_at"] < ended["expires_at"]
    assert (await control_plane.deletion_of(ticket))["status"] == "Success"
    await until(lambda: control_plane.total("cur_perf") == control_plane.total("new_load") == 35)
    await until(lambda: (control_plane.last["cur_load"], len(control_plane.deletions)) == (0, 4))


async def test_the_result_is_the_engines_reply_whatever_that_was(worker, engine, control_plane):
    async def picture(_):
        return web.Response(body=b"\x89PNG\xff", content_type="image/png")

    async def refusal(_):
        return web.json_response({"error": {"message": "too long"}}, status=400)

    async def half(request):
        await (stream := await start_stream(request)).write(sse({"choices": []}))
        request.transport.close()
        return stream

    engine.handlers = {"picture": picture, "refusal": refusal, "half": half}
    tickets = {name: worker.ticket() for name in engine.handlers}
    jobs = {name: await submit(worker, None, tickets[name], handler=name) for name in tickets}
    stream = await submit(worker, stream=True, hold="stream")

    await until_job(worker, stream, lambda job: job["progress"] == {"events": 1})
    engine.release("stream")
    await until_job(worker, stream, "succeeded")
    assert (await result_of(worker, stream))[2].endswith(b"data: [DONE]\n\n")
    await until_job(worker, jobs["picture"], "succeeded")
    assert await result_of(worker, jobs["picture"]) == (200, "image/png", b"\x89PNG\xff")
    assert "400: too long" in (await until_job(worker, jobs["refusal"], "failed"))["error"]
    assert (await post(worker, "result", jobs["refusal"]))[1] == {"error": {"message": "too long"}}
    await until_job(worker, jobs["half"], "failed")
    assert (await result_of(worker, jobs["half"]))[0] == 409
    settled = [(await control_plane.deletion_of(each))["status"] for each in tickets.values()]
    assert settled == ["Success", "Success", "Error"]


async def test_a_token_opens_its_own_job_in_either_form_even_on_a_failed_worker(
    worker, engine, control_plane
):
    mine, other = await submit(worker), await submit(worker, hold="other")
    await until_job(worker, mine, "succeeded")
    engine.healthy = False
    worker.log("RuntimeError: Engine process failed")
    await until(control_plane.error)

    for step in ("get", "result", "cancel"):
        for wrong in (mine["token"], "", "é"):
            assert (await post(worker, step, other | {"token": wrong}))[0] == 404
        ticket = worker.ticket()
        assert (await post(worker, step, {"auth_data": ticket, "payload": mine}))[0] == 200
        assert (await control_plane.deletion_of(ticket))["status"] == "Success"
    assert (await post(worker, "get", {"id": mine["id"]}))[0] == 422
    assert (await post(worker, "get", mine))[1]["state"] == "succeeded"
    assert (await offer(worker))[0] == 503
    assert control_plane.total("new_load") <= 20


async def test_a_key_names_one_job_across_a_restart(worker, engine, control_plane):
    key, tickets = {"key": "order-17"}, [worker.ticket() for _ in range(5)]
    claims = await asyncio.gather(*(submit(worker, key, each) for each in tickets[:3]))
    await until_job(worker, claims[0], "succeeded")
    await until(lambda: len(control_plane.deletions) == 3)
    await worker.restart_proxy()

    reordered = key | {"payload": {"max_tokens": 10, "prompt": "hello"}}
    assert [await submit(worker, reordered, tickets[3])] * 3 == claims
    status, refusal = await offer(worker, key, tickets[4], prompt="another")

    assert (status, refusal["cause"], len(engine.calls)) == (409, "key_in_use", 1)
    await until(lambda: len(control_plane.deletions) == 5)
    assert control_plane.total("new_load") == 10


async def test_cancelling_stops_that_job_alone(make_worker, engine, control_plane):
    worker = await make_worker(**SERIAL).start()
    tickets = [worker.ticket() for _ in "abcd"]
    a, b, c, d = [
        await submit(worker, None, ticket, prompt=name, hold=name)
        for name, ticket in zip("abcd", tickets, strict=True)
    ]
    await until(lambda: engine.calls)

    for claim in (c, b, a, a):
        assert (await post(worker, "cancel", claim))[1]["state"] == "cancelled"
    engine.release("d")

    await until_job(worker, d, "succeeded")
    assert [(call.payload["prompt"], call.abandoned) for call in engine.calls] == [
        ("a", True),
        ("d", False),
    ]
    settled = [(await control_plane.deletion_of(each))["status"] for each in tickets]
    assert settled == ["Cancelled"] * 3 + ["Success"]
    await until(lambda: control_plane.last["cur_load"] == 0)


async def test_a_job_that_is_deleted_or_expires_in_the_queue_never_runs(
    make_worker, engine, control_plane
):
    worker = await make_worker(**SERIAL).start()
    tickets = [worker.ticket() for _ in range(3)]
    running = await submit(worker, None, tickets[0], hold="it")
    late = await submit(worker, {"deadline_seconds": 0.5}, tickets[1])
    deleted = await submit(worker, {"key": "it"}, tickets[2])

    assert "expired" in (await until_job(worker, late, "failed"))["error"]
    for claim in (deleted, running):
        assert await post(worker, "delete", claim) == (200, {"id": claim["id"], "deleted": True})
        assert (await post(worker, "get", claim))[0] == 404

    settled = [(await control_plane.deletion_of(each))["status"] for each in tickets]
    assert (settled, len(engine.calls)) == (["Cancelled", "Error", "Cancelled"], 1)
    await until(lambda: blobs_of(worker) == [f"records/{late['id']}"])
    assert await submit(worker, {"key": "it"}) != deleted


async def test_a_submission_is_refused_as_a_request_is_and_names_what_is_wrong(
    make_worker, control_plane
):
    worker = await make_worker(score=1, MAX_QUEUE_TIME=5).start()
    hook = {"url": "http://localhost/hook"}

    for terms, field in (
        ({"route": "/ping"}, "payload.route"),
        ({"payload": "text"}, "payload.payload"),
        ({"key": ""}, "payload.key"),
        ({"attempts": 0}, "payload.attempts"),
        ({"deadline_seconds": "1h"}, "payload.deadline_seconds"),
        ({"webhok": hook}, "payload"),
        ({"webhook": hook}, "payload.webhook.url"),
        ({"upload_url": "s3://bucket/name"}, "payload.upload_url"),
    ):
        status, refusal = await offer(worker, terms)
        assert (status, list(refusal["fields"])) == (422, [field])
    assert (await offer(worker, ticket=worker.ticket() | {"signature": "AAAA"}))[0] == 401
    await submit(worker, hold="it")
    status, refusal = await offer(worker, ticket=(ticket := worker.ticket()))

    assert (status, refusal["cause"]) == (429, "queue_time")
    assert (await control_plane.deletion_of(ticket))["status"] == "Rejected"
    assert len(control_plane.deletions) == 1


async def test_a_job_outlives_the_session_that_it_was_submitted_in(worker, engine, control_plane):
    ticket = worker.ticket(cost=100)
    async with worker.http.post(
        f"{worker.url}/session/create", json={"auth_data": ticket, "payload": {}}
    ) as reply:
        inside = {"session_id": (await reply.json())["session_id"]}
    _, job = await post(
        worker, "submit", inside | {"auth_data": ticket, "payload": order(hold="a")}
    )
    await worker.http.post(f"{worker.url}/session/end", json=inside | {"session_auth": ticket})

    await until(lambda: control_plane.deletions and control_plane.last["cur_load"] == 10)
    engine.release("a")
    await until_job(worker, job, "succeeded")
    await until(lambda: control_plane.last["cur_load"] == 0)
    assert len(control_plane.deletions) == 1


async def test_a_comfyui_job_shows_progress_and_is_cancelled_at_the_wrapper(make_worker):
    async with STAND_INS["comfyui-json"]() as wrapper:
        worker = await make_worker(wrapper, BACKEND="comfyui-json").start()
        held = {"input": {"modifier": "Text2Image", "request_id": "mine", "hold": True}}
        claim = await submit(worker, {"route": "generate/sync", "payload": held})
        await until(lambda: wrapper.ids("generating"))
        unread, wrapper.results = wrapper.results, {}
        assert (await post(worker, "get", claim))[1]["progress"] is None
        wrapper.results = unread
        wrapper.results["mine"]["message"] = "Progress: 35.0% (7/20)"

        job = await until_job(worker, claim, lambda job: (job["progress"] or {}).get("percent"))
        assert job["progress"]["percent"] == 35
        assert not (await status_of(worker))["has_tokens"]
        await post(worker, "cancel", claim)
        await until(lambda: "was_cancelled" in wrapper.results["mine"])


async def test_a_hosted_file_gets_jobs_and_keeps_a_route_of_the_same_name(make_worker, engine):
    code = """
        async def shout(request, from_engine):
            return web.json_response([request.path, (await request.json())["payload"]])

        worker_of(
            HandlerConfig("/speak", benchmark_config=SAMPLE, response_generator=shout,
                          request_parser=lambda payload: {"prompt": payload["text"].upper()}),
            HandlerConfig("/jobs/cancel"),
        ).run()
    """
    worker = await hosting(make_worker(), code).start()

    claim = await submit(worker, {"route": "/speak", "payload": {"text": "hi"}})
    await until_job(worker, claim, "succeeded")

    assert json.loads((await result_of(worker, claim))[2]) == ["/speak", {"text": "hi"}]
    assert await worker.call(route="/jobs/cancel", prompt="own") == 200
    assert engine.prompts() == ["HI", "own"]


async def test_a_hosted_file_that_is_still_loading_has_a_submission_tried_again(make_worker):
    worker = hosting(make_worker(UNSECURED="true"), "import time; time.sleep(600)")
    worker.spawn()
    await until(lambda: is_listening(worker.port), 60)

    status, refusal = await offer(worker, {"route": "/plain"})

    assert (status, refusal["cause"]) == (503, "not_ready")
