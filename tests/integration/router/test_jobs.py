"""The fleet's jobs, on stand-in workers and on real ones, and from the terminal."""

import asyncio
import json
import signal
import subprocess

import pytest
from aiohttp import web
from redis.asyncio import Redis

from tests.support.engine import sse, start_stream
from tests.support.jobs import SERIAL, Receiver, order
from tests.support.router import (
    AUTHORIZED,
    Held,
    Router,
    answers,
    hangs_up,
    key_of,
    serving,
    vast_client,
    write_teams,
)
from tests.support.stand_in_engines import STAND_INS
from tests.support.waiting import HOST, until
from tests.support.worker import WORKERGATE, clean_environment

CHAT = "/v1/chat/completions"
REPEATABLE = serving("a", each_route={"repeatable": True})
ONE_SLOT = serving("a", concurrency=1, each_route={"max_wait_s": None})


async def call(worker, step, body, headers=AUTHORIZED):
    url = f"{worker.router_url}/v1/jobs{step}"
    async with worker.http.post(url, json=body, headers=headers) as reply:
        return reply.status, await reply.json()


async def test_jobs_wait_for_a_worker_and_keep_their_keys_across_a_restart(state_dir, http, join):
    write_teams(state_dir)
    async with Router(state_dir, http, ROUTER_MODELS="a") as router:
        jobs = [await router.submit({"key": str(n)}, n=n) for n in range(3)]
        assert [job["position"] for job in jobs] == [1, 2, 3]
    async with Router(state_dir, http, ROUTER_MODELS="a") as router:

        async def asks_for_a_worker():
            fleet, metrics = (await router.call("/fleet"))[1], await router.metrics()
            return fleet["jobs"] and (fleet["jobs"]["queued"], metrics["workers_needed", "a"])

        assert await until(asks_for_a_worker) == (3, 1)
        assert (await router.submit({"key": "1"}, n=1))["id"] == jobs[1]["id"]
        other = await router.submit({"key": "1"}, key_of("red"), n=3)
        status, refusal = await router.call("/v1/jobs", {"route": CHAT, "payload": {}, "key": "1"})
        assert (status, refusal["cause"]) == (409, "key_in_use")
        status, early = await router.call("/v1/jobs/result", jobs[0])
        assert (status, early["state"], early["cause"]) == (409, "queued", "no_result")
        assert "no result yet" in early["error"]["message"]

        worker = await join(to=router)
        ends = [await router.until_job(job, "succeeded") for job in (*jobs, other)]
        await worker.stop()

        assert sorted(payload["n"] for payload in worker.payloads()) == [0, 1, 2, 3]
        assert [end["starts"] for end in ends] == [1] * 4
        async with http.post(
            f"{other['url']}/jobs/result", json=jobs[0], headers=AUTHORIZED
        ) as reply:
            assert (await reply.json())["choices"]
        assert (await router.call("/v1/jobs/get", jobs[0] | {"token": other["token"]}))[0] == 404
        assert (await router.call("/v1/jobs/get", jobs[0], headers={}))[0] == 401
        assert [(await router.usage())[team][0] for team in ("default", "red")] == [3, 1]


async def test_a_backlog_asks_for_more_workers(router, join):
    worker = await join(Held(), serves=ONE_SLOT)
    await router.report(worker.url, serves=ONE_SLOT, new_load=1000, num_requests_recieved=1)
    for _ in range(100):
        await router.submit()

    async def needs_many():
        return (await router.metrics())["workers_needed", "a"] > 20  # for 10 s each

    await until(needs_many)


@pytest.mark.parametrize(
    ("offer", "terms", "starts"),
    [
        (REPEATABLE, {}, 3),
        (REPEATABLE, {"attempts": 1}, 1),
        (REPEATABLE, {"attempts": 4}, 4),
        (REPEATABLE, {"route": "/v1/responses", "payload": {"tools": [{"type": "mcp"}]}}, 1),
        (serving("a"), {}, 1),
        (serving("a"), {"attempts": 2}, 2),
    ],
)
async def test_a_job_is_started_as_often_as_its_attempts_allow(router, join, offer, terms, starts):
    workers = [await join(*[hangs_up] * 5, serves=offer) for _ in range(2)]

    job = await router.until_job(await router.submit(terms), "failed")

    assert job["starts"] == sum(len(worker.bodies) for worker in workers) == starts
    assert "closed the connection" in job["error"]


