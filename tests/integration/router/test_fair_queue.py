"""Requests wait in the gateway for a slot, and teams take turns. Workers are stand-ins."""

import asyncio

import pytest

from tests.support.router import Held, answers, serving, write_teams
from tests.support.waiting import until

CHAT = "/v1/chat/completions"


def with_slots(count, model="a", **route):
    return serving(model, concurrency=count, each_route={"max_wait_s": 60} | route)


@pytest.fixture
async def router(start_router, state_dir):
    write_teams(state_dir)
    return await start_router()


async def send(router, team, count, **payload):
    """Start requests one after another, all of which wait."""
    calls, before = [], (await router.metrics())["waiting_requests",]
    for number in range(1, count + 1):
        calls.append(asyncio.create_task(router.chat_as(team, n=f"{team} {number}", **payload)))
        await router.until_waiting(before + number)
    return calls


async def fill(router, held, count=1):
    calls = [asyncio.create_task(router.chat_as("red")) for _ in range(count)]
    await until(lambda: len(held.seen) == count)
    return calls


async def test_another_team_goes_before_a_flood_that_keeps_its_order(router, join):
    await join(*[held := Held()] * 99, serves=with_slots(1))
    calls = await fill(router, held) + await send(router, "red", 3) + await send(router, "blue", 1)

    held.finish(5)

    assert [status for status, _ in await asyncio.gather(*calls)] == [200] * 5
    assert held.seen[1:] == ["blue 1", "red 1", "red 2", "red 3"]


async def test_a_team_with_nothing_running_reaches_a_worker_that_gives_out_the_turns(router, join):
    await join(*[held := Held()] * 99, serves=with_slots(1) | {"decides_turns": True})
    calls = await fill(router, held, 2) + await send(router, "red", 1)

    calls.append(asyncio.create_task(router.chat_as("blue", n="blue")))
    await until(lambda: "blue" in held.seen)
    calls += await send(router, "blue", 1)

    assert len(held.seen) == 3
    held.finish(5)
    await asyncio.gather(*calls)


async def test_a_new_worker_takes_over_the_backlog(router, join):
    await join(*[first := Held()] * 99, serves=with_slots(2))
    stuck, waiting = await fill(router, first, 2), await send(router, "red", 10)

    late = await join(serves=with_slots(2))

    await asyncio.gather(*waiting)
    assert (len(first.seen), len(late.bodies)) == (2, 10)
    first.finish(2)
    await asyncio.gather(*stuck)


async def test_several_answers_take_several_slots(router, join):
    await join(*[held := Held()] * 2, serves=with_slots(4, copies=["n"]))
    wide = asyncio.create_task(router.chat(n=4))
    await until(lambda: held.seen)

    waiting = await send(router, "blue", 1)

    held.finish(2)
    await asyncio.gather(wide, *waiting)


async def test_a_full_worker_holds_up_no_other_model_or_free_route(router, join):
    serves = with_slots(1)
    serves["routes"].append({"path": "/tokenize", "takes_slot": False})
    await join(held := Held(), serves=serves)
    await join(serves=with_slots(1, "b"))
    running = asyncio.create_task(router.chat(model="a"))
    await until(lambda: held.seen)
    waiting = await send(router, "red", 1, model="a")

    assert (await router.chat_as("red", model="b"))[0] == 200
    assert (await router.call("/tokenize", {}))[0] == 200

    held.finish()
    await asyncio.gather(running, *waiting)


async def test_a_request_waits_for_a_slot_as_long_as_it_could_at_the_worker(start_router, join):
    router = await start_router(GATEWAY_RETRY_SECONDS=0)
    serves = with_slots(1)
    serves["routes"][1]["max_wait_s"] = 1.2
    worker = await join(held := Held(), to=router, serves=serves)
    running = asyncio.create_task(router.chat())
    await until(lambda: held.seen)
    patient = asyncio.create_task(router.chat())

    status, reply = await router.call(serves["routes"][1]["path"], {})

    assert (status, "waited too long" in reply["error"]["message"]) == (429, True)
    assert (patient.done(), len(worker.bodies)) == (False, 1)
    held.finish()
    assert [status for status, _ in await asyncio.gather(running, patient)] == [200, 200]


async def test_the_long_wait_ends_when_the_workers_are_lost(start_router, join):
    router = await start_router(GATEWAY_RETRY_SECONDS=0)
    worker = await join(held := Held(), to=router, serves=with_slots(1))
    running = asyncio.create_task(router.chat())
    await until(lambda: held.seen)
    waiting = asyncio.create_task(router.chat())
    await router.until_waiting(1)

    await router.report(worker.url, serves=with_slots(1), max_perf=0, error_msg="out of memory")

    assert (await asyncio.wait_for(waiting, 10))[0] == 503
    running.cancel()


async def test_a_stopping_router_drops_no_waiting_request(start_router, join):
    router = await start_router(DRAIN_SECONDS=30)
    await join(*[held := Held()] * 2, to=router, serves=with_slots(1))
    calls = [asyncio.create_task(router.chat()) for _ in range(2)]
    await router.until_waiting(1)

    stopping = asyncio.create_task(router.__aexit__())
    await until(lambda: len(held.seen) == 2)
    held.finish(2)

    assert [status for status, _ in await asyncio.gather(*calls)] == [200, 200]
    await stopping


async def test_a_flood_leaves_memory_for_other_teams(start_router, state_dir, join):
    write_teams(state_dir)
    router, text = await start_router(MAX_BODY_MB=1, MAX_BUFFERED_MB=2), "x" * 200_000
    calls = await send(router, "red", 2, text=text)

    status, reply = await router.chat_as("red", text=text)
    calls += await send(router, "blue", 1, text=text)

    assert (status, "no room for more" in reply["error"]["message"]) == (429, True)
    await join(to=router)
    assert [status for status, _ in await asyncio.gather(*calls)] == [200] * 3


async def test_a_generous_token_limit_counts_as_the_usual_answer(router, join):
    rates = {"token_rates": {"per_byte": 0, "per_answer": 100}}
    worker = await join(*[answers(200)] * 2, serves=serving("a", **rates))

    for limit in (128_000, 7):
        await router.chat(max_tokens=limit)

    assert [each["auth_data"]["cost"] for each in worker.envelopes()] == [100, 7]
