"""These tests check the engine's phases and the stall rule, with a supplied clock."""

import pytest

from workergate.bus.signals import ProxyState
from workergate.profiles.schema import Health, LogMarkers, Profile
from workergate_bencher.engine.lifecycle import Lifecycle
from workergate_bencher.engine.log_reader import LogLine, LogMarker
from workergate_bencher.engine.metrics import Reading
from workergate_bencher.engine.model_log import LogHistory
from workergate_bencher.engine.probe import Probe, ProbeStatus
from workergate_bencher.engine.restarts import RestartWatch
from workergate_bencher.engine.stall import StallWatch, stall_limit_s

PROBES = {
    "200": ProbeStatus.PASSED,
    "503": ProbeStatus.FAILED,
    "refused": ProbeStatus.REFUSED,
    "silent": ProbeStatus.FAILED,
}


def live_through(story, route="/health", observe=lambda *_: None, **health):
    """Each word is a probe's answer, a kind of log line, `work`, a test's step or `+N` seconds."""
    profile = Profile(
        engine_url="http://engine",
        model_log="model.log",
        loading_seconds=100,
        health=Health(route=route, **health),
        benchmark_route="/work",
        log=LogMarkers(ready=("is up",)),
    )
    lifecycle, now = Lifecycle(profile, 0), 0
    for word in story.split():
        now += 0.001
        if word in PROBES:
            lifecycle.on_probe(Probe(PROBES[word], word, word == "silent"), now)
        elif word.startswith("+"):
            now += int(word)
        elif word == "work":
            lifecycle.on_progress(now)
        elif word == "asks":
            lifecycle.on_test_start(now)
        elif word in ("answers", "fails"):
            lifecycle.on_test_result("it answered 500" if word == "fails" else "", now)
        else:
            lifecycle.on_log_line(LogLine(LogMarker[word.upper()], f"a line of kind {word}"), now)
        lifecycle.update_phase(now)
        observe(lifecycle, now)
    return lifecycle


@pytest.mark.parametrize(
    ("story", "phase"),
    [
        # While it loads, no client can have written the line.
        ("refused 503 503 503 503", "loading"),
        ("503 ready", "loading"),
        ("503 200", "ready"),
        ("503 exception +50 503", "loading"),
        ("503 error", "failed"),
        ("503 fatal", "failed"),
        ("503 fatal start 503", "failed"),
        ("503 error 200", "ready"),
        ("503 +101", "failed"),
        ("503 +101 200", "ready"),
        # A restart that is over does not excuse the next fault.
        ("200 start 200 silent silent silent", "failed"),
        ("200 start ready 200 503 503 503", "failed"),
        # Once it serves, a line needs a probe to agree.
        ("200 +101", "ready"),
        ("200 error 503", "ready"),
        ("200 fatal", "ready"),
        ("200 fatal 200 200", "ready"),
        ("200 start 200", "ready"),
        ("200 fatal +11 200 503", "ready"),
        ("200 fatal 503", "failed"),
        ("200 fatal 200 refused", "failed"),
        ("200 fatal 503 200", "ready"),
        ("200 fatal refused start 503", "failed"),
        ("200 fatal refused 200", "ready"),
        ("200 +500 start refused", "loading"),
        ("200 start 503 503 503 503", "loading"),
        ("200 start 503 +101 503", "failed"),
        # No probe is needed if the profile says that no client can cause the line.
        ("200 certain 200 200", "failed"),
        ("200 certain ready 200", "ready"),
        ("200 certain refused 200", "ready"),
        # Failed probes are enough without any line.
        ("200 503 503", "ready"),
        ("200 503 503 200 503 503", "ready"),
        ("200 503 503 refused", "failed"),
        ("200 503 503 503 error 200", "ready"),
        # Work outweighs failed probes, unless the port is closed.
        ("200 503 503 work +5 503 503", "ready"),
        ("200 work fatal 503 503 503 503", "ready"),
        ("200 work fatal 503 +2 503", "failed"),
        ("200 work fatal refused", "failed"),
        ("200 503 503 503 work", "ready"),
        ("200 refused work refused work refused", "failed"),
    ],
)
def test_phase_follows_probes_and_log(story, phase):
    lifecycle = live_through(story)

    assert lifecycle.phase.value == phase
    assert bool(lifecycle.error) == (phase == "failed")
    assert bool(lifecycle.waiting_for) == (phase != "ready")


