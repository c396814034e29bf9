import pytest

from workergate.bus.signals import EngineMetrics, Limits
from workergate.http.errors import Cause
from workergate_proxy.admission.rules import Admission


def verdict(admission, in_flight, load=None, workload=100, now=0, **limit):
    """Return the refusal's cause and Retry-After, on a worker with a score of 100."""
    load = 100 * in_flight if load is None else load
    refusal = admission.refusal(workload, in_flight, load, score=100, now=now, **limit)
    return refusal and (refusal.cause, int(refusal.headers["Retry-After"]))


def sampled(admission, at_engine=1, **readings):
    admission.on_metrics(EngineMetrics(**readings), at_engine, now=0)
    return admission


@pytest.mark.parametrize(
    ("load", "expected"),
    [(500, None), (501, (Cause.QUEUE_TIME, 1)), (2500, (Cause.QUEUE_TIME, 20))],
)
def test_a_backlog_is_refused_until_it_has_shrunk_to_the_limit(load, expected):
    assert verdict(Admission(), 1, load, max_queue_s=5) == expected


def test_an_idle_worker_always_admits():
    admission = sampled(Admission(target_waiting=0, kv_ceiling=0.1), waiting=99, kv_usage=1)
    admission.calibrate(Limits(load=1))

    assert verdict(admission, 0, workload=1e7, max_queue_s=0) is None


def test_the_calibrated_load_includes_the_new_request():
    admission = Admission()
    admission.calibrate(Limits(load=800))

    assert verdict(admission, 7) is None
    assert verdict(admission, 7, workload=400) == (Cause.LATENCY_TARGET, 3)


def test_requests_let_in_since_the_sample_count_as_waiting():
    admission = sampled(Admission(target_waiting=8), at_engine=10, waiting=6, running=4)

    assert verdict(admission, 12) is None
    assert verdict(admission, 13) == (Cause.ENGINE_QUEUE, 1)
    assert verdict(admission, 20) == (Cause.ENGINE_QUEUE, 8)


def test_a_burst_first_fills_the_free_slots():
    admission = sampled(Admission(target_waiting=2), at_engine=4, waiting=0, running=4)
    admission.calibrate(Limits(slots=64))

    assert verdict(admission, 66) is None
    assert verdict(admission, 67) == (Cause.ENGINE_QUEUE, 1)


def test_a_sample_older_than_three_seconds_is_ignored():
    admission = sampled(Admission(kv_ceiling=0.9), kv_usage=0.99)

    assert verdict(admission, 1, now=3) == (Cause.KV_CACHE, 1)
    assert verdict(admission, 1, now=3.1) is None


def test_a_missing_reading_limits_nothing():
    assert verdict(sampled(Admission(target_waiting=0, kv_ceiling=0.1), running=1), 50) is None


def test_settings_override_the_calibration():
    calibrated, overridden = Admission(), Admission(target_waiting=10, kv_ceiling=0.9)
    for admission in (calibrated, overridden):
        sampled(admission, waiting=5, kv_usage=0.5).calibrate(Limits(waiting=2, kv_usage=0.2))

    assert verdict(calibrated, 1) == (Cause.ENGINE_QUEUE, 3)
    assert verdict(overridden, 1) is None


@pytest.mark.parametrize(
    ("max_queue_s", "slots", "in_flight", "workload", "expected"),
    [
        (600, 1, 5, 100, 479),
        (600, 1, 5, 40_000, 80),
        (600, 1, 5, 10**6, 60),
        (600, 4, 3, 10**6, 600),  # a slot is free
        (600, 4, 6, 10_000, 160),  # it runs for 400 s, and waits for half of the open work
        (30, 1, 5, 10**6, 30),
        (601, 1, 5, 100, 601),
        (None, 1, 5, 100, None),
    ],
)
def test_a_request_waits_no_longer_than_lets_it_end_before_its_client_sends_it_again(
    max_queue_s, slots, in_flight, workload, expected
):
    admission = Admission()
    admission.calibrate(Limits(slots=slots))

    assert admission.queue_time_limit_s(max_queue_s, workload, in_flight, score=100) == expected
