import asyncio
from types import SimpleNamespace

import pytest

from tests.support.simulated_engine import run_virtually
from workergate_bencher.measure.load_generator import now
from workergate_proxy.tickets import auth_failures
from workergate_proxy.tickets.auth_failures import AuthFailureLimiter

CHECK_S = 0.001


@pytest.fixture(autouse=True)
def _virtual_time(monkeypatch):
    monkeypatch.setattr(auth_failures, "time", SimpleNamespace(monotonic=now))


def test_senders_that_await_their_answers_get_a_ninth_of_the_time_and_block_no_address():
    async def flood():
        limiter = AuthFailureLimiter()
        await asyncio.gather(*(limiter.delay_reply("a", CHECK_S) for _ in range(200)))
        return now(), limiter.is_blocked("a")

    assert run_virtually(flood()) == (pytest.approx(9 * 200 * CHECK_S), False)


def test_a_sender_that_leaves_has_its_own_address_blocked_instead():
    async def leave():
        limiter = AuthFailureLimiter()
        holds = [asyncio.ensure_future(limiter.delay_reply("a", CHECK_S)) for _ in range(10)]
        await asyncio.sleep(0)
        for hold in holds:
            hold.cancel()
        await asyncio.sleep(89 * CHECK_S)
        meanwhile = limiter.is_blocked("a"), limiter.is_blocked("b")
        await asyncio.sleep(2 * CHECK_S)
        return meanwhile, limiter.is_blocked("a")

    assert run_virtually(leave()) == ((True, False), False)
