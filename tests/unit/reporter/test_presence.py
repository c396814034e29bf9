from workergate.bus.signals import EngineState, Phase, ProxyState
from workergate_reporter.reports.presence import Presence, Verdict

NO_EVENTS = (0, 0)


def hearing(*signals):
    presence = Presence(proxy_silence_s=10)
    for signal in signals:
        presence.hear(signal, now=0)
    return presence


def test_a_ready_engine_is_not_reported_until_the_proxy_admits():
    engine = EngineState(started_at=0, phase=Phase.READY, score=50)

    assert hearing(engine, ProxyState(started_at=0)).verdict == Verdict(0, "")
    assert hearing(engine, ProxyState(started_at=0, score=50)).verdict == Verdict(50, "")


def test_the_engines_error_takes_the_score_away_at_once():
    failed = EngineState(started_at=0, phase=Phase.FAILED, error="gone", score=50)

    assert hearing(ProxyState(started_at=0, score=50), failed).verdict == Verdict(0, "gone")


def test_an_outage_of_redis_is_not_the_proxys_silence():
    presence = hearing(ProxyState(started_at=0, score=50))

    presence.note_stream_read(NO_EVENTS, 9, now=9)
    presence.note_redis_away(running_for_s=499)
    presence.note_stream_read(NO_EVENTS, 9, now=500)

    assert presence.verdict == Verdict(50, "")


def test_a_redis_that_never_answers_becomes_an_error():
    presence = hearing()

    presence.note_redis_away(running_for_s=59)
    assert presence.verdict == Verdict(0, "")
    presence.note_redis_away(running_for_s=60)
    assert "Redis has not answered" in presence.verdict.error
    presence.note_stream_read(NO_EVENTS, 0, now=61)
    assert presence.verdict == Verdict(0, "")


def test_a_silent_proxy_is_first_not_ready_and_later_an_error():
    presence = hearing(ProxyState(started_at=0, score=50))

    presence.note_stream_read(NO_EVENTS, 10, now=10)
    assert (presence.proxy_is_gone, presence.verdict) == (True, Verdict(0, ""))
    presence.note_stream_read(NO_EVENTS, 50, now=60)
    assert presence.verdict == Verdict(0, "the proxy is not running")


def test_events_keep_a_proxys_requests_open_but_only_heartbeats_keep_its_score():
    presence = hearing(ProxyState(started_at=0, score=50))

    for second in range(1, 11):
        presence.note_stream_read((1, second), 1, now=second)
    assert (presence.proxy_is_gone, presence.verdict) == (False, Verdict(0, ""))
    presence.note_stream_read((1, 10), 10, now=20)
    assert presence.proxy_is_gone
