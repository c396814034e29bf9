import pytest

from workergate_router.fleet.demand import WINDOW_S, Demand


def steady(work_s, requests, seconds):
    demand = Demand(now=0)
    for now in range(1, seconds + 1):
        demand.record_work("m", work_s, requests, now)
    return demand


@pytest.mark.parametrize("seconds", [15, 60, 5000])
def test_steady_work_counts_the_same_however_long_the_router_has_run(seconds):
    assert steady(2.5, 5, seconds).busy_workers("m", 0, [], seconds) == pytest.approx(2.5)


def test_waiting_and_unserved_requests_count_as_the_usual_one_does():
    demand = steady(1, 2, 100)
    demand.record_unserved("m", 100, requests=40)

    assert demand.busy_workers("m", 20, [], 100) == pytest.approx(1 + 60 * 0.5 / WINDOW_S)
    assert demand.busy_workers("other", 20, [], 100) == 0


def test_demand_ends_a_minute_after_its_traffic_but_queued_work_keeps_its_worker():
    demand, later = steady(3, 1, 100), 100 + WINDOW_S

    assert (demand.wanted_models(later - 1), demand.wanted_models(later)) == ({"m"}, set())
    assert demand.busy_workers("m", 0, [0, 0], later) == 0
    assert demand.busy_workers("m", 0, [3600, 30], later) == 1.5
