"""Uploads and webhooks, to receivers on loopback."""

import asyncio
import json
import os

import pytest
from aiohttp import web
from standardwebhooks import Webhook

from tests.support.jobs import SECRET, SERIAL, Receiver, blobs_of, offer, post, submit, until_job
from tests.support.waiting import HOST, until
from workergate.jobs.delivery import Delivery, Target
from workergate.jobs.session_calls import SessionCalls
from workergate_jobs.deliveries.sending import SendError, post_webhook


async def test_the_upload_and_then_the_webhook_are_repeated_until_they_are_taken(make_worker):
    worker = await make_worker(**SERIAL).start()
    async with Receiver(503, 200, 500) as receiver:
        signed = "/a%2Fb?signature=x%2By"
        terms = {"webhook": receiver.webhook, "upload_url": receiver.url + signed}
        claim = await submit(worker, terms)
        await until_job(worker, claim, "succeeded")
        job = await until_job(worker, claim, lambda job: job["webhook"]["state"] == "delivered")

    assert [each.method for each in receiver.tries] == ["PUT", "PUT", "POST", "POST"]
    assert {each.headers["webhook-id"] for each in receiver.tries[2:]} == {claim["id"]}
    upload, hook = receiver.taken
    said, result = Webhook(SECRET).verify(hook.body, hook.headers), json.loads(upload.body)
    assert (upload.path, upload.headers["content-type"][:16]) == (signed, "application/json")
    assert (said["id"], said["state"], said["error"]) == (claim["id"], "succeeded", None)
    assert said["result"] == result == (await post(worker, "result", claim))[1]
    assert job["upload"] == {"state": "delivered", "tries": 2, "error": None}
    assert SECRET not in worker.output()


async def test_a_redirect_is_not_followed_and_a_failure_is_not_uploaded(make_worker, engine):
    async def refusal(_):
        return web.Response(status=400, text="x" * 70_000)

    engine.handlers["refusal"] = refusal
    worker = await make_worker(**SERIAL).start()
    async with Receiver(301) as receiver:
        terms = {"webhook": receiver.webhook, "upload_url": f"{receiver.url}/upload"}
        await submit(worker, terms)
        await until(receiver.hooks)
        await submit(worker, terms, handler="refusal")
        await until(lambda: len(receiver.hooks()) == 2)

    redirected, failed = receiver.hooks()
    assert [each.path for each in receiver.tries] == ["/upload", "/hook", "/hook"]
    assert "redirects are not followed" in redirected["upload_error"]
    assert (failed["state"], "result" in failed) == ("failed", False)


@pytest.mark.parametrize("host", [HOST, "localhost"])
async def test_the_address_is_checked_again_when_it_is_called(host):
    async with Receiver() as receiver:
        target = Target(f"http://{host}:{receiver.port}/hook")

        with pytest.raises(SendError, match="not a public address"):
            await post_webhook(target, "id", b"{}", allowed_hosts=())
        assert receiver.tries == []
        assert (await post_webhook(target, "id", b"{}", allowed_hosts=[host])).status == 200


async def test_credentials_that_cannot_be_sent_are_a_failed_try():
    async with Receiver() as receiver:
        target = Target(receiver.url.replace("//", "//u:%E2%82%AC@"))
        with pytest.raises(SendError, match="password"):
            await post_webhook(target, "name", b"{}", [HOST])


def has(kind, state):
    return lambda job: job[kind] and job[kind]["state"] == state


@pytest.mark.parametrize("first_is", ["not tried yet", "being tried", "given up", "missing"])
async def test_a_repeat_is_delivered_to_its_new_addresses(make_worker, engine, first_is):
    worker = await make_worker(**SERIAL).start()
    async with Receiver() as old, Receiver() as new:
        old.status, old.headers = 403 if first_is == "given up" else 503, {"Retry-After": "600"}
        terms = {"key": "it", "upload_url": None if first_is == "missing" else old.url}
        first = await submit(worker, terms, hold="it")
        if first_is != "not tried yet":
            engine.release("it")
            await until_job(worker, first, "succeeded")
            await until_job(worker, first, lambda job: not job["upload"] or job["upload"]["tries"])

        terms = {"key": "it", "upload_url": new.url, "webhook": new.webhook}
        assert await submit(worker, terms, hold="it") == first
        engine.release("it")
        job = await until_job(worker, first, has("webhook", "delivered"))

        assert await submit(worker, terms, hold="it") == first  # which brings nothing new
        assert (await post(worker, "get", first))[1] == job
    assert [each.method for each in new.tries] == ["PUT", "POST"]
    assert json.loads(new.taken[0].body) == (await post(worker, "result", first))[1]
    assert (len(engine.calls), new.hooks()[0]["upload_error"]) == (1, None)
    assert len(old.tries) == (first_is in ("being tried", "given up"))


async def test_the_webhook_hears_of_a_new_upload_under_a_new_id(make_worker):
    worker = await make_worker(**SERIAL).start()
    async with Receiver(403) as receiver:
        terms = {"key": "it", "upload_url": f"{receiver.url}/old", "webhook": receiver.webhook}
        job = await submit(worker, terms)
        await until_job(worker, job, has("webhook", "delivered"))

        await submit(worker, {"key": "it", "upload_url": f"{receiver.url}/new"})
        await until(lambda: len(receiver.hooks()) == 2)

    ids = [each.headers["webhook-id"] for each in receiver.taken if each.method == "POST"]
    assert ids == [job["id"], f"{job['id']}-1"]
    assert [hook["upload_error"] for hook in receiver.hooks()] == ["status 403", None]