async def test_a_refusal_uses_no_attempt_and_an_engines_error_is_the_result(start_router, join):
    router, error = await start_router(GATEWAY_RETRY_SECONDS=0.1), {"error": {"message": "bad"}}
    busy = answers(429, {"error": "not now", "cause": "queue_time"})
    worker = await join(*[busy] * 3, answers(400, error), to=router)

    job = await router.until_job(claim := await router.submit({"attempts": 1}), "failed")

    assert (job["starts"], len(worker.bodies)) == (1, 4)
    assert job["error"] == "the engine answered 400: bad"
    assert await router.call("/v1/jobs/result", claim) == (400, error)


async def test_a_job_that_waits_in_the_gateway_has_not_started_and_takes_turns(
    start_router, state_dir, join
):
    write_teams(state_dir)
    router, held = await start_router(), Held()
    await join(*[held] * 30, to=router, serves=ONE_SLOT)
    red = [await router.submit(None, key_of("red"), n="red") for _ in range(20)]
    await router.until_waiting(1)
    blue = await router.submit(None, key_of("blue"), n="blue")
    await router.until_waiting(2)

    found = (await router.call("/v1/jobs/get", red[1]))[1]
    assert (found["state"], found["starts"], found["position"]) == ("queued", 0, 1)
    held.finish(2)
    await router.until_job(blue, "succeeded")
    assert held.seen[:2] == ["red", "blue"]


async def test_a_rate_limit_delays_jobs_and_a_budget_refuses_or_fails_them(
    start_router, state_dir, join
):
    write_teams(state_dir, "red: {requests_per_minute: 1}\nblue: {tokens_per_month: 150}")
    router, held = (
        await start_router(),
        Held({"usage": {"prompt_tokens": 1, "completion_tokens": 99}}),
    )
    worker = await join(*[held] * 9, to=router)
    red = [await router.submit(None, key_of("red")) for _ in range(2)]
    blue = [await router.submit(None, key_of("blue"), max_tokens=100) for _ in range(2)]
    held.finish(9)

    await router.until_job(red[0], "succeeded")
    await router.until_job(blue[0], "succeeded")
    assert "tokens_per_month" in (await router.until_job(blue[1], "failed"))["error"]
    terms = {"route": CHAT, "payload": {"max_tokens": 100}}
    status, refusal = await router.call("/v1/jobs", terms, key_of("blue"))
    assert (status, refusal["error"]["code"]) == (429, "insufficient_quota")
    assert ((await router.until_job(red[1], "queued"))["starts"], len(worker.bodies)) == (0, 2)


async def test_a_removed_key_and_a_new_list_of_models_apply_to_waiting_jobs(
    start_router, state_dir, join
):
    write_teams(state_dir)
    router = await start_router(ROUTER_MODELS="a")
    jobs = [await router.submit(None, key_of(team)) for team in ("red", "blue")]
    await router.until_waiting(2)
    (state_dir / "router-keys").write_text("blue=a-new-key-of-blue\n")  # which keeps its job
    (state_dir / "teams.yaml").write_text("blue: {models: [b]}")

    async def have_changed():
        teams = (await router.call("/fleet"))[1]["teams"]
        return [team["models"] for team in teams] == [["b"], None]

    await until(have_changed)
    worker = await join(to=router)

    removed, barred = [(await router.until_job(job, "failed"))["error"] for job in jobs]
    assert ("has been removed" in removed, "its models are: b" in barred) == (True, True)
    assert worker.bodies == []


async def test_a_result_keeps_a_long_header(router, join, http):
    await join(answers(200, {"done": True}, {"X-Long": "x" * 20_000}))
    job = await router.submit()
    await router.until_job(job, "succeeded")

    url = f"{router.url}/v1/jobs/result"
    async with http.post(url, json=job, headers=AUTHORIZED, max_field_size=30_000) as reply:
        assert len(reply.headers["X-Long"]) == 20_000


async def test_a_job_never_goes_to_another_model_than_it_names(state_dir, http, join):
    async with Router(state_dir, http, ROUTER_MODELS="gone") as router:
        job = await router.submit({"deadline_seconds": 4}, model="gone")
    async with Router(state_dir, http) as router:
        worker = await join(to=router)

        assert "expired" in (await router.until_job(job, "failed"))["error"]
        assert worker.bodies == []


