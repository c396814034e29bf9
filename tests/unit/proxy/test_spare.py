import asyncio
from types import SimpleNamespace

import pytest

from workergate.bus.signals import EngineMetrics
from workergate.http.errors import Cause, HttpError
from workergate.profiles.schema import Route
from workergate.vast.extensions import SpareTerms
from workergate_proxy.admission import spare
from workergate_proxy.admission.queue import Queues, RequestQueue
from workergate_proxy.metering.concurrency import ConcurrencyEstimator


class Engine:
    """A queue whose requests hold their slots until they are cancelled."""

    def __init__(self, slots):
        self.queue, self.running, self.tasks = RequestQueue(slots), [], {}

    async def start(self, *names, **terms):
        for name in names:
            self.tasks[name] = asyncio.create_task(self._hold(name, terms))
            await self._settle()

    async def end(self, name):
        self.tasks[name].cancel()
        await self._settle()

    async def _hold(self, name, terms):
        if terms:
            request = spare.SpareRequest(SpareTerms(**terms), lambda: name == "replying")
            release = await self.queue.acquire_spare(request)
        else:
            release = await self.queue.acquire()
        self.running.append(name)
        try:
            await asyncio.Future()
        finally:
            self.running.remove(name)
            release()

    async def _settle(self):
        for _ in range(10):
            await asyncio.sleep(0)


async def test_a_live_request_stops_the_youngest_that_can_be_stopped():
    engine = Engine(3)
    await engine.start("old", "young", "replying", "next", stoppable=True)

    await engine.start("live")
    assert engine.running == ["old", "replying", "live"]

    await engine.end("live")
    assert (engine.running, engine.queue.at_engine) == (["old", "replying", "next"], 3)


async def test_what_cannot_be_stopped_leaves_room_for_the_latest_peak():
    engine = Engine(4)
    await engine.start(*"abcde", stoppable=False)
    assert engine.running == ["a", "b", "c"]

    await engine.start("live", "second")
    await engine.end("a")
    assert engine.running == ["b", "c", "live", "second"]

    for name in ("live", "second", "b"):
        await engine.end(name)
    assert engine.running == ["c", "d"]


async def test_a_peak_from_before_the_batch_counts_too():
    engine = Engine(4)
    await engine.start(*"xyz")
    for name in "xyz":
        await engine.end(name)

    await engine.start(*"abc", stoppable=False)

    assert engine.running == ["a"]


@pytest.mark.parametrize(("quiet_s", "started"), [(1, "a"), (59, "a"), (121, "abc")])
async def test_a_peak_ages_from_the_end_of_its_requests(monkeypatch, quiet_s, started):
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    monkeypatch.setattr(spare, "time", clock)
    engine = Engine(4)

    def let_pass(seconds):
        for _ in range(seconds):
            clock.now += 1
            engine.queue.set_spare_slots(spare.EngineSlots())

    await engine.start(*"xyz")
    let_pass(175)
    for name in "xyz":
        await engine.end(name)
    let_pass(quiet_s)
    await engine.start(*"abc", stoppable=False)

    assert engine.running == list(started)


@pytest.mark.parametrize(("stoppable", "started"), [(True, "abcdef"), (False, "abc")])
async def test_only_what_can_be_stopped_tries_slots_that_are_not_proven(stoppable, started):
    engine, queues = Engine(None), Queues(None, dict)
    queues.set_spare_slots(spare.EngineSlots(estimated=6, proven=4))
    engine.queue = queues.for_route(Route())

    await engine.start(*"abcdefg", stoppable=stoppable)

    assert engine.running == list(started)


async def test_lines_leave_room_on_a_parallel_route_too():
    engine, queues = Engine(None), Queues(None, dict)
    queues.set_spare_slots(spare.EngineSlots(4, 4))
    engine.queue = queues.for_route(Route(parallel=True))

    await engine.start(*"abcde", stoppable=False)
    await engine.start("live", "second")

    assert engine.running == ["a", "b", "c", "live", "second"]


async def test_only_a_line_that_is_due_gets_the_one_slot_between_live_requests(monkeypatch):
    monkeypatch.setattr(spare, "_LONGEST_WAIT_S", 0.05)
    engine = Engine(1)
    await engine.start("live")
    await engine.start("early", stoppable=False)
    await engine.end("live")
    with pytest.raises(HttpError) as refusal:
        await engine.tasks["early"]
    await engine.start("due", due=True)

    assert (refusal.value.cause, engine.running) == (Cause.NO_SPARE_TIME, ["due"])


def test_an_estimate_past_what_the_engine_has_run_is_not_proven():
    estimator = ConcurrencyEstimator(None)
    for now, waiting in enumerate((3, 3, 0, 0)):
        estimator.on_metrics(EngineMetrics(running=4, waiting=waiting), 4 + waiting, now)

    estimated, proven = estimator.for_spare_work(4)

    assert estimated > proven == 4


def test_the_terms_survive_their_header():
    for terms in (SpareTerms(), SpareTerms(stoppable=True, load=True), SpareTerms(due=True)):
        value = terms.header_line().decode().partition(":")[2].strip()
        assert value
        assert SpareTerms.from_header(value) == terms
