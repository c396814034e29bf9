import asyncio
import contextlib

import pytest

from workergate_proxy.tickets import forgeries
from workergate_proxy.tickets.forgeries import ForgeryBrake

CHECK_S = 0.001


class Clock:
    """Stands in for `time`, and for sleeping."""

    now = 0.0

    def monotonic(self):
        return self.now

    thread_time = monotonic

    async def sleep(self, seconds):
        self.now += seconds


@pytest.mark.parametrize(("forged", "busy_share"), [(True, 0.1), (False, 1)])
async def test_failed_checks_get_a_tenth_of_the_time_and_valid_ones_all(
    monkeypatch, forged, busy_share
):
    clock, brake = Clock(), ForgeryBrake()
    monkeypatch.setattr(forgeries, "time", clock)
    monkeypatch.setattr(asyncio, "sleep", clock.sleep)

    async def check():
        with contextlib.suppress(ValueError):
            async with brake.turn():
                clock.now += CHECK_S
                if forged:
                    raise ValueError

    await asyncio.gather(*(check() for _ in range(200)))

    assert 200 * CHECK_S / clock.now == pytest.approx(busy_share, rel=0.01)