@pytest.mark.parametrize(
    ("story", "phase"),
    [
        ("200", "loading"),
        ("200 ready", "ready"),
        ("ready refused 200", "ready"),
        ("200 ready start refused 200", "loading"),
        ("200 ready start ready refused 200", "ready"),
        ("200 ready fatal refused 200", "failed"),
        ("200 ready 503 503 503 200", "ready"),
        ("200 ready start fatal 503 start fatal 200", "ready"),  # a client's lines, and a hiccup
    ],
)
def test_health_that_is_true_too_early_needs_the_ready_line_of_this_run(story, phase):
    assert live_through(story, needs_ready_line=True).phase.value == phase


@pytest.mark.parametrize(
    ("story", "phase"),
    [
        ("200 503 +30 503 +29 fatal silent", "ready"),
        ("200 fatal 503", "failed"),
        ("200 503 +30 503 +31 503", "failed"),
        ("200 refused refused refused", "failed"),
    ],
)
def test_an_engine_that_is_known_to_pause_gets_that_time(story, phase):
    assert live_through(story, pause_seconds=60).phase.value == phase


@pytest.mark.parametrize(
    ("story", "words"),
    [
        ("503 error fatal", "says: a line of kind error"),
        ("503 exception fatal", "says: a line of kind exception; and then: a line of kind fatal"),
        ("503 exception +40 fatal", "says: a line of kind fatal"),
        ("200 exception +6 200 503 503 503", "its probes: 503"),
        ("503 exception +101", "says: a line of kind exception"),
        ("200 exception 503 503 503", "503; the model log says: a line of kind exception"),
    ],
)
def test_the_log_supplies_the_cause(story, words):
    assert live_through(story).error.endswith(words)


@pytest.mark.parametrize(
    ("story", "phase", "is_asked"),
    [
        ("200 fatal 200", "ready", True),
        ("200 fatal +11 200", "ready", True),
        ("200 fatal answers", "ready", False),
        ("200 fatal work", "ready", False),
        ("200 work fatal", "ready", True),
        ("200 fatal fails 200", "failed", True),
        ("200 fatal fails answers", "ready", False),
        ("200 fatal fails work", "ready", False),
        ("200 fatal answers fatal", "ready", False),  # the test's own line
        ("200 fatal answers +2 fatal", "ready", True),
        ("200 fatal +900 asks +599 200", "ready", True),  # it has waited behind a long job
        ("200 fatal asks +300 fatal asks +301 200", "failed", True),
        ("200 fatal refused", "failed", False),
        ("200 fatal fails refused 200", "ready", False),
    ],
)
def test_without_a_health_route_a_request_decides_on_a_fatal_line(story, phase, is_asked):
    lifecycle = live_through(story, route=None)

    assert (lifecycle.phase.value, lifecycle.needs_test_request) == (phase, is_asked)


DEAD = "200 503 503 503"


