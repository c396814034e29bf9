import json
import shutil

import pytest

from tests.support.hosting import hosting
from tests.support.jobs import Receiver
from tests.support.waiting import HOST, until


async def session_call(worker, action, port=None, **body):
    url = f"http://{HOST}:{port or worker.port}/session/{action}"
    async with worker.http.post(url, json=body) as reply:
        return reply.status, await reply.json()


async def open_session(worker, ticket, **terms):
    status, made = await session_call(worker, "create", auth_data=ticket, payload=terms)
    assert status == 201
    return {"session_id": made["session_id"], "session_auth": ticket}


async def test_a_session_is_one_request_in_the_books_until_it_ends(
    make_worker, engine, control_plane
):
    worker = await make_worker(score=100, MAX_QUEUE_TIME=1).start()  # its cost alone is over that
    ticket = worker.ticket(full=True, cost=250)
    claim = await open_session(
        worker, ticket, on_close_route="v1/completions", on_close_payload={"job": 3}
    )
    inside = {"session_id": claim["session_id"]}
    await until(lambda: control_plane.last["cur_load"] == 250)

    assert [await worker.call(ticket, **inside) for _ in range(2)] == [200, 200]
    assert await worker.call(worker.ticket(), **inside) == 401
    _, seen = await session_call(worker, "get", **claim)
    assert (seen["auth_data"], seen["lifetime"], seen["on_close_route"]) == (
        ticket,
        60,
        "v1/completions",
    )
    assert seen["expiration"] - seen["created_at"] == pytest.approx(180)
    assert (await session_call(worker, "end", **inside, session_auth=worker.ticket()))[0] == 401
    ended = await session_call(worker, "end", port=worker.port + 1, **claim)

    assert ended == (200, {"ended": True, "removed_session": claim["session_id"]})
    assert (engine.calls[-1].path, engine.calls[-1].payload) == (
        "/v1/completions",
        inside | {"job": 3},
    )
    assert await worker.call(ticket, **inside) == 410
    assert await session_call(worker, "health", **claim) == (200, {"ok": False})
    assert (await session_call(worker, "end", **claim))[0] == 400
    assert (await control_plane.deletion_of(ticket))["status"] == "Success"
    await until(lambda: control_plane.total("cur_perf") == 270)
    assert (control_plane.last["cur_load"], len(control_plane.deletions)) == (0, 1)


async def test_a_session_needs_a_ticket_sane_terms_and_room(make_worker, control_plane):
    worker = await make_worker(MAX_SESSIONS=1).start()

    async def create(ticket=None, **terms):
        made = await session_call(
            worker, "create", auth_data=ticket or worker.ticket(), payload=terms
        )
        return made[0]

    assert await create(worker.ticket() | {"signature": "AAAA"}) == 401
    for route in (
        "http://127.0.0.1:1/",
        "//127.0.0.1:1/",
        "/a HTTP/1.1\r\nX: y",
        "/a\n",
        5,
        "/v1/load_lora_adapter",
    ):
        assert await create(on_close_route=route) == 422
    assert [await create(lifetime=value) for value in (-1, "long", 1e300)] == [422] * 3
    assert await create(on_close_payload=json.loads("[" * 101 + "]" * 101)) == 422
    assert await create(worker.ticket(cost=1e300)) == 201
    assert await create(refused := worker.ticket()) == 429
    assert (await control_plane.deletion_of(refused))["status"] == "Rejected"
    await until(lambda: control_plane.last["cur_load"] == 1e7)


async def test_a_session_expires_but_not_under_a_running_request(worker, engine, control_plane):
    busy, idle = worker.ticket(), worker.ticket()
    claim = await open_session(worker, busy, lifetime=1)
    call = worker.call_in_background(busy, session_id=claim["session_id"], hold="work")
    await open_session(worker, idle, lifetime=3)

    await control_plane.deletion_of(idle)
    assert await session_call(worker, "health", **claim) == (200, {"ok": True})
    engine.release("work")

    assert await call == 200
    assert (await control_plane.deletion_of(busy))["status"] == "Success"


@pytest.mark.processes
@pytest.mark.core
@pytest.mark.parametrize("how", ["kill", "terminate"])
async def test_sessions_and_used_tickets_survive_a_proxy_restart(worker, control_plane, how):
    used, ticket = worker.ticket(full=True), worker.ticket(full=True, cost=250)
    assert await worker.call(used) == 200
    claim = await open_session(worker, ticket)
    await until(lambda: control_plane.last["cur_load"] == 250)

    await worker.restart_proxy(how)

    assert await worker.call(used) == 401
    assert await worker.call(ticket, session_id=claim["session_id"]) == 200
    assert control_plane.last["cur_load"] == 250
    assert (await session_call(worker, "end", **claim))[0] == 200
    assert (await control_plane.deletion_of(ticket))["status"] == "Success"
    await until(lambda: control_plane.last["cur_load"] == 0)
    assert control_plane.total("new_load") == 270


