"""A 202 holds through crashes and stops, within limits on the disk and on memory."""

import asyncio
import contextlib
import resource
import shutil
import signal

import aiohttp
import pytest
from aiohttp import web

from tests.support.control_plane import StandInControlPlane
from tests.support.hosting import hosting
from tests.support.jobs import SERIAL, Receiver, blobs_of, offer, post, submit, until_job
from tests.support.traffic import status_of
from tests.support.waiting import until

MB = 1_000_000
POD = {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}


def settlements(control_plane):
    return sorted((each["request_idx"], each["status"]) for each in control_plane.deletions)


@contextlib.asynccontextmanager
async def memory_grows_less(worker, most_mb):
    def used():
        return sum(process.memory_info().rss for process in worker.processes())

    async def watch():
        while True:
            samples.append(used())
            await asyncio.sleep(0.05)

    samples = [used()]
    watching = asyncio.create_task(watch())
    yield
    watching.cancel()
    grown_mb = (max(*samples, used()) - samples[0]) / MB
    print(f"all processes together grew by {grown_mb:.0f} MB")
    assert grown_mb < most_mb


@pytest.mark.core
@pytest.mark.parametrize("killed", ["the proxy", "the job service", "everything"])
async def test_a_crash_fails_the_running_job_and_loses_no_other(
    make_worker, engine, control_plane, killed
):
    worker = await make_worker(**SERIAL).start()
    async with Receiver() as receiver:
        receiver.status, terms = 503, {"webhook": receiver.webhook}
        ended = await submit(worker, terms, prompt="ended")
        running = await submit(worker, terms, prompt="running", hold="for ever")
        queued = [await submit(worker, prompt=name) for name in "ab"]
        await until(lambda: control_plane.deletions and control_plane.last["cur_load"] == 30)

        if killed == "everything":
            worker.kill()
            await worker.start()
        elif killed == "the proxy":
            await worker.restart_proxy()
        else:
            worker.service("jobs").kill()
        receiver.status = 200

        await until_job(worker, queued[1], "succeeded")
        await until(lambda: len(receiver.hooks()) == 2)
    cut = await until_job(worker, running, "failed")
    assert "restarted" in cut["error"]
    assert cut["created_at"] - 1 < cut["started_at"] < cut["ended_at"]
    assert {hook["id"]: hook["state"] for hook in receiver.hooks()} == {
        ended["id"]: "succeeded",
        running["id"]: "failed",
    }
    assert (await post(worker, "result", ended))[0] == 200
    assert engine.prompts() == ["ended", "running", "a", "b"]
    await until(lambda: len(control_plane.deletions) == 4 and not control_plane.last["cur_load"])
    assert settlements(control_plane) == [
        (1, "Success"),
        (2, "Error"),
        (3, "Success"),
        (4, "Success"),
    ]
    await until(lambda: control_plane.total("cur_perf") == 30)
    assert control_plane.total("new_load") == 40


async def test_a_job_that_ends_just_before_a_crash_is_settled_with_its_own_outcome(
    make_worker, engine, control_plane
):
    worker = await make_worker(**SERIAL).start()
    async with Receiver() as receiver:
        await submit(worker, {"webhook": receiver.webhook}, hold="it")
        await until(lambda: engine.calls and control_plane.last["cur_load"])
        (service := worker.service("jobs")).suspend()
        engine.release("it")
        assert await worker.call() == 200  # so the proxy has passed on the job's reply
        await until(lambda: control_plane.deletions)

        worker.service("proxy").suspend()
        service.resume()
        await until(receiver.hooks)
        await worker.restart_proxy()

    await until(lambda: len(control_plane.deletions) == 2 and not control_plane.last["cur_load"])
    assert settlements(control_plane) == [(1, "Success"), (2, "Success")]
    await worker.restart_proxy()
    assert await worker.call() == 200
    await until(lambda: len(control_plane.deletions) == 3 and control_plane.total("cur_perf") >= 30)
    assert (control_plane.total("cur_perf"), control_plane.total("new_load")) == (30, 30)


