import asyncio
import time

import pytest

from workergate_proxy.admission.queue import RequestQueue


async def full_queue(waiting):
    turns = RequestQueue(max_concurrency=1)
    await turns.acquire()
    waiters = [asyncio.create_task(turns.acquire()) for _ in range(waiting)]
    await asyncio.sleep(0)
    return turns, waiters


async def test_a_newcomer_cannot_take_a_slot_that_is_being_handed_on():
    turns, (first, second) = await full_queue(2)

    turns.release()

    assert not turns.try_acquire()
    await first
    assert (second.done(), turns.waiting) == (False, 1)
    second.cancel()


@pytest.mark.parametrize("leaves_first", [True, False])
async def test_a_client_that_leaves_as_it_gets_a_slot_passes_it_on(leaves_first):
    turns, (leaving, staying) = await full_queue(2)

    for step in (leaving.cancel, turns.release)[:: 1 if leaves_first else -1]:
        step()

    await asyncio.wait_for(staying, 5)
    turns.release()
    assert (turns.at_engine, turns.waiting) == (0, 0)


async def test_a_job_joins_at_the_position_that_its_arrival_gives_it():
    turns, (earlier,) = await full_queue(1)
    arrived_at = time.monotonic()
    later = asyncio.create_task(turns.wait())
    job = asyncio.create_task(turns.wait(arrived_at))
    await asyncio.sleep(0)
    assert turns.waiting_before(arrived_at) == 1

    for next_one in (earlier, job, later):
        turns.release()
        await asyncio.wait_for(next_one, 5)
