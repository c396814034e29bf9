"""The order in which teams get a worker's slots, and the load by which each is admitted."""

import collections
import heapq
import itertools

import pytest

from workergate.bus.events import Kind, Outcome
from workergate.bus.signals import EngineMetrics
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.accounting.team_loads import Sender
from workergate_proxy.admission.rules import Admission
from workergate_proxy.admission.turns import Turns
from workergate_proxy.metering.concurrency import ConcurrencyEstimator

RED, BLUE = Sender("red"), Sender("blue")


def slot_seconds(slots, shares, lengths_s, blue_from_s=0, until_s=6000):
    """Let both teams flood. Return for how long each held slots once blue had come."""
    turns, ids, ends, held_s = Turns(lambda: shares), itertools.count(), [], collections.Counter()
    now, flooding = 0, set()
    while now < until_s:
        for team in ("red", "blue")[: 1 + (now >= blue_from_s)]:
            for _ in range(0 if team in flooding else slots + 1):
                turns.add(next(ids), team, now, now, from_gateway=False)
            flooding.add(team)
        while len(ends) < slots:
            _, team = turns.pop(now)
            turns.count_slots(team, 1, now)
            turns.add(next(ids), team, now, now, from_gateway=False)
            heapq.heappush(ends, (now + lengths_s[team], team))
            held_s[team] += lengths_s[team] * (now >= blue_from_s)
        now, team = heapq.heappop(ends)
        turns.count_slots(team, -1, now)
    return held_s


@pytest.mark.parametrize("slots", [1, 2, 8])
@pytest.mark.parametrize(("red_s", "blue_s"), [(5, 5), (40, 2), (2, 40)])
@pytest.mark.parametrize("blue_from_s", [0, 3000])
def test_teams_hold_slots_by_their_shares_and_save_no_credit(slots, red_s, blue_s, blue_from_s):
    held_s = slot_seconds(slots, {"red": 1, "blue": 3}, {"red": red_s, "blue": blue_s}, blue_from_s)

    assert held_s["blue"] / held_s.total() == pytest.approx(0.75, abs=0.02)


def test_slots_that_nobody_else_wanted_leave_no_debt():
    turns = Turns(lambda: {"red": 1, "blue": 1})
    turns.count_slots("red", 1, now=0)
    turns.add("b1", "blue", 999, 999, from_gateway=False)
    turns.add("b2", "blue", 999, 999, from_gateway=False)
    turns.add("r", "red", 999, 999, from_gateway=False)
    turns.count_slots("red", -1, now=1000)

    assert turns.pop(1000) == ("b1", "blue")
    turns.count_slots("blue", 1, now=1000)
    turns.count_slots("blue", -1, now=1002)
    assert turns.pop(1002) == ("r", "red")


def test_a_newcomer_does_not_start_behind_a_team_that_has_run_ahead():
    turns = Turns(lambda: {"flood": 3, "small": 0.1, "new": 3})
    turns.count_slots("flood", 3, now=0)
    turns.count_slots("small", 1, now=0)
    for team in ("flood", "small"):
        turns.add(team, team, 0, 0, from_gateway=False)
    turns.count_slots("small", -1, now=0.5)

    turns.add("new", "new", 0.5, 0.5, from_gateway=False)

    assert turns.pop(0.5) == ("new", "new")


def test_the_gateways_requests_take_every_other_turn_of_their_team():
    turns = Turns(dict)
    for now, name in enumerate(["t1", "t2", "t3", "g1", "g2"]):
        turns.add(name, "red", now, now, from_gateway=name[0] == "g")

    assert [turns.pop(9)[0] for _ in range(5)] == ["g1", "t1", "g2", "t2", "t3"]


def test_an_engine_with_gauges_has_a_limit_before_it_has_queued_and_after_they_fail():
    estimator = ConcurrencyEstimator(None)
    assert estimator.value_or_guess(now=0) is None

    limits = []
    for running, waiting in [(0, 0), (8, 0), (12, 4), (12, 4)]:
        estimator.on_metrics(EngineMetrics(running=running, waiting=waiting), running + waiting, 0)
        limits.append(estimator.value_or_guess(now=0))

    assert limits == [8, 16, 24, 12]
    assert estimator.value_or_guess(now=60) == 24


def test_the_guess_never_holds_back_an_engine_that_has_not_queued():
    estimator, limits = ConcurrencyEstimator(None), [8]
    for _ in range(3):  # the gauges miss every request
        estimator.on_metrics(EngineMetrics(running=0, waiting=0), limits[-1], now=0)
        limits.append(estimator.value_or_guess(now=0))

    assert limits == [8, 16, 32, 64]
    assert estimator.value_or_guess(now=60) is None


def opened(journal, sender, count, share=1, kind=Kind.REQUEST, body_bytes=0):
    entries = [journal.open(kind, None, 10, now=0) for _ in range(count)]
    for entry in entries if sender else ():
        journal.teams.open(entry, sender, share, body_bytes)
    return entries


def ahead(journal, sender, share=1):
    return journal.teams.ahead(sender, share, journal.in_flight, journal.load)


@pytest.mark.parametrize("flooder", [RED, None])
@pytest.mark.parametrize(
    ("own", "share", "expected"), [(0, 1, 1), (6, 1, 13), (6, 3, 9), (200, 1, 300)]
)
def test_a_request_waits_for_its_teams_load_and_the_turns_between(flooder, own, share, expected):
    journal = Journal(1)
    opened(journal, flooder, 100)
    opened(journal, BLUE, own, share)

    assert ahead(journal, BLUE, share) == (expected, pytest.approx(10 * expected))


def test_many_light_teams_are_a_backlog_too():
    journal = Journal(1)
    for number in range(50):
        opened(journal, Sender(f"team-{number}"), 1)

    assert ahead(journal, BLUE) == (50, 500)


def test_a_teams_load_follows_its_entries():
    journal = Journal(1)
    opened(journal, RED, 100)
    ended, grown = opened(journal, BLUE, 2)

    journal.update_workload(grown, 50)
    journal.close(ended, Outcome.SERVED, 0, 0, 0)
    assert ahead(journal, BLUE) == (3, 110)
    journal.close(grown, Outcome.SERVED, 0, 0, 0)
    assert (ahead(journal, BLUE), journal.teams.past_gateway) == ((1, 10), 100)


@pytest.mark.parametrize(
    ("count", "body_bytes", "kind", "is_refused"),
    [
        (4, 0, Kind.REQUEST, False),
        (5, 0, Kind.REQUEST, True),
        (1, 300, Kind.REQUEST, True),
        (50, 300, Kind.JOB, False),
    ],
)
def test_a_team_leaves_half_of_the_connections_and_memory(count, body_bytes, kind, is_refused):
    journal = Journal(1)
    opened(journal, RED, count, kind=kind, body_bytes=body_bytes)

    assert bool(journal.teams.refusal(RED, body_bytes, 10, 1000)) == is_refused
    assert not journal.teams.refusal(BLUE, body_bytes, 10, 1000)


def test_a_full_kv_cache_refuses_only_the_team_that_has_filled_it():
    admission = Admission(kv_ceiling=0.9)
    admission.on_metrics(EngineMetrics(kv_usage=0.99), at_engine=9, now=0)

    assert admission.refusal(10, 9, 90, score=100, now=0)
    assert not admission.refusal(10, 3, 30, score=100, now=0, part=1 / 3)
