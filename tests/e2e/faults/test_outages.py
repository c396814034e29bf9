"""Each container killed, paused and cut off from the network, under traffic."""

import pytest

from tests.e2e.faults.traffic import CUT, OPEN

pytestmark = pytest.mark.docker
any_fault = pytest.mark.parametrize("fault", ["killed", "paused", "disconnected"])


@any_fault
@pytest.mark.parametrize("service", ["reporter", "bencher", "redis"])
async def test_every_request_is_served_and_settled_without(bundle, traffic, service, fault):
    stream = await traffic.open_stream()

    async with bundle.without(service, fault):
        await traffic.until_answered(200, 70)  # outlasts the services' timeout for Redis
    await bundle.until_ready()
    await traffic.release(stream)

    await traffic.assert_exact_books(repeats=service != "bencher")
    assert set(traffic.results.values()) == {200}


@any_fault
async def test_the_requests_of_a_silent_proxy_are_closed_as_errors(bundle, traffic, fault):
    stream = await traffic.open_stream()
    safe = await traffic.checkpoint()

    async with bundle.without("proxy", fault):
        caught = traffic.results.keys() - safe - {stream}
        await bundle.until_reported(
            lambda status: status["cur_load"] == status["max_perf"] == 0, "the load is given up"
        )
    await traffic.until_served()
    await traffic.release(stream)

    lost = caught | traffic.refused_by_a_new_proxy() if fault == "killed" else ()
    await traffic.assert_exact_books(given_up={stream, *caught}, lost=lost)
    # Docker may close the client's connection just before it takes the network away.
    endings = [["Error"], ["Cancelled"]] if fault == "disconnected" else [["Error"]]
    assert (await traffic.settlements())[stream] in endings


@any_fault
async def test_an_engine_that_is_away_is_reported_until_it_is_back(bundle, traffic, fault):
    stream = await traffic.open_stream()

    async with bundle.without("engine", fault):
        await bundle.until_reported(
            lambda status: status["error_msg"] and not status["max_perf"], "the engine has failed"
        )
        assert traffic.results[stream] == (CUT if fault == "killed" else OPEN)
    await bundle.until_ready()
    await traffic.until_served()
    await traffic.release(stream)

    await traffic.assert_exact_books()
    assert (await traffic.settlements())[stream] == ["Error" if fault == "killed" else "Success"]