async def test_a_refused_job_evicts_no_result_and_a_fetched_one_expires(make_worker):
    worker = await make_worker(**SERIAL, JOB_KEEP_SECONDS=1, JOB_STORAGE_MB=4).start()
    async with Receiver(403) as receiver:
        job = await submit(worker, {"upload_url": receiver.url})
        await until_job(worker, job, lambda job: job["ended_at"] and not job["expires_at"])
    await submit(worker, hold="for ever", prompt="a" * 2_000_000)

    assert (await offer(worker, prompt="a" * 2_000_000))[0] == 429
    assert (await post(worker, "result", job))[0] == 200
    await until(lambda: not [name for name in blobs_of(worker) if job["id"] in name])


async def test_a_repeats_address_is_checked_like_any(worker):
    await submit(worker, {"key": "it"})

    status, refusal = await offer(worker, {"key": "it", "upload_url": worker.url})

    assert (status, "not a public address" in refusal["error"]) == (422, True)


async def test_an_undelivered_result_is_kept_until_its_room_is_needed(make_worker):
    worker = await make_worker(**SERIAL, JOB_KEEP_SECONDS=1, MAX_JOBS=2).start()
    async with Receiver(403, 403) as receiver:
        claims = []
        for key in "ab":
            claims.append(await submit(worker, {"key": key, "upload_url": receiver.url}))
            await until_job(worker, claims[-1], lambda job: job["upload"] and not job["expires_at"])
        await worker.restart_proxy()
        await until_job(worker, claims[1], lambda job: not job["expires_at"])

        await submit(worker, hold="for ever")
        assert (await post(worker, "get", claims[0]))[0] == 404
        assert await submit(worker, {"key": "b", "upload_url": receiver.url}) == claims[1]
        await until(lambda: receiver.taken)

    await until(lambda: not [name for name in blobs_of(worker) if name.startswith("results")])


def with_ended_sessions(worker, *receivers):
    calls = SessionCalls(worker.directory)
    for name, receiver in enumerate(receivers):
        calls.hold(str(name), Delivery(webhook=Target(url=receiver.url), notice="{}"))
        calls.release(str(name))
    return worker


async def test_a_receiver_that_asks_for_a_pause_gets_it(make_worker):
    async with Receiver(429) as limited, Receiver(429, 429) as other:
        limited.headers = {"Retry-After": "300"}
        await with_ended_sessions(make_worker(**SERIAL), limited, other).start()

        await until(lambda: other.taken)

    assert len(limited.tries) == 1


async def test_a_killed_services_draft_is_cleared(make_worker):
    worker = make_worker()
    (draft := worker.directory / "worker-jobs.v1/records/a.draft").parent.mkdir(parents=True)
    draft.write_text(SECRET)
    os.utime(draft, (0, 0))
    await worker.start()

    await until(lambda: not draft.exists())


async def test_a_silent_webhook_holds_up_no_other_of_the_same_server(make_worker):
    worker = await make_worker(**SERIAL).start()
    async with Receiver(delays_s={"/silent": 3600}) as receiver:
        for number in range(20):
            await submit(worker, {"webhook": {"url": f"{receiver.url}/silent?job={number}"}})
        last = await submit(worker, {"webhook": receiver.webhook})

        assert [hook["id"] for hook in await until(receiver.hooks, 10)] == [last["id"]]


async def test_a_silent_receiver_holds_up_neither_jobs_nor_other_receivers(
    make_worker, control_plane
):
    worker = await make_worker(MAX_CONCURRENCY=1, JOB_ALLOWED_HOSTS=f"{HOST}, LocalHost").start()
    held = []
    silent = await asyncio.start_server(lambda _, writer: held.append(writer), HOST)
    hook = {"url": f"http://localhost:{silent.sockets[0].getsockname()[1]}"}
    async with Receiver() as receiver:
        for _ in range(80):
            await submit(worker, {"webhook": hook})
        await submit(worker, {"webhook": receiver.webhook})

        await until(receiver.hooks, 20)
    await until(lambda: len(control_plane.deletions) == 81 and not control_plane.last["cur_load"])
    assert len(held) == 8
    silent.close()
    for writer in held:
        writer.close()


async def test_a_stop_does_not_go_on_repeating_while_it_waits_for_a_slow_receiver(make_worker):
    async with Receiver(delays_s={"POST": 11}) as slow, Receiver(*[500] * 10) as failing:
        worker = await with_ended_sessions(make_worker(**SERIAL), slow, failing).start()
        await until(lambda: failing.tries)

        worker.process.terminate()
        await until(lambda: worker.process.poll() is not None)

    assert len(slow.taken) == 1
    assert 2 <= len(failing.tries) <= 4  # the stop brings one forward. A fifth would be due by now


async def test_a_null_worker_tells_a_url_that_its_session_has_ended(make_worker, http):
    async with Receiver(503) as receiver:
        worker = await make_worker(
            BACKEND="null", NULL_CONTROL_PORT=receiver.port + 1, **SERIAL
        ).start()

        async def create(url):
            terms = {"on_close_route": url, "on_close_payload": {"order": 17}, "lifetime": 1}
            envelope = {"auth_data": worker.ticket(), "payload": terms}
            async with http.post(f"{worker.url}/session/create", json=envelope) as reply:
                return reply.status, await reply.json()

        assert (await create(f"http://localhost:{receiver.port}/closed"))[0] == 422
        _, session = await create(f"{receiver.url}/closed")

        assert await until(receiver.hooks) == [{"order": 17, "session_id": session["session_id"]}]
        assert "authorization" not in receiver.taken[0].headers
