import asyncio
import threading

from tests.support.waiting import until
from workergate_proxy.backends import hook_threads
from workergate_proxy.backends.hook_threads import HookThreads


async def test_a_parse_that_hangs_is_counted_and_delays_the_next_only_for_a_while(monkeypatch):
    monkeypatch.setattr(hook_threads, "_MAX_PARSE_S", 0.05)
    monkeypatch.setattr(hook_threads, "HUNG_AFTER_S", 0)
    hooks, released = HookThreads(), threading.Event()

    async def parse(call):
        async with hooks.one_at_a_time():
            return await hooks.run(call)

    hung, following = (asyncio.create_task(parse(call)) for call in (released.wait, lambda: 7))

    assert await following == 7
    assert (hung.done(), hooks.hung()) == (False, 1)
    released.set()
    await until(lambda: hung.done() and not hooks.hung())


async def test_parses_take_turns_also_when_a_waiting_client_leaves():
    hooks, inside, done = HookThreads(), [], asyncio.Event()

    async def parse(number):
        async with hooks.one_at_a_time():
            inside.append(number)
            await done.wait()

    parses = [asyncio.create_task(parse(number)) for number in range(3)]
    await asyncio.sleep(0)
    parses[1].cancel()
    for _ in range(10):
        await asyncio.sleep(0)
    assert inside == [0]

    done.set()
    await asyncio.wait(parses)
    assert inside == [0, 2]