async def test_a_team_lists_and_deletes_its_own_jobs_and_leaves_room(start_router, state_dir, join):
    write_teams(state_dir)
    router, red = await start_router(MAX_JOBS=8), key_of("red")
    await join(answers(400), to=router)
    jobs = []
    for _ in range(4):
        jobs.append(await router.submit(None, red))
        await router.until_job(jobs[-1], "succeeded" if jobs[1:] else "failed")
    assert (await router.call("/v1/jobs", {"route": CHAT, "payload": {}}, red))[0] == 429
    await router.submit(None, key_of("blue"))

    async def listed(**query):
        page = (await router.call("/v1/jobs/list", query, red))[1]
        return [[job["id"] for job in jobs].index(job["id"]) for job in page["data"]], page[
            "has_more"
        ]

    assert await listed(limit=3) == ([3, 2, 1], True)
    assert await listed(created_before=jobs[1]["created_at"]) == ([0], False)
    assert await listed(state="failed") == ([0], False)
    for job in jobs[1:]:
        assert (await router.call("/v1/jobs/delete", job, red))[1]["deleted"]
    assert await listed() == ([0], False)
    await until(lambda: len(list(state_dir.glob("fleet-jobs.v1/*/results/*"))) == 2)
    await router.submit(None, red)


async def test_a_second_router_cancels_shows_and_takes_over_jobs(state_dir, http, redis_url, join):
    async def streams(request):
        await (await start_stream(request)).write(sse({"choices": []}))
        try:
            await asyncio.Future()
        finally:
            left.append(request)

    left, shared = [], {"REDIS_URL": redis_url, "JOB_STORAGE": "redis", "JOB_ALLOWED_HOSTS": HOST}
    (state_dir / "second").mkdir()
    async with Receiver() as receiver, Router(state_dir / "second", http, **shared) as second:
        async with Router(state_dir, http, **shared) as first:
            worker = await join(streams, streams, to=first)
            cancelled = await first.submit(stream=True)
            cut = await first.submit({"attempts": 2, "webhook": receiver.webhook}, stream=True)
            await until(lambda: len(worker.bodies) == 2)
            await second.until_job(cut, lambda job: job["progress"] == {"events": 1})

            assert (await second.call("/v1/jobs/cancel", cancelled))[1]["state"] == "cancelled"
            await until(lambda: left)
        await second.report(worker.url)

        assert (await second.until_job(cut, "succeeded"))["starts"] == 2
        assert "word" in (await until(receiver.hooks))[0]["result"]
    assert not list(state_dir.rglob("records"))


@pytest.mark.core
async def test_a_running_job_is_not_started_again_when_redis_loses_its_data(
    start_router, redis_url, join
):
    router, held = await start_router(REDIS_URL=redis_url), Held()
    await join(held, held, to=router, serves=ONE_SLOT)
    running, queued = await router.submit(n=1), await router.submit(n=2)
    await router.until_job(running, "running")
    await router.until_waiting(1)

    async with Redis.from_url(redis_url) as redis:
        await redis.flushall()
    await until(lambda: held.seen == [1, 2])
    held.finish()

    await router.until_job(queued, "succeeded")
    assert "not started again" in (await router.until_job(running, "failed"))["error"]


async def test_routers_with_separate_storages_leave_each_others_jobs_alone(
    state_dir, http, redis_url
):
    (state_dir / "second").mkdir()
    async with (
        Router(state_dir, http, REDIS_URL=redis_url) as first,
        Router(state_dir / "second", http, REDIS_URL=redis_url) as second,
    ):
        job = await first.submit()
        assert (await second.call("/v1/jobs/get", job))[0] == 404

        async def problems():
            return (await second.call("/fleet"))[1]["problems"]

        assert "JOB_STORAGE" in (await until(problems))[0]
        await first.until_job(job, "queued")


async def test_a_wrong_call_is_answered_by_the_gateway(router, join):
    worker, terms = await join(), {"route": CHAT, "payload": {}}

    for step, body, status in (
        ("submit", b"[]", 400),
        ("submit", {"route": CHAT}, 422),
        ("submit", terms | {"route": "/nowhere"}, 404),
        ("submit", terms | {"key": "é" * 300_000}, 422),
        ("submit", terms | {"attempt": 1}, 422),
        ("submit", terms | {"webhook": {"url": worker.url}}, 422),
        ("get", {"id": "a"}, 422),
        ("get", {"id": "1-../x", "token": "any"}, 404),
        ("list", {"state": "done"}, 422),
        ("list", {"limit": 0}, 422),
    ):
        assert (await router.call(f"/v1/jobs/{step}", body))[0] == status, body
    assert worker.bodies == []


async def test_a_route_is_checked_even_while_no_worker_has_named_any(router):
    for route in ("/v1/a b", "/v1/a\r\nb", "/v1/a?b"):
        assert (await router.call("/v1/jobs", {"route": route, "payload": {}}))[0] == 404


async def test_a_workers_own_route_of_that_name_comes_first(router, join):
    worker = await join(serves=serving(routes=["/v1/jobs"]))

    assert (await router.call("/v1/jobs", {"mine": 1}))[0] == 200
    assert worker.payloads() == [{"mine": 1}]


