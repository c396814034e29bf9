"""Waiting for a busy fleet, and ejecting a worker that does not answer. Workers are stand-ins."""

import asyncio
import time

import pytest
from aiohttp import web

from tests.support.router import StandInWorker, answers, serving
from tests.support.waiting import until
from workergate.vast.extensions import WILL_RETRY_HEADER

BUSY = {"error": "too busy", "cause": "queue_time"}


class OneAtATime:
    def __init__(self):
        self.served, self.is_busy, self.may_end = [], False, asyncio.Event()

    async def __call__(self, request):
        if self.is_busy:
            return web.json_response(BUSY, status=429, headers={"Retry-After": "30"})
        self.is_busy = True
        self.served.append((await request.json())["payload"]["n"])
        await self.may_end.wait()
        self.is_busy = False
        return web.json_response({})


async def test_fifty_requests_are_served_in_order_with_about_one_call_each(router, join):
    handler, calls = OneAtATime(), []
    worker = await join(*[handler] * 1000)
    for number in range(50):
        calls.append(asyncio.create_task(router.chat(n=number)))
        await (router.until_waiting(number) if number else until(lambda: handler.served))

    handler.may_end.set()

    assert [status for status, _ in await asyncio.gather(*calls)] == [200] * 50
    assert handler.served == list(range(50))
    assert len(worker.bodies) == 51


async def test_nobody_calls_a_worker_before_its_retry_after(router, join):
    called_at = []

    async def notes_the_time(request):
        called_at.append(time.monotonic())
        return await answers(200 if called_at[1:] else 429, BUSY, {"Retry-After": "1"})(request)

    await join(*[notes_the_time] * 3)
    first = asyncio.create_task(router.chat())
    await router.until_waiting(1)
    await asyncio.gather(first, router.chat())

    assert min(called_at[1:]) - called_at[0] >= 1


async def test_only_the_final_attempt_may_be_reported_as_rejected(start_router, join):
    router = await start_router(GATEWAY_RETRY_SECONDS=1)
    worker = await join(*[answers(429, BUSY)] * 20, to=router)

    assert (await router.chat())[0] == 429

    marked = [WILL_RETRY_HEADER in headers for headers in worker.headers]
    assert marked == [True] * max(len(marked) - 1, 1) + [False]


@pytest.mark.parametrize(
    ("status", "marked"),
    [({"serves": serving("a")}, [True, False]), ({}, [True])],
    ids=["a worker of release ad80151", "Vast's PyWorker"],
)
async def test_a_worker_in_cooldown_gets_the_final_attempt_if_it_has_an_offer(
    start_router, status, marked
):
    router = await start_router(GATEWAY_RETRY_SECONDS=1)
    async with StandInWorker(*[answers(429, BUSY, {"Retry-After": "30"})] * 2) as worker:
        await router.report_pyworker(worker.url, **status)

        assert (await router.chat())[0] == 429

    assert [WILL_RETRY_HEADER in headers for headers in worker.headers] == marked


async def test_a_client_that_leaves_the_queue_never_reaches_a_worker(router, join):
    leaving = asyncio.create_task(router.chat(n=1))
    await router.until_waiting(1)
    leaving.cancel()
    await router.until_waiting(0)

    worker = await join()
    await router.chat(n=2)

    assert worker.payloads() == [{"n": 2}]


async def test_a_request_that_an_engine_keeps_refusing_lets_others_pass(router, join):
    async def refuses_one(request):
        return await answers(503 if (await request.json())["payload"] else 200)(request)

    long = OneAtATime()
    worker = await join(long, *[refuses_one] * 100)
    still_open = asyncio.create_task(router.chat(n=0))
    await until(lambda: long.served)
    refused = asyncio.create_task(router.chat(odd=True))
    await until(lambda: len(worker.bodies) > 1)

    assert (await router.chat())[0] == 200
    assert not refused.done()
    refused.cancel()
    still_open.cancel()


async def test_a_frozen_worker_is_ejected_and_taken_back(start_router, join):
    router = await start_router(PROXY_SILENCE_SECONDS=1)
    frozen, sound = await join(to=router), await join(to=router, cur_load=1e6)
    frozen.awake.clear()

    status, reply = await router.chat()
    assert (status, "not sent again" in reply["error"]["message"]) == (502, True)
    assert (await router.chat())[0] == 200
    assert (len(frozen.bodies), len(sound.bodies)) == (1, 1)

    frozen.awake.set()

    async def is_called_again():
        await router.chat()
        return len(frozen.bodies) > 1

    await until(is_called_again)


async def test_a_request_waits_for_a_worker_that_takes_no_connection_yet(router):
    worker = StandInWorker()
    await router.report(worker.url)
    waiting = asyncio.create_task(router.chat())
    await router.until_waiting(1)
    assert (await router.call("/health", headers={}))[1]["ready_workers"] == 0

    async with worker:
        assert (await waiting)[0] == 200


async def test_a_caller_is_not_given_what_the_engine_said_to_another(start_router, join):
    router = await start_router(GATEWAY_RETRY_SECONDS=0)
    async with StandInWorker(
        answers(503, {"error": "team a's file"}, {"Retry-After": "60"})
    ) as worker:
        # Our own worker would get the second request too, as its final attempt.
        await router.report_pyworker(worker.url)

        messages = [(await router.chat())[1]["error"]["message"] for _ in range(2)]

    assert messages == ["team a's file", "worker 1 refuses requests"]


async def test_a_route_that_the_first_worker_does_not_bring_is_a_404(start_router, join):
    router = await start_router(GATEWAY_RETRY_SECONDS=2)
    waiting = asyncio.create_task(router.call("/v1/moderations", {}))
    await router.until_waiting(1)
    await join(to=router)

    assert (await waiting)[0] == 404
