from workergate.bus.signals import EngineState, Phase, ProxyState
from workergate_reporter.reports.liveness import Liveness, Readiness

NO_EVENTS = (0, 0)


def liveness_after(*signals):
    liveness = Liveness(proxy_silence_s=10)
    for signal in signals:
        liveness.on_signal(signal, now=0)
    return liveness


def test_a_ready_engine_is_not_reported_until_the_proxy_admits():
    engine = EngineState(started_at=0, phase=Phase.READY, score=50)

    assert liveness_after(engine, ProxyState(started_at=0)).readiness == Readiness(0, "")
    assert liveness_after(engine, ProxyState(started_at=0, score=50)).readiness == Readiness(50, "")


def test_the_engines_error_takes_the_score_away_at_once():
    failed = EngineState(started_at=0, phase=Phase.FAILED, error="gone", score=50)

    assert liveness_after(ProxyState(started_at=0, score=50), failed).readiness == Readiness(
        0, "gone"
    )


def test_an_outage_of_redis_is_not_the_proxys_silence():
    liveness = liveness_after(ProxyState(started_at=0, score=50))

    liveness.on_stream_read(NO_EVENTS, 9, now=9)
    liveness.on_redis_error(running_for_s=499)
    liveness.on_stream_read(NO_EVENTS, 9, now=500)

    assert liveness.readiness == Readiness(50, "")


def test_a_redis_that_never_answers_becomes_an_error():
    liveness = liveness_after()

    liveness.on_redis_error(running_for_s=59)
    assert liveness.readiness == Readiness(0, "")
    liveness.on_redis_error(running_for_s=60)
    assert "Redis has not answered" in liveness.readiness.error
    liveness.on_stream_read(NO_EVENTS, 0, now=61)
    assert liveness.readiness == Readiness(0, "")


def test_a_silent_proxy_is_first_not_ready_and_later_an_error():
    liveness = liveness_after(ProxyState(started_at=0, score=50))

    liveness.on_stream_read(NO_EVENTS, 10, now=10)
    assert (liveness.proxy_is_gone, liveness.readiness) == (True, Readiness(0, ""))
    liveness.on_stream_read(NO_EVENTS, 50, now=60)
    assert liveness.readiness == Readiness(0, "the proxy is not running")


def test_events_keep_a_proxys_requests_open_but_only_heartbeats_keep_its_score():
    liveness = liveness_after(ProxyState(started_at=0, score=50))

    for second in range(1, 11):
        liveness.on_stream_read((1, second), 1, now=second)
    assert (liveness.proxy_is_gone, liveness.readiness) == (False, Readiness(0, ""))
    liveness.on_stream_read((1, 10), 10, now=20)
    assert liveness.proxy_is_gone
