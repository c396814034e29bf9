"""Jobs through the gateway, and from the terminal."""

import asyncio
import json
import signal
import subprocess

import pytest
from aiohttp import web

from tests.support.engine import StandInEngine
from tests.support.jobs import order
from tests.support.router import AUTHORIZED, answers, serving, until_ready, vast_client
from tests.support.waiting import until
from tests.support.worker import WORKERGATE, clean_environment
from workergate_router.fleet import fleet

CHAT = {"route": "/v1/chat/completions", "payload": {}}
ACCEPTED = answers(202, {"state": "queued"})


async def call(worker, step, body, headers=AUTHORIZED):
    url = f"{worker.router_url}/v1/jobs{step}"
    async with worker.http.post(url, json=body, headers=headers) as reply:
        return reply.status, await reply.json()


async def test_each_job_is_found_on_its_own_worker_even_after_a_router_restart(
    start_bundle, make_worker, engine, http
):
    first = await start_bundle()
    token = (await first.command("key", "--master-token")).stdout.strip()
    async with StandInEngine() as other:
        make_worker(other, REPORT_ADDR=first.router_url, MASTER_TOKEN=token).spawn()
        await until_ready(http, first.router_url, workers=2)
        jobs = []

        async def both_have_one():
            terms = order({"key": f"order-{len(jobs)}"}, hold="all", input={"kept": True})
            status, job = await call(first, "", terms)
            assert (status, (await call(first, "/submit", terms))[1]["id"]) == (202, job["id"])
            jobs.append(job)
            return engine.calls and other.calls

        await until(both_have_one)
        first.service("router").kill()
        await asyncio.sleep(0.2)
        await until_ready(http, first.router_url, workers=2)
        status, early = await call(first, "/result", jobs[0])
        assert (status, early["state"], early["cause"]) == (409, "running", "no_result")
        assert "no result yet" in early["error"]["message"]
        assert (await call(first, "/cancel", jobs[0]))[1]["state"] == "cancelled"
        engine.release("all")
        other.release("all")

        async def have_results():
            return all([(await call(first, "/result", job))[0] == 200 for job in jobs[1:]])

        await until(have_results)

    assert len(engine.calls) + len(other.calls) == len(jobs)
    assert engine.calls[0].payload["input"] == {"kept": True}
    assert (await call(first, "/get", jobs[1] | {"token": jobs[0]["token"]}))[0] == 404
    assert (await call(first, "/get", jobs[1], headers={}))[0] == 401


async def test_a_repeat_follows_its_key_and_each_api_key_has_its_own(start_router, state_dir, join):
    (state_dir / "router-keys").write_text("team=the-teams-key\n")
    router = await start_router()
    full = await join(answers(429), to=router, serves=serving())
    free = await join(*[ACCEPTED] * 1000, to=router, serves=serving(), cur_load=1)
    terms = CHAT | {"key": "order-17"}

    replies = await asyncio.gather(*(router.call("/v1/jobs", terms) for _ in range(2)))
    await router.report(full.url, id=1, serves=serving())
    await router.report(free.url, id=2, serves=serving(), cur_load=1e6)

    async def is_preferred_again():
        await router.chat()
        return len(full.bodies) == 2

    await until(is_preferred_again)
    replies.append(await router.call("/v1/jobs", terms))
    await router.call("/v1/jobs", terms, {"Authorization": "Bearer the-teams-key"})

    assert [status for status, _ in replies] == [202] * 3
    assert [each["key"] for each in free.payloads() if each] == [full.payloads()[0]["key"]] * 3
    assert len(full.bodies) == 3  # the other team's key leads to no worker yet


async def test_a_repeat_goes_nowhere_else_while_its_worker_is_silent(router, join, monkeypatch):
    monkeypatch.setattr(fleet, "SILENCE_S", 1)
    holder, terms = await join(ACCEPTED, serves=serving()), CHAT | {"key": "it"}
    assert (await router.call("/v1/jobs", terms))[0] == 202
    await holder.stop()

    async def is_forgotten():
        return (await router.call("/health"))[1]["ready_workers"] == 0

    await until(is_forgotten)
    other = await join(ACCEPTED, serves=serving())
    status, refusal = await router.call("/v1/jobs", terms)

    assert (status, other.bodies) == (503, [])
    assert "may come back" in refusal["error"]["message"]


