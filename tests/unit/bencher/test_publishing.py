"""These tests check what the bencher publishes when its own network is cut and probes fail."""

import asyncio
from types import SimpleNamespace

import pytest

from workergate.bus.signals import Phase
from workergate.profiles.schema import Health, Profile
from workergate.settings import read_settings
from workergate_bencher import state as state_module
from workergate_bencher.engine.probe import Probe, ProbeStatus
from workergate_bencher.measure.report import Report


async def phases_published(monkeypatch, engine, redis):
    """Play one character a second, where `+` is reachable. Return `!` for failed, `.` for ready."""
    clock, published = SimpleNamespace(now=0), []

    def probe(passes):
        state.lifecycle.on_probe(
            Probe(ProbeStatus.PASSED if passes else ProbeStatus.FAILED), clock.now
        )

    async def publish(signal):
        reachable = redis[clock.now] == "+"
        published.append({Phase.READY: ".", Phase.FAILED: "!"}[signal.phase] if reachable else " ")
        return reachable

    async def next_second(*_):
        clock.now += 1
        if clock.now == len(engine):
            raise asyncio.CancelledError
        probe(engine[clock.now] == "+")

    fake_time = SimpleNamespace(monotonic=lambda: clock.now, time=lambda: clock.now)
    monkeypatch.setattr(state_module, "time", fake_time)
    monkeypatch.setattr(state_module, "wait_for_event", next_second)
    profile = Profile(engine_url="http://engine", health=Health(route="/health"))
    state = state_module.State(read_settings({}), profile, Report(score=1))
    probe(passes=True)
    with pytest.raises(asyncio.CancelledError):
        await state.publish_forever(SimpleNamespace(publish=publish))
    return "".join(published)


STORIES = {
    "no cut": ("+------+++", "++++++++++", "...!!!!..."),
    "the cut was ours": ("+------+++", "+----+++++", ".    ....."),
    "the probes failed at once": ("+--------+", "+++----+++", "...    ..."),
    "the engine is away too": ("+---------", "+----+++++", ".    ....!"),
    "Redis comes and goes": ("+----------", "++-++-++-++", ".. .. .. !!"),
    "it had failed before": ("+---------", "++++---+++", "...!   !!!"),
}


@pytest.mark.parametrize(("engine", "redis", "published"), STORIES.values(), ids=STORIES)
async def test_failed_probes_count_once_redis_has_been_back(monkeypatch, engine, redis, published):
    assert await phases_published(monkeypatch, engine, redis) == published