@pytest.mark.processes
async def test_a_worker_that_stops_settles_its_sessions_for_good(worker, control_plane):
    claim = await open_session(worker, ticket := worker.ticket())

    worker.process.terminate()
    await until(lambda: worker.process.poll() == 0)

    assert (await control_plane.deletion_of(ticket))["status"] == "Success"
    assert control_plane.last["cur_load"] == 0
    await worker.start()
    assert await session_call(worker, "health", **claim) == (200, {"ok": False})


@pytest.mark.processes
async def test_sessions_end_with_a_boot_that_was_killed(worker, control_plane):
    claim = await open_session(worker, ticket := worker.ticket(), lifetime=3600)
    await until(lambda: control_plane.last["cur_load"])

    worker.kill()
    await worker.start()

    await control_plane.deletion_of(ticket)
    await until(lambda: control_plane.last["cur_load"] == 0)
    assert await session_call(worker, "health", **claim) == (200, {"ok": False})


@pytest.mark.processes
@pytest.mark.parametrize("how", ["stopped", "killed", "killed, with Redis's data lost"])
async def test_sessions_that_end_with_their_worker_make_their_calls_once(
    make_worker, engine, control_plane, how
):
    worker = await make_worker(JOB_ALLOWED_HOSTS=HOST, ENGINE_API_KEY="engine-key").start()
    webhooks = worker.directory / "session-calls.v1"
    async with Receiver() as receiver:
        claims = [
            await open_session(worker, worker.ticket(), lifetime=3600, on_close_route=route)
            for route in (receiver.url, "/v1/completions")
        ]
        await until(lambda: control_plane.last["cur_load"])
        await until(lambda: len(list(webhooks.glob("open/*.json"))) == 2)

        if how == "stopped":
            worker.process.terminate()
            await until(lambda: worker.process.poll() == 0)
            assert (len(receiver.tries), len(engine.calls)) == (1, 1)
        worker.kill()
        if "lost" in how:
            shutil.rmtree(worker.directory / "appendonlydir")
        await worker.start()

        async def have_ended():
            answers = [await session_call(worker, "health", **claim) for claim in claims]
            return answers == [(200, {"ok": False})] * 2

        await until(have_ended)
        worker.process.terminate()  # which makes any call that is still owed
        await until(lambda: worker.process.poll() == 0)

    said = [*receiver.hooks(), *(call.payload for call in engine.calls)]
    assert said == [{"session_id": claim["session_id"]} for claim in claims]
    assert "authorization" not in receiver.taken[0].headers
    assert engine.calls[0].headers["Authorization"] == "Bearer engine-key"
    assert not list(webhooks.glob("*/*"))


@pytest.mark.processes
async def test_what_the_pyworker_takes_for_a_session_is_taken(make_worker, engine, control_plane):
    worker = await make_worker(MAX_SESSIONS=0).start()
    odd = {"p": float("inf"), "text": "\ud83d"}
    terms = {"on_close_route": f"{engine.url}/v1/completions", "on_close_payload": odd}
    claims = [await open_session(worker, worker.ticket(cost=None), **terms) for _ in range(11)]
    await open_session(worker, brief := worker.ticket(), lifetime=0)
    await control_plane.deletion_of(brief)
    await until(lambda: control_plane.last["cur_load"] == 1100)
    await worker.restart_proxy()

    assert (await session_call(worker, "end", **claims[0], result="x" * 100_000))[0] == 200
    assert engine.calls[-1].payload == {"session_id": claims[0]["session_id"]} | odd


@pytest.mark.processes
async def test_a_killed_workers_session_makes_its_call_while_a_hosted_file_still_loads(
    make_worker, engine, control_plane
):
    code = """
        import time
        while os.path.exists("slow"):
            time.sleep(0.05)
        worker_of(HandlerConfig("/v1/completions", benchmark_config=SAMPLE)).run()
    """
    worker = await hosting(make_worker(ON_CLOSE_ROUTES="v1/completions"), code).start()
    await open_session(worker, worker.ticket(), lifetime=3600, on_close_route="/v1/completions")
    await until(lambda: control_plane.last["cur_load"])
    await until(lambda: list(worker.directory.glob("session-calls.v1/open/*.json")))

    worker.kill()
    (worker.directory / "slow").touch()
    worker.spawn()

    await until(lambda: engine.calls)
    assert list(engine.calls[0].payload) == ["session_id"]


@pytest.mark.processes
async def test_a_call_that_cannot_be_made_holds_up_no_other(worker, engine):
    for route in ("/v1/completions?" + "a" * 9000, "/v1/completions"):
        await open_session(worker, worker.ticket(), on_close_route=route, lifetime=3600)
    await until(lambda: len([*worker.directory.glob("session-calls.v1/open/*.json")]) == 2)

    worker.kill()
    await worker.start()

    await until(lambda: engine.calls and not [*worker.directory.glob("session-calls.v1/*/*")], 10)
    assert "Traceback" not in worker.output()
