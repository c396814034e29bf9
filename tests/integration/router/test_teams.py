"""What a team's key and its tickets allow, with a real router and real workers."""

import asyncio
import itertools
from functools import partial

import pytest
from aiohttp import web

from tests.support import jobs
from tests.support.engine import StandInEngine, sse, start_stream
from tests.support.router import API_KEY, key_of, until_ready, vast_client
from tests.support.waiting import HOST, free_port, until
from workergate.vast.signatures import parse_key, sign
from workergate.vast.wire import url_message

COMPLETIONS, RESPONSES = "/v1/completions", "/v1/responses"


class Teams:
    """Calls as the team `red` or `blue`, through the gateway or with a ticket."""

    def __init__(self, worker):
        self.worker = worker

    async def allow(self, *names):
        (self.worker.directory / "router-keys").write_text(
            "".join(f"{name}=key-of-{name}\n" for name in names)
        )

        async def have_changed():
            answers = {name: await self.gateway(name, "/route/", {}) for name in ("red", "blue")}
            return {name for name, (status, _) in answers.items() if status != 401} == set(names)

        await until(have_changed)

    async def post(self, url, body, headers=None):
        async with self.worker.http.post(url, json=body, headers=headers) as reply:
            is_json = reply.content_type == "application/json"
            return reply.status, await (reply.json() if is_json else reply.text())

    def gateway(self, team, path, body):
        return self.post(self.worker.router_url + path, body, {"x-api-key": f"key-of-{team}"})

    async def ticket(self, team, **fields):
        return (await self.gateway(team, "/route/", {"endpoint": "local"} | fields))[1]

    def show(self, ticket, path=COMPLETIONS, payload=None, **more):
        envelope = {"auth_data": ticket, "payload": payload or {}} | more
        return self.post(ticket["url"] + path, envelope)

    async def direct(self, team, path, body):
        return await self.show(await self.ticket(team), path, body)


@pytest.fixture
async def teams(start_bundle):
    teams = Teams(await start_bundle())
    await teams.allow("red", "blue")
    return teams


async def test_a_ticket_works_once_and_as_it_was_issued(teams):
    ticket = await teams.ticket("red")
    router_key = parse_key((teams.worker.directory / "router-signing-key.pem").read_bytes())
    as_vast_signs = {"signature": sign(router_key, url_message(ticket["url"]))}
    assert (await teams.gateway("red", COMPLETIONS, {}))[0] == 200

    assert (await teams.show(await teams.ticket("red") | {"cost": 100}))[0] == 200  # as JavaScript
    for change in ({"team": "blue"}, {"gateway": True}, {"models": []}, as_vast_signs):
        assert (await teams.show(ticket | change))[0] == 401, change
    assert ticket["team"] == "red"
    assert [(await teams.show(ticket))[0] for _ in range(2)] == [200, 401]


async def test_a_removed_key_loses_its_unused_tickets_and_its_sessions(teams):
    unused, opener, blues = [await teams.ticket(team) for team in ("red", "red", "blue")]
    _, session = await teams.show(opener, "/session/create", {"lifetime": 1000})
    assert (await teams.show(opener, session_id=session["session_id"]))[0] == 200

    await teams.allow("blue")

    async def has_ended():
        claim = {"session_id": session["session_id"], "session_auth": opener}
        return not (await teams.post(f"{opener['url']}/session/health", claim))[1]["ok"]

    await until(has_ended)
    status, refusal = await teams.show(unused)
    assert (status, "has been removed" in refusal["error"]) == (401, True)
    assert (await teams.show(blues))[0] == 200

    await teams.allow("red", "blue")
    assert (await teams.direct("red", COMPLETIONS, {}))[0] == 200


async def test_each_team_has_its_own_job_keys_however_it_submits(teams):
    order = {"route": COMPLETIONS, "payload": {}, "key": "order-17"}

    red, blue = [(await teams.direct(name, "/jobs/submit", order))[1] for name in ("red", "blue")]

    assert red["id"] != blue["id"]
    assert (await teams.direct("red", "/jobs/submit", order))[1]["id"] == red["id"]
    of_the_fleet = [await teams.gateway(name, "/v1/jobs", order) for name in ("red", "blue", "red")]
    red, blue, again = (job["id"] for _, job in of_the_fleet)
    assert red == again != blue


