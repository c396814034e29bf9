"""Each container is cut off from the network, under traffic.

tests/integration/faults kills and freezes the same services, which needs no container.
"""

import pytest

from tests.e2e.faults.traffic import OPEN

pytestmark = pytest.mark.docker


@pytest.mark.parametrize("service", ["reporter", "bencher", "redis"])
async def test_every_request_is_served_and_settled_without(bundle, traffic, service):
    stream = await traffic.open_stream()

    async with bundle.without(service, "disconnected"):
        await traffic.until_answered(200, 70)  # outlasts the services' timeout for Redis
    await bundle.until_ready()
    await traffic.release(stream)

    await traffic.assert_exact_books(repeats=service != "bencher")
    assert set(traffic.results.values()) == {200}


async def test_the_requests_of_a_silent_proxy_are_closed_as_errors(bundle, traffic):
    stream = await traffic.open_stream()
    safe = await traffic.checkpoint()

    async with bundle.without("proxy", "disconnected"):
        caught = traffic.results.keys() - safe - {stream}
        await bundle.until_reported(
            lambda status: status["cur_load"] == status["max_perf"] == 0, "the load is given up"
        )
    await traffic.until_served()
    await traffic.release(stream)

    await traffic.assert_exact_books(given_up={stream, *caught})
    # Docker may close the client's connection just before it takes the network away.
    assert (await traffic.settlements())[stream] in (["Error"], ["Cancelled"])


async def test_an_engine_that_is_away_is_reported_until_it_is_back(bundle, traffic):
    stream = await traffic.open_stream()

    async with bundle.without("engine", "disconnected"):
        await bundle.until_reported(
            lambda status: status["error_msg"] and not status["max_perf"], "the engine has failed"
        )
        assert traffic.results[stream] == OPEN
    await bundle.until_ready()
    await traffic.until_served()
    await traffic.release(stream)

    await traffic.assert_exact_books()
    assert (await traffic.settlements())[stream] == ["Success"]