async def test_a_copy_of_a_worker_takes_none_of_its_jobs_from_a_shared_redis(
    make_worker, engine, redis_url
):
    first = await make_worker(**SERIAL, REDIS_URL=redis_url, CONTAINER_ID=1).start()
    earlier = await submit(first)
    record = first.directory / "worker-jobs.v1/records" / earlier["id"]
    await until(lambda: b"succeeded" in record.read_bytes())
    async with StandInControlPlane() as plane:
        copy = make_worker(control_plane=plane, REDIS_URL=redis_url, CONTAINER_ID=2)
        shutil.copytree(first.directory / "worker-jobs.v1", copy.directory / "worker-jobs.v1")
        claims = [await submit(first, hold="all") for _ in range(3)]

        await copy.start()
        await until_job(copy, await submit(copy), lambda job: job["ended_at"])
        engine.release("all")

        ends = [await until_job(first, each, lambda job: job["ended_at"]) for each in claims]
        assert [job["error"] for job in ends] == [None] * 3
        assert (await post(copy, "result", earlier))[0] == 200


async def test_a_restart_keeps_the_queued_jobs_and_their_webhooks(make_worker, engine):
    worker = await make_worker(**SERIAL, DRAIN_SECONDS=4).start()
    async with Receiver() as receiver:
        terms = {"webhook": receiver.webhook}
        claims = [await submit(worker, terms, hold="for ever"), await submit(worker, terms)]

        worker.process.send_signal(signal.SIGTERM)
        await until(lambda: worker.process.poll() is not None)
        await worker.start()
        await until(lambda: len({hook["id"] for hook in receiver.hooks()}) == 2)

    states = {hook["id"]: hook["state"] for hook in receiver.hooks()}
    assert [states[claim["id"]] for claim in claims] == ["failed", "succeeded"]


async def test_a_pods_stop_runs_what_it_can_says_what_it_cannot_and_keeps_the_rest(
    make_worker, engine, control_plane
):
    worker = await make_worker(**SERIAL, **POD, DRAIN_SECONDS=8).start()
    async with Receiver() as receiver:
        terms = {"webhook": receiver.webhook}
        in_time = await submit(worker, terms, prompt="in time", hold="in time")
        await submit(worker, terms, prompt="too long", hold="for ever")
        await submit(worker, terms, prompt="never")
        kept = await submit(worker, prompt="kept")

        worker.process.send_signal(signal.SIGTERM)
        await until(lambda: not control_plane.is_ready())
        engine.release("in time")
        await until_job(worker, in_time, "succeeded")
        assert (await post(worker, "result", in_time))[0] == 200
        await until(lambda: worker.process.poll() is not None)

    assert {hook["error"] for hook in receiver.hooks()} == {
        None,
        "the worker stopped while the job was running",
        "the worker stopped before the job could run",
    }
    assert settlements(control_plane) == [(1, "Success"), (2, "Error"), (3, "Error")]
    await worker.start()
    await until_job(worker, kept, "succeeded")
    assert engine.prompts() == ["in time", "too long", "kept"]
    await until(lambda: settlements(control_plane)[3:] == [(4, "Success")])


