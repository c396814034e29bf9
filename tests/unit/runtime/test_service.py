import asyncio
import contextlib
import gc

from workergate.runtime.service import run_until_first_ends


async def swallow_cancels(count, ended):
    for _ in range(count):
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.Future()
    ended.set()


async def test_a_nested_task_that_swallows_cancels_does_not_outlive_the_service():
    ended = asyncio.Event()

    await run_until_first_ends(asyncio.sleep(0.01), run_until_first_ends(swallow_cancels(2, ended)))

    assert ended.is_set()


async def test_a_cancel_that_comes_while_the_rest_are_ending_is_not_lost():
    first, second = asyncio.Event(), asyncio.Event()
    service = asyncio.create_task(
        run_until_first_ends(
            asyncio.sleep(0), swallow_cancels(1, first), swallow_cancels(2, second)
        )
    )
    await first.wait()

    service.cancel()
    await asyncio.wait([service])

    assert (service.cancelled(), second.is_set()) == (True, True)


async def test_a_fault_during_the_stop_is_logged(caplog):
    async def fail_to_clean_up():
        try:
            await asyncio.Future()
        finally:
            raise OSError("no room")

    await run_until_first_ends(asyncio.sleep(0), fail_to_clean_up())
    await asyncio.sleep(0)
    gc.collect()

    assert "no room" in caplog.text
