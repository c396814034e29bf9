"""Teams at a simulated engine with four slots."""

import collections
import heapq
import itertools
import random

import pytest

from workergate_router.fleet.slots import Slots
from workergate_router.queueing.fair_share import Clock, Flow, Lane


class Simulation:
    def __init__(self, **shares):
        clock = Clock()
        self.flows = {name: Flow(name, clock) for name in ("red", "blue")}
        self.shares = collections.defaultdict(lambda: 1, shares)
        self.lane, self.running, self.now = Lane(), [], 0.0
        self.ids = itertools.count()

    def send(self, team, costs):
        for cost in costs:
            self.lane.add(self.flows[team], index := next(self.ids), (index, team, cost))

    def run(self, seconds):
        """Return each team's engine time, in which a slot counts a quarter."""
        used, end = collections.Counter(), self.now + seconds
        while self.now < end and (self.lane or self.running):
            while self.lane and len(self.running) < 4:
                index, team, cost = self.lane.first()
                charge = self.flows[team].start(self.shares[team])
                self.lane.remove(self.flows[team], index)
                heapq.heappush(self.running, (self.now + 4 * cost, team, charge, cost))
            self.now, team, charge, cost = heapq.heappop(self.running)
            self.flows[team].settle(charge, cost, self.shares[team])
            used[team] += cost
        return used


@pytest.mark.parametrize("share", [1, 3])
@pytest.mark.parametrize(("red_s", "blue_s"), [(0.1, 0.1), (1, 0.02), (0.02, 1)])
def test_engine_time_follows_the_shares_whatever_the_requests_cost(share, red_s, blue_s):
    rng, engine = random.Random(1), Simulation(blue=share)
    for team, mean_s in (("red", red_s), ("blue", blue_s)):
        engine.send(team, (rng.expovariate(1 / mean_s) for _ in range(round(250 / mean_s))))

    used = engine.run(200)

    assert used["blue"] / used.total() == pytest.approx(share / (share + 1), abs=0.03)
    assert used.total() > 0.97 * 200


@pytest.mark.parametrize("pause", [False, True])
def test_the_past_leaves_neither_credit_nor_debt(pause):
    engine = Simulation()
    engine.send("red", [5] * (40 if pause else 38) + [0.1] * (0 if pause else 1000))
    engine.run(250)

    engine.send("red", [0.1] * 1000)
    engine.send("blue", [0.1] * 1000)
    used = engine.run(50)

    assert used["blue"] / used.total() == pytest.approx(0.5, abs=0.1)


def test_a_light_team_takes_the_next_free_slot():
    engine = Simulation()
    engine.send("red", [0.5] * 1000)
    for _ in range(20):
        engine.run(3)
        engine.send("blue", [0.1])

        assert engine.lane.first()[1] == "blue"


def test_work_that_needs_no_turn_does_not_set_a_newcomer_back():
    clock, lane = Clock(), Lane()
    red, blue, green = (Flow(name, clock) for name in ("red", "blue", "green"))
    lane.add(red, 1, "red")
    blue.settle(blue.start(share=1), engine_s=60, share=1)
    blue.start(share=1)  # such as a request that needs no slot
    red.start(share=1)

    lane.add(green, 2, "green")

    assert lane.first() == "green"


@pytest.mark.parametrize(
    ("concurrency", "others", "ended_per_s", "most"),
    [(4, 0, 2, 4), (4, 1, 2, 3), (4, 100, 2, 2), (1, 5, 0, 1), (4, 0, 20, 6), (4, 0, 9999, 12)],
)
def test_a_worker_gets_its_free_slots_and_what_it_ends_in_a_round_trip(
    concurrency, others, ended_per_s, most
):
    slots = Slots()
    slots.resize(concurrency, others, ended_per_s)
    while not slots.are_full:
        slots.change(1, now=0)

    assert slots.used == most


def test_a_worker_that_decides_turns_gets_one_request_more_than_it_has_slots():
    slots = Slots()
    slots.worker_decides_turns = True
    slots.resize(concurrency=4, others=100, ended_per_s=0)
    while not slots.are_full:
        slots.change(1, now=0)

    assert slots.used == 5
