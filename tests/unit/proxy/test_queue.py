import asyncio
import time

import pytest

from workergate_proxy.admission.queue import RequestQueue


async def full_queue(waiting):
    queue = RequestQueue(max_concurrency=1)
    release = await queue.acquire()
    return queue, release, await started(*(queue.acquire() for _ in range(waiting)))


async def started(*calls):
    tasks = [asyncio.create_task(call) for call in calls]
    await asyncio.sleep(0)
    return tasks


async def test_a_newcomer_cannot_take_a_slot_that_is_being_handed_on():
    queue, release, (first,) = await full_queue(1)

    release()
    (newcomer,) = await started(queue.acquire())

    await first
    assert (newcomer.done(), queue.waiting) == (False, 1)
    newcomer.cancel()


@pytest.mark.parametrize("leaves_first", [True, False])
async def test_a_client_that_leaves_as_it_gets_a_slot_passes_it_on(leaves_first):
    queue, release, (leaving, staying) = await full_queue(2)

    for step in (leaving.cancel, release)[:: 1 if leaves_first else -1]:
        step()

    (await asyncio.wait_for(staying, 5))()
    assert (queue.at_engine, queue.waiting) == (0, 0)


@pytest.mark.parametrize(("shares", "at_engine"), [({"red": 1, "blue": 1}, 2), ({}, 5)])
async def test_only_several_teams_are_kept_out_of_the_engines_own_queue(shares, at_engine):
    queue = RequestQueue(None, lambda: shares)
    queue.set_engine_slots(2)

    requests = await started(*(queue.acquire("red") for _ in range(5)))
    assert queue.at_engine == at_engine
    await asyncio.wait_for(queue.acquire(is_probe=True), 5)

    queue.set_engine_slots(None)
    await asyncio.wait_for(asyncio.gather(*requests), 5)


async def test_a_team_that_is_alone_is_served_oldest_first():
    queue, release, (ticket,) = await full_queue(1)
    (gateway,) = await started(queue.acquire("red", from_gateway=True))

    release()

    (await asyncio.wait_for(ticket, 1))()
    await gateway


async def test_a_job_joins_at_the_position_that_its_arrival_gives_it():
    queue, release, (earlier,) = await full_queue(1)
    arrived_at = time.monotonic()
    later, job = await started(queue.acquire(), queue.acquire(since=arrived_at))
    assert queue.waiting_before(arrived_at) == 1

    for next_one in (earlier, job, later):
        release()
        release = await asyncio.wait_for(next_one, 5)


async def test_requests_without_a_team_take_turns_as_one_more_team():
    queue = RequestQueue(None, lambda: {"red": 1, "blue": 1})
    queue.set_engine_slots(2)
    *flood, red = await started(*(queue.acquire() for _ in range(5)), queue.acquire("red"))

    flood[0].result()()

    await asyncio.wait_for(red, 1)
    for each in flood:
        each.cancel()