@pytest.mark.parametrize("models", [(), ("m",)])
async def test_a_repeat_goes_nowhere_else_while_its_worker_restarts(router, join, models):
    terms = CHAT | {"key": "it"}
    holder = await join(ACCEPTED, ACCEPTED, serves=serving(*models))
    assert (await router.call("/v1/jobs", terms))[0] == 202
    other = await join(ACCEPTED, serves=serving(*models))

    await router.report(holder.url, max_perf=0, serves=serving(routes=[]))
    assert (await router.call("/v1/jobs", terms))[0] == 503
    await router.report(holder.url, serves=serving(*models))

    assert (await router.call("/v1/jobs", terms))[0] == 202
    assert (len(holder.bodies), other.bodies) == (2, [])


@pytest.mark.parametrize(
    ("status", "cause"), [(429, "too_many_jobs"), (503, "cannot_store"), (404, "unknown_route")]
)
async def test_a_worker_that_takes_no_job_is_passed_over_and_still_gets_requests(
    router, join, status, cause
):
    no_job = answers(status, {"error": "no", "cause": cause}, {"Retry-After": "3600"})
    full = await join(no_job, no_job, serves=serving())
    assert (await router.call("/v1/jobs", CHAT))[0] == status
    other = await join(ACCEPTED, serves=serving(), cur_load=1e6)

    assert (await router.call("/v1/jobs", CHAT))[0] == 202
    assert (await router.chat())[0] == 200
    assert (len(full.bodies), len(other.bodies)) == (3, 1)


async def test_a_job_is_its_workers_load_before_that_is_reported(router, join):
    workers = [await join(*[ACCEPTED] * 3, serves=serving()) for _ in range(2)]

    for tokens in (1000, 10, 10):
        await router.call("/v1/jobs", CHAT | {"payload": {"max_tokens": tokens}})

    assert sorted(len(worker.bodies) for worker in workers) == [1, 2]
    assert all(len(each.bodies) == 1 for each in workers if b"1000}" in each.bodies[0])


async def test_what_no_worker_could_take_is_answered_by_the_gateway(start_router, join):
    router = await start_router(GATEWAY_RETRY_SECONDS=0.1)
    worker = await join(to=router, serves=serving())
    claim = {"id": f"1-{'0' * 24}", "token": "any"}

    for step, body, status in (
        ("submit", b"[]", 400),
        ("submit", {"route": "/v1/chat/completions"}, 422),
        ("submit", CHAT | {"route": "/nowhere"}, 404),
        ("submit", CHAT | {"key": "é" * 300_000}, 422),
        ("get", {"id": claim["id"]}, 422),
        ("get", claim | {"id": "1-../x"}, 404),
        ("get", claim | {"id": f"2-{'0' * 24}"}, 404),
    ):
        assert (await router.call(f"/v1/jobs/{step}", body))[0] == status, body
    assert worker.bodies == []
    await worker.stop()
    assert (await router.call("/v1/jobs/get", claim))[0] == 503


async def test_a_job_is_found_after_its_workers_id_has_changed(router, join):
    no_such_job = answers(404, {"error": "no job has that id", "cause": "no_such_job"})
    await join(no_such_job, serves=serving(former_ids=[3000]))
    await join(answers(400, {"detail": "the engine's"}), serves=serving(former_ids=[3000]))

    reply = await router.call("/v1/jobs/result", {"id": f"3000-{'0' * 24}", "token": "any"})

    assert reply == (400, {"detail": "the engine's"})


async def test_a_workers_own_route_of_that_name_comes_first(router, join):
    worker = await join(serves=serving(routes=["/v1/jobs"]))

    assert (await router.call("/v1/jobs", {"mine": 1}))[0] == 200
    assert worker.payloads() == [{"mine": 1}]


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

    async def counts_them():
        return "4 ended" in (await worker.command("status")).stdout

    await until(counts_them)