async def test_only_its_own_team_continues_a_response(teams, engine):
    numbers = itertools.count(1)

    async def stores(request):
        response = {"id": f"resp_{next(numbers)}"}
        if not (await request.json()).get("stream"):
            return web.json_response(response)
        stream = await start_stream(request)
        await stream.write(b"event: response.created\n")
        await asyncio.sleep(0.05)
        await stream.write(sse({"response": response}))
        return stream

    engine.handlers["stores"] = stores
    body = {"handler": "stores"}
    await teams.gateway("red", RESPONSES, body)
    await teams.direct("red", RESPONSES, body | {"stream": True})
    _, job = await teams.gateway("red", "/v1/jobs", {"route": RESPONSES, "payload": body})

    async def has_result():
        return (await teams.gateway("red", "/v1/jobs/result", job))[0] == 200

    async def error_of(job):
        return (await teams.gateway("blue", "/v1/jobs/get", job))[1]["error"]

    await until(has_result)
    before = teams.worker.output().count("admitting requests")
    teams.worker.service("proxy").terminate()
    await until(lambda: teams.worker.output().count("admitting requests") > before, 60)
    await until_ready(teams.worker.http, teams.worker.router_url, workers=1)

    for number in (1, 2, 3):
        follow_up = body | {"previous_response_id": f"resp_{number}"}
        as_job = {"route": RESPONSES, "payload": follow_up}
        assert (await teams.gateway("red", RESPONSES, follow_up))[0] == 200
        assert (await teams.gateway("blue", RESPONSES, follow_up))[0] == 404
        assert (await teams.direct("blue", "/jobs/submit", as_job))[0] == 404
        _, foreign = await teams.gateway("blue", "/v1/jobs", as_job)
        assert "no response with that" in await until(partial(error_of, foreign))
        assert (await teams.direct("blue", RESPONSES, {"input": follow_up}))[0] == 404
    assert len(engine.calls) == 6


async def test_no_team_takes_the_id_that_another_has_chosen_for_its_response(teams, engine):
    engine.handlers["stores"] = lambda _: asyncio.sleep(0, web.json_response({"id": "chat-1"}))
    body = {"handler": "stores", "request_id": "chat-1"}

    statuses = [(await teams.gateway(team, RESPONSES, body))[0] for team in ("red", "blue", "red")]

    assert statuses == [200, 400, 200]
    assert (await teams.gateway("blue", RESPONSES, {"request_id": "not-stored"}))[0] == 200
    assert (await teams.gateway("red", RESPONSES, {"request_id": "not-stored"}))[0] == 400
    for only_reserved in ("not-stored", "?not-stored"):
        asked = {"previous_response_id": only_reserved}
        assert (await teams.gateway("blue", RESPONSES, asked))[0] == 404


async def test_a_job_with_a_query_is_refused(teams):
    order = {"route": COMPLETIONS, "payload": {}}

    assert (await teams.gateway("red", "/v1/jobs?to=de", order))[0] == 400
    assert (await teams.direct("red", "/jobs/submit?to=de", order))[0] == 400
    assert (await teams.direct("red", "/jobs/submit?api_key=k", order))[0] == 202


async def test_vasts_client_makes_a_model_without_a_worker_wanted(start_bundle, http):
    teams = Teams(await start_bundle(ROUTER_MODELS="large"))
    await teams.allow("red")

    assert (await teams.direct("red", COMPLETIONS, {"model": "large"}))[0] == 503

    async def is_wanted():
        url = f"{teams.worker.router_url}/metrics"
        async with http.get(url, headers={"x-api-key": API_KEY}) as reply:
            return 'workers_needed{model="large"} 1' in await reply.text()

    await until(is_wanted)


async def test_a_background_response_is_refused_with_advice(teams, engine):
    status, refusal = await teams.gateway("red", RESPONSES, {"background": True})

    assert (status, "job" in refusal["error"]["message"], engine.calls) == (400, True, [])
    assert (await teams.gateway("red", RESPONSES, {"background": False}))[0] == 200