async def test_queued_jobs_wait_for_an_engine_that_is_away(make_worker, engine, control_plane):
    worker = await make_worker(**SERIAL, PROBE_SECONDS=0.3).start()
    running = await submit(worker, hold="for ever")
    queued = [await submit(worker, prompt=name) for name in "abc"]
    await until(lambda: engine.calls)

    await engine.stop()
    await until_job(worker, running, "failed")
    await until(control_plane.error)
    assert (await until_job(worker, queued[2], "queued"))["position"] == 3
    await engine.start()

    await until_job(worker, queued[2], "succeeded")
    assert engine.prompts()[1:] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("content_type", "half", "rest"),
    [
        ("application/json", b'{"choices": [{"text": "a"}', b"]}"),
        ("text/event-stream", b'data: {"object": "text_completion"}\n\n', b"data: [DONE]\n\n"),
    ],
)
async def test_a_cut_reply_without_a_length_is_no_success(worker, engine, content_type, half, rest):
    async def unframed(request):
        request.transport.write(f"HTTP/1.0 200 OK\r\nContent-Type: {content_type}\r\n\r\n".encode())
        request.transport.write(body)
        request.transport.close()
        await asyncio.Future()

    engine.handlers["unframed"], body = unframed, half
    job = await until_job(worker, await submit(worker, handler="unframed"), "failed")
    assert "broke off" in job["error"]
    with contextlib.suppress(aiohttp.ClientPayloadError):
        assert await worker.call(handler="unframed") == 502

    body = half + rest
    await until_job(worker, await submit(worker, handler="unframed"), "succeeded")
    assert await worker.call(handler="unframed") == 200


async def test_a_job_that_the_engine_turns_away_is_queued_again(make_worker, engine, control_plane):
    async def loading(_):
        status = statuses.pop(0)
        return web.json_response({"status": status}, status=status)

    engine.handlers["loading"], statuses = loading, [503, 429, 200]
    worker = await make_worker(**SERIAL).start()
    claim = await submit(worker, handler="loading")

    job = await until_job(worker, claim, "succeeded")

    assert await post(worker, "result", claim) == (200, {"status": 200})
    await until(lambda: settlements(control_plane) == [(1, "Success")])

    async def keeps_only_the_result():
        return ((await status_of(worker))["jobs"] or {}).get("stored_bytes") == job["result_bytes"]

    await until(keeps_only_the_result)


@pytest.mark.parametrize("refuser", ["a hook", "a hosted file"])
async def test_a_job_that_has_run_is_not_repeated_for_a_503_of_the_users_code(
    make_worker, engine, tmp_path, refuser
):
    code = """
        async def store(request, from_engine):
            return web.Response(status=503)

        worker_of(
            HandlerConfig("/v1/completions", benchmark_config=SAMPLE, response_generator=store)
        ).run()
    """
    hook = "from workergate.hooks import Reply\nstore = lambda *_: Reply(503, b'', 'text/plain')"
    (tmp_path / "mine.py").write_text(hook)
    profile = tmp_path / "mine.yaml"
    profile.write_text("extends: vllm\nroutes: {/v1/completions: {response: 'mine:store'}}")
    by_hook = refuser == "a hook"
    worker = make_worker(ENGINE_PROFILE=profile) if by_hook else hosting(make_worker(), code)
    await worker.start()

    job = await until_job(worker, await submit(worker), "failed")

    assert (job["result_status"], len(engine.calls)) == (503, 1)


async def test_a_wrapper_that_has_lost_its_engine_does_not_fail_the_queue(make_worker, engine):
    async def wrapper(_):
        return web.json_response({}, status=200 if engine.healthy else 502)

    engine.handlers["wrapper"] = wrapper
    worker = await make_worker(**SERIAL, PROBE_SECONDS=600).start()
    await submit(worker, hold="first")
    queued = [await submit(worker, handler="wrapper") for _ in range(20)]

    engine.healthy = False
    engine.release("first")
    await until_job(worker, queued[0], "failed")
    probes = engine.probes
    await until(lambda: engine.probes >= probes + 2)  # the worker waits for it, and asks again
    tried = len(engine.calls) - 1
    engine.healthy = True

    ends = [await until_job(worker, each, lambda job: job["ended_at"]) for each in queued]
    assert tried <= 3
    assert [job["state"] for job in ends] == ["failed"] * tried + ["succeeded"] * (20 - tried)