async def test_a_job_shows_its_workers_progress_and_is_cancelled_at_the_wrapper(start_bundle):
    async with STAND_INS["comfyui-json"]() as wrapper:
        worker = await start_bundle(engine=wrapper, BACKEND="comfyui-json")
        held = {"input": {"modifier": "Text2Image", "request_id": "mine", "hold": True}}
        _, job = await call(worker, "", {"route": "generate/sync", "payload": held})
        await until(lambda: wrapper.ids("generating"))
        wrapper.results["mine"]["message"] = "Progress: 35.0% (7/20)"

        assert (await call(worker, "/get", job))[1]["progress"]["percent"] == 35
        await call(worker, "/cancel", job)
        await until(lambda: "was_cancelled" in wrapper.results["mine"])


async def test_a_job_that_has_run_is_not_repeated_for_a_hooks_503(start_bundle, engine, tmp_path):
    hook = "from workergate.hooks import Reply\nstore = lambda *_: Reply(503, b'', 'text/plain')"
    (tmp_path / "mine.py").write_text(hook)
    profile = tmp_path / "mine.yaml"
    profile.write_text("extends: vllm\nroutes: {/v1/completions: {response: 'mine:store'}}")
    worker = await start_bundle(ENGINE_PROFILE=profile, **SERIAL)
    _, job = await call(worker, "", order({"attempts": 1}))

    async def result_status():
        return (await call(worker, "/get", job))[1]["result_status"]

    assert (await until(result_status), len(engine.calls)) == (503, 1)


async def test_vasts_client_submits_and_fetches(start_bundle):
    worker = await start_bundle()

    async with vast_client(worker.router_url) as client:
        endpoint = await client.get_endpoint("local")
        job = (await endpoint.request("/jobs/submit", order(), timeout=30))["response"]

        async def has_succeeded():
            found = await endpoint.request("/jobs/get", job, timeout=30)
            return found["response"]["state"] == "succeeded"

        await until(has_succeeded)
        result = await endpoint.request("/jobs/result", job, timeout=30)

    assert (job["url"], result["response"]["usage"]["completion_tokens"]) == (worker.url, 10)


async def test_the_command_runs_leaves_follows_and_cancels(start_bundle, engine):
    async def refusal(_):
        return web.json_response({"error": "too \x1b[2Jlong"}, status=400)

    def run(*options, **payload):
        text = json.dumps(payload, indent=2).replace("\n", "\r\n")
        (worker.directory / "job.json").write_text(text, encoding="utf-8-sig")
        return "job", "run", "v1/completions", "job.json", *options

    engine.handlers["refusal"] = refusal
    worker = await start_bundle(MAX_CONCURRENCY=1)

    left = await asyncio.create_subprocess_exec(
        *WORKERGATE,
        *run(hold="first", max_tokens=7),
        env=clean_environment(worker.env),
        cwd=worker.directory,
        stderr=subprocess.PIPE,
        # Tests that a shell has put in the background would pass on that Ctrl-C is ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    name = (await left.stderr.readline()).split()[-1].decode()
    await left.stderr.readuntil(b"running\n")
    left.send_signal(signal.SIGINT)
    assert b"Traceback" not in (await left.communicate())[1]

    second = (await worker.command(*run("--detach", prompt="second"))).stdout
    assert (await worker.command("job", "cancel", second)).returncode == 0
    assert "was cancelled" in (await worker.command("job", "follow", second)).stderr
    engine.release("first")
    assert (await worker.command("job", "follow", name, "-o", "out.json")).returncode == 0
    assert (
        json.loads((worker.directory / "out.json").read_text())["usage"]["completion_tokens"] == 7
    )
    assert "already succeeded" in (await worker.command("job", "cancel", name)).stderr
    assert json.loads((await worker.command(*run())).stdout)["choices"]
    failed = await worker.command(*run(handler="refusal"))
    assert (failed.returncode, failed.stdout, "\x1b" in failed.stderr) == (1, "", False)
    assert "the engine answered 400: too" in failed.stderr

    running = (await worker.command(*run("--detach", hold="last"))).stdout
    late = await worker.command(*run("--deadline", "0.5s", "--attempts", "1"))
    assert "expired" in late.stderr
    assert (await worker.command("job", "delete", running)).returncode == 0
    lines = (await worker.command("job", "list", "--state", "Succeeded")).stdout.splitlines()
    assert (len(lines), lines[1].split()[0]) == (2, name)

    async def counts_them():
        return "5 ended" in (await worker.command("status")).stdout

    await until(counts_them)