@pytest.mark.parametrize(
    ("story", "situation", "restarts"),
    [
        ("200 +500", {}, 0),
        (f"{DEAD} +9", {}, 0),
        (f"{DEAD} +11", {}, 1),
        (f"{DEAD} +11", {"restart_s": 0}, 0),
        (f"{DEAD} +9 200 503 503 503 +9", {}, 0),
        ("200 fatal refused +11", {}, 1),
        ("200 certain +11", {}, 1),
        ("200 +11", {"file_hangs": True, "open_requests": 1}, 1),
        # A restart that has not helped doubles the wait, and one that has does not.
        (f"{DEAD} +11 +19", {}, 1),
        (f"{DEAD} +11 +21", {}, 2),
        (f"{DEAD} +11 {DEAD} +11", {}, 2),
        # The engine may be working on a long job.
        (f"{DEAD} +109", {"open_requests": 1}, 0),
        (f"{DEAD} +111", {"open_requests": 1}, 1),
        # The engine may be loading, for which it has 100 s here.
        ("503 error +199", {}, 0),
        ("503 error +201", {}, 1),
        ("200 fatal refused start 503 +199", {}, 0),
        ("200 fatal start refused 503 +199", {}, 0),
        (f"{DEAD} +11 fatal refused start 503 +399", {}, 1),
    ],
)
def test_only_a_lasting_failure_leads_to_a_restart(story, situation, restarts):
    situation = {"restart_s": 10, "open_requests": 0, "file_hangs": False} | situation
    watch, times = RestartWatch(Profile(loading_seconds=100), situation.pop("restart_s"), 0), []

    def observe(lifecycle, now):
        if watch.is_due(lifecycle, now, **situation):
            watch.record_restart(now)
            times.append(now)

    live_through(story, observe=observe)

    assert len(times) == restarts


def test_engine_without_a_score_benchmarks_before_it_is_ready():
    lifecycle = live_through("503")
    lifecycle.score_wanted = True
    lifecycle.on_probe(Probe(ProbeStatus.PASSED), 0)
    lifecycle.update_phase(0)

    assert lifecycle.phase.value == "benchmarking"


@pytest.mark.parametrize(
    ("marks", "ready_line_seen", "error"),
    [
        ("ERROR FATAL", False, "ERROR"),
        ("ERROR FATAL START", False, None),
        ("FATAL READY", True, None),
        ("READY ERROR", True, None),
        ("READY ERROR FATAL", False, "FATAL"),
        ("READY START ERROR", False, "ERROR"),
    ],
)
def test_only_the_latest_run_in_an_old_log_counts(marks, ready_line_seen, error):
    history = LogHistory(ready_line_seen=False)
    for name in marks.split():
        history.add(LogLine(LogMarker[name], name))

    first = next((line.text for line in history.error_lines), None)
    assert (history.ready_line_seen, first) == (ready_line_seen, error)


def watch_for(seconds, limit_s=10, at_engine=1, last_byte_at=lambda _: 0, reading=None, every_s=1):
    watch = StallWatch(limit_s, 0)
    for now in range(0, seconds + 1, every_s):
        if reading:
            watch.on_metrics(reading(now), now)
        proxy = ProxyState(started_at=0, at_engine=at_engine, last_byte_at=last_byte_at(now))
        watch.on_heartbeat(proxy, now)
    return watch.error()


@pytest.mark.parametrize(
    ("situation", "stalled"),
    [
        ({"seconds": 11}, True),
        ({"seconds": 10}, False),
        ({"seconds": 99, "at_engine": 0}, False),
        ({"seconds": 99, "limit_s": None}, False),
        ({"seconds": 99, "last_byte_at": lambda now: now // 9}, False),
        ({"seconds": 99, "reading": lambda now: Reading(progress=now)}, False),
        ({"seconds": 99, "reading": lambda now: Reading(kv_usage=now / 100)}, False),
        ({"seconds": 99, "reading": lambda now: Reading(waiting=now, progress=7)}, True),
        ({"seconds": 60, "every_s": 60}, False),  # Redis was away in between
    ],
)
def test_stall_is_open_requests_without_bytes_or_progress(situation, stalled):
    assert bool(watch_for(**situation)) == stalled


def test_an_engine_without_a_health_route_has_a_stall_limit():
    probed = Profile(health=Health(route="/health"))

    assert [stall_limit_s(each) for each in (Profile(), probed)] == [14_400, None]