async def test_a_stop_waits_for_a_slow_upload_and_then_sends_its_webhook(make_worker):
    worker = await make_worker(**SERIAL, DRAIN_SECONDS=120).start()
    async with Receiver(delays_s={"PUT": 14}) as receiver:  # more than the reports get
        claim = await submit(worker, {"webhook": receiver.webhook, "upload_url": receiver.url})
        await until_job(worker, claim, "succeeded")
        assert (await post(worker, "result", claim))[0] == 200

        worker.process.send_signal(signal.SIGTERM)
        await until(lambda: worker.process.poll() is not None, 60)

    assert [each.method for each in receiver.taken] == ["PUT", "POST"]


async def test_a_pods_stop_fails_the_end_of_a_long_queue_early_and_loses_no_webhook(make_worker):
    worker = await make_worker(**SERIAL, **POD, DRAIN_SECONDS=16).start()
    async with Receiver() as receiver:

        async def submit_many():
            for _ in range(50):
                await submit(worker, {"webhook": receiver.webhook}, hold="for ever")

        await asyncio.gather(*(submit_many() for _ in range(10)))
        worker.process.send_signal(signal.SIGTERM)
        await until(lambda: worker.process.poll() is not None, 60)
        assert receiver.hooks()
        await worker.start()  # on a busy machine, the last few are still owed
        await until(lambda: len({hook["id"] for hook in receiver.hooks()}) == 500, 60)

    ends = [hook["ended_at"] for hook in receiver.hooks()]
    assert max(ends) - min(ends) > 2
    assert all("the worker stopped" in hook["error"] for hook in receiver.hooks())


async def test_while_redis_is_frozen_a_job_is_refused_and_a_running_one_keeps_its_result(
    worker, engine, control_plane
):
    running = await submit(worker, hold="it")
    await until(lambda: engine.calls)
    (redis := worker.service("redis-server")).suspend()
    engine.release("it")
    status, refusal = await offer(worker)
    redis.resume()

    assert (status, refusal["cause"]) == (503, "cannot_store")
    await until_job(worker, running, "succeeded")
    await until(lambda: settlements(control_plane) == [(1, "Success"), (2, "Rejected")])
    assert len(engine.calls) == 1


async def test_a_power_cut_that_empties_redis_loses_no_job_and_runs_none_twice(make_worker, engine):
    worker = await make_worker(**SERIAL).start()
    ended = await submit(worker, {"key": "it"}, prompt="ended")
    running = await submit(worker, prompt="running", hold="for ever")
    queued = await submit(worker, prompt="queued")
    record = worker.directory / "worker-jobs.v1/records" / ended["id"]
    await until(lambda: len(engine.calls) == 2 and b"succeeded" in record.read_bytes())

    worker.kill()
    shutil.rmtree(worker.directory / "appendonlydir")
    await worker.start()

    await until_job(worker, queued, "succeeded")
    assert "not started again" in (await until_job(worker, running, "failed"))["error"]
    assert await submit(worker, {"key": "it"}, prompt="ended") == ended
    assert (await post(worker, "result", ended))[0] == 200
    assert engine.prompts() == ["ended", "running", "queued"]


async def test_a_job_with_attempts_runs_again_after_a_crash_and_is_settled_once(
    make_worker, engine, control_plane
):
    worker = await make_worker(**SERIAL).start()
    claim = await submit(worker, {"attempts": 2}, hold="it")
    await until(lambda: engine.calls)

    await worker.restart_proxy()
    await until(lambda: len(engine.calls) == 2)
    engine.release("it")

    assert (await until_job(worker, claim, "succeeded"))["starts"] == 2
    await until(lambda: settlements(control_plane) == [(1, "Success")])


async def test_a_worker_has_no_job_service_until_it_gets_a_job(make_worker):
    worker = await make_worker(JOB_KEEP_SECONDS=0.1).start()
    assert (await post(worker, "get", {"id": "a", "token": "b"}))[0] == 404
    assert (await worker.call(), worker.service("jobs")) == (200, None)

    await submit(worker)
    assert worker.service("jobs")
    await until(lambda: not blobs_of(worker))
    await worker.restart_proxy()

    assert worker.service("jobs") is None