async def test_a_ticket_never_leads_to_an_answer_of_another_model(teams, make_worker, http):
    first = teams.worker
    token = (await first.command("key", "--master-token")).stdout.strip()
    opener = await teams.ticket("red")
    _, session = await teams.show(opener, "/session/create", {"lifetime": 1000})
    async with StandInEngine() as large:
        joining = {"REPORT_ADDR": first.router_url, "MASTER_TOKEN": token, "MODEL_NAME": "large"}
        make_worker(large, **joining).spawn()
        await until_ready(http, first.router_url, workers=2)

        async def the_older_session_refuses_it():
            asked = {"payload": {"model": "large"}, "session_id": session["session_id"]}
            return (await teams.show(opener, **asked))[0] == 404

        await until(the_older_session_refuses_it)
        first.engine.calls.clear()
        for payload, status in (({"model": "large"}, 503), ({"model": "local"}, 200)):
            ticket = await teams.ticket("red", model="stand-in")
            assert (await teams.show(ticket, payload=payload))[0] == status
        async with vast_client(first.router_url) as client:
            client.max_poll_interval = 0.1
            endpoint = await client.get_endpoint("local")
            asked = [endpoint.request(COMPLETIONS, {"model": "large"}) for _ in range(10)]
            assert all(reply["ok"] for reply in await asyncio.gather(*asked))

    assert (len(first.engine.calls), len(large.calls)) == (1, 10)
    assert {call.path for call in large.calls} == {COMPLETIONS}  # the client adds its key to that


async def test_the_query_and_the_apis_headers_reach_the_engine(start_bundle, engine, http):
    worker = await start_bundle()
    url = f"{worker.router_url}/v1/messages?beta=true&api_key={API_KEY}"
    headers = [("anthropic-beta", "one"), ("anthropic-beta", "two"), ("X-Forwarded-User", "root")]

    async with http.post(url, json={}, headers=headers) as reply:
        assert reply.status == 200

    assert engine.calls[0].path == "/v1/messages?beta=true"
    assert engine.calls[0].headers["anthropic-beta"] == "one, two"
    assert "X-Forwarded-User" not in engine.calls[0].headers


async def test_a_dead_engine_fails_no_request_beside_a_healthy_one(teams, make_worker, http):
    first = teams.worker
    token = (await first.command("key", "--master-token")).stdout.strip()
    async with StandInEngine() as healthy:
        make_worker(healthy, REPORT_ADDR=first.router_url, MASTER_TOKEN=token).spawn()
        await until_ready(http, first.router_url, workers=2)
        first.service("bencher").suspend()  # so that only the proxy can notice
        await first.engine.stop()

        answers = await asyncio.gather(*(teams.gateway("red", COMPLETIONS, {}) for _ in range(20)))

        assert [status for status, _ in answers] == [200] * 20

        async def only_one_is_ready():
            async with http.get(f"{first.router_url}/health") as reply:
                return (await reply.json())["ready_workers"] == 1

        await until(only_one_is_ready)


async def test_a_job_is_still_found_after_its_worker_has_got_a_new_id(teams, http):
    worker = teams.worker
    _, job = await teams.direct("red", "/jobs/submit", {"route": COMPLETIONS, "payload": {}})

    worker.kill()
    worker.env["WORKER_PORT"] = port = free_port()
    worker.url = f"http://{HOST}:{port}"
    worker.spawn()
    await until_ready(http, worker.router_url, workers=1)

    status, found = await jobs.post(worker, "get", job)
    assert (status, found["id"]) == (200, job["id"])


async def test_tickets_and_jobs_are_billed_and_a_new_limit_ends_older_tickets(teams):
    worker, asked = teams.worker, {"prompt": "Hello", "max_tokens": 7}
    earlier = await teams.ticket("red")
    assert (await teams.direct("red", COMPLETIONS, asked))[0] == 200
    await teams.gateway("red", "/v1/jobs", {"route": COMPLETIONS, "payload": asked})
    await teams.gateway("red", COMPLETIONS, asked)

    async def is_billed():
        async with worker.http.get(f"{worker.router_url}/v1/usage", headers=key_of("red")) as reply:
            rows = (await reply.json())["data"]
        return [(row["requests"], row["output_tokens"]) for row in rows] == [(3, 21)]

    await until(is_billed)

    (worker.directory / "teams.yaml").write_text("red: {requests_per_minute: 100000}")

    async def is_revoked():
        # This malformed job is refused after the ticket's check, and does not use the ticket up.
        return (await teams.show(earlier, "/jobs/submit"))[0] == 401

    await until(is_revoked, pause_s=0.2)
    assert (await teams.direct("red", COMPLETIONS, asked))[0] == 200
    assert (await teams.direct("red", "/session/create", {}))[0] == 403