async def test_what_the_disk_does_not_take_is_refused_or_fails(worker, engine, control_plane):
    async def large(_):
        return web.Response(body=bytes(2 * MB))

    engine.handlers["large"] = large
    assert (await offer(worker, {"upload_url": "nowhere"}))[0] == 422  # which starts the service
    worker.service("jobs").rlimit(resource.RLIMIT_FSIZE, (MB, MB))

    status, refusal = await offer(worker, {"key": "it"}, prompt="a" * 2 * MB)
    job = await until_job(worker, await submit(worker, {"key": "it"}, handler="large"), "failed")

    assert (status, refusal["cause"]) == (503, "cannot_store")
    assert "cannot be stored" in job["error"]
    await until(lambda: settlements(control_plane) == [(2, "Rejected"), (3, "Error")])
    assert sorted(blobs_of(worker)) == [f"records/{job['id']}", f"started/{job['id']}"]


async def test_jobs_and_their_bytes_are_capped_until_they_expire(make_worker, engine):
    async def large(_):
        return web.Response(body=bytes(2 * MB))

    engine.handlers["large"] = large
    worker = await make_worker(MAX_JOBS=3, JOB_STORAGE_MB=1, JOB_KEEP_SECONDS=1).start()

    assert (await offer(worker, prompt="a" * MB))[0] == 413
    job = await until_job(worker, await submit(worker, handler="large"), "failed")
    assert "JOB_STORAGE_MB" in job["error"]

    async def has_none():
        return (await status_of(worker))["jobs"] is None

    await until(lambda: not blobs_of(worker))
    first = await submit(worker, {"key": "it"}, prompt="a" * 500_000, hold="all")
    assert "JOB_STORAGE_MB" in (await offer(worker, prompt="a" * 500_000))[1]["error"]
    for _ in range(2):
        await submit(worker, hold="all")
    status, refusal = await offer(worker)
    assert (status, "MAX_JOBS" in refusal["error"]) == (429, True)
    engine.release("all")

    async def is_gone():
        return (await post(worker, "get", first))[0] == 404

    await until(is_gone)
    await until(has_none)
    assert await submit(worker, {"key": "it"}) != first


async def test_queued_jobs_of_100_mb_in_all_add_under_30_mb(make_worker, control_plane):
    worker = await make_worker(**SERIAL).start()

    async def submit_many():
        for _ in range(100):
            claims.append(await submit(worker, prompt="a" * 50_000, hold="all"))

    claims = [await submit(worker, hold="all")]  # which starts the service
    async with memory_grows_less(worker, 30):
        await asyncio.gather(*(submit_many() for _ in range(20)))
        await until(lambda: control_plane.last["cur_load"] == 20_010)

    last = await submit(worker)
    await worker.restart_proxy()
    await until_job(worker, last, lambda job: job["position"] == 2_000)


async def test_a_result_of_300_mb_adds_under_50_mb_stored_fetched_and_uploaded(make_worker, engine):
    async def huge(request):
        await (reply := web.StreamResponse()).prepare(request)
        for _ in range(300):
            await reply.write(bytes(MB))
        return reply

    engine.handlers["huge"] = huge
    worker, fetched = await make_worker(**SERIAL).start(), 0
    await until_job(worker, await submit(worker), "succeeded")  # which starts the service

    async with Receiver() as receiver, memory_grows_less(worker, 50):
        claim = await submit(worker, {"upload_url": receiver.url}, handler="huge")
        await until(lambda: receiver.taken, 90)
        async with worker.http.post(f"{worker.url}/jobs/result", json=claim) as reply:
            async for piece in reply.content.iter_any():
                fetched += len(piece)

    assert fetched == len(receiver.taken[0].body) == 300 * MB
