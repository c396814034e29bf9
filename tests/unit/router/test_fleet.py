import pathlib
import random
from collections import Counter

import pytest
from msgspec import UNSET

from workergate.http.errors import HttpError
from workergate.vast.extensions import Offer, OfferedRoute
from workergate.vast.wire import WorkerStatus
from workergate_router.control_plane.snapshot import FleetSnapshot
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.history import KEPT_S
from workergate_router.fleet.pool import Capabilities
from workergate_router.fleet.slow_start import SlowStart
from workergate_router.fleet.worker import SILENCE_S

CHAT, AUDIO = "/v1/chat/completions", "/v1/audio/transcriptions"


def offer(*models, path=CHAT):
    return Offer(models=models, routes=(OfferedRoute(path),))


def route(fleet, cost, now, model=None, **options):
    fleet.advance(now)
    return fleet.route(cost, now, fleet.catalog.choose(None, model).pools, **options)


def chosen(fleet, name, path=CHAT):
    """The ids of the workers that may get it, or the status of the refusal."""
    try:
        return {id_ for pool in fleet.catalog.choose(path, name).pools for id_ in pool.ranks}
    except HttpError as refusal:
        return refusal.status


def report(fleet, worker_id, now=0, error_msg="", max_perf=100, needs_vast_tickets=False, **fields):
    if not needs_vast_tickets:
        fields.setdefault("serves", offer("a"))
    url = f"http://127.0.0.1:{worker_id}"
    status = WorkerStatus(
        id=worker_id,
        mtoken="",
        version="1.1.0",
        url=url,
        error_msg=error_msg,
        max_perf=max_perf,
        **fields,
    )
    return fleet.record_status(status, url, now, needs_vast_tickets=needs_vast_tickets)


def test_our_worker_gets_nothing_until_it_has_named_its_model():
    fleet = Fleet()
    report(fleet, 1, serves=offer("small"), max_perf=0)
    report(fleet, 2, serves=UNSET)
    assert route(fleet, 1, 0, "small") is None

    report(fleet, 2, serves=offer("large"))
    assert route(fleet, 1, 0, "large").id == 2


def test_a_status_without_an_offer_brings_no_route_and_takes_none_away():
    fleet = Fleet()
    report(fleet, 1, serves=UNSET)
    assert (fleet.catalog.paths, fleet.count_ready(0)) == (set(), 0)

    report(fleet, 1, serves=offer("a", path=AUDIO))
    report(fleet, 2, serves=offer("b", path=AUDIO))
    report(fleet, 1, serves=UNSET)  # its reporter has restarted

    assert (fleet.catalog.paths, fleet.count_ready(0)) == ({AUDIO}, 1)
    assert chosen(fleet, "a", AUDIO) == {1}


def test_an_adapter_is_remembered_until_its_model_is_served_without_it():
    fleet = Fleet()
    report(fleet, 1, serves=offer("a", "a-lora"))
    report(fleet, 2, serves=offer("a", "a-lora"))
    report(fleet, 1, serves=offer("a"))
    report(fleet, 2, serves=offer("a"), max_perf=0)
    assert fleet.catalog.listed == ["a", "a-lora"]

    report(fleet, 2, serves=offer("a"))
    assert fleet.catalog.listed == ["a"]


def test_least_wait_wins_over_least_load():
    fleet = Fleet()
    report(fleet, 1, cur_load=100, max_perf=10)
    report(fleet, 2, cur_load=500, max_perf=100)

    assert route(fleet, 1, now=0).status.id == 2


def test_a_burst_is_spread_by_capacity():
    fleet = Fleet()
    report(fleet, 1, max_perf=100)
    report(fleet, 2, max_perf=300)

    assert Counter(route(fleet, 50, now=0).status.id for _ in range(40)) == {1: 10, 2: 30}


def test_a_status_replaces_what_was_routed_before_it():
    fleet = Fleet()
    report(fleet, 1)
    report(fleet, 2, cur_load=10)
    route(fleet, 1000, now=0)
    assert route(fleet, 0, now=0).status.id == 2

    report(fleet, 1)

    assert route(fleet, 0, now=0).status.id == 1


def test_idle_workers_take_turns_across_statuses():
    fleet, chosen = Fleet(), []
    for _ in range(4):
        report(fleet, 1)
        report(fleet, 2)
        chosen.append(route(fleet, 100, now=0).status.id)

    assert chosen == [1, 2, 1, 2]


def test_loading_and_failed_workers_are_explained_and_not_routed_to():
    fleet = Fleet()
    report(fleet, 1, max_perf=0)
    report(fleet, 2, error_msg="out of memory")

    assert route(fleet, 1, now=0) is None
    assert "worker 1 is loading" in fleet.why_not_ready(now=0, for_operator=True)
    assert "worker 2 failed: out of memory" in fleet.why_not_ready(now=0, for_operator=True)


def test_a_silent_worker_is_forgotten_until_it_reports_again():
    fleet = Fleet()
    report(fleet, 1)

    assert route(fleet, 1, now=SILENCE_S)
    assert route(fleet, 1, now=SILENCE_S + 1) is None
    assert fleet.workers(now=SILENCE_S + 1) == []
    assert report(fleet, 1, now=99)
    assert route(fleet, 1, now=99)


def test_the_heap_always_agrees_with_a_search_of_all_workers():
    fleet, rng, now = Fleet(), random.Random(1), 0
    for _ in range(5000):
        now += rng.random() / 4
        if rng.random() < 0.5:
            load, score = rng.choice([0, 50, 900]), rng.choice([0, 10, 100])
            report(fleet, rng.randrange(1, 40), now, max_perf=score, cur_load=load)
        ready = [worker for worker in fleet.workers(now) if worker.ready]
        best = min(ready, key=lambda w: (w.wait_s, w.last_picked, w.id), default=None)

        assert route(fleet, rng.choice([0, 100]), now) is best


def test_a_request_counts_once_while_it_is_open_and_not_at_all_after_it():
    fleet = Fleet()
    worker = report(fleet, 1)
    fleet.begin_request(worker, 7, 4000, now=0)
    assert worker.wait_s == 40

    working = {"cur_load": 600, "working_request_idxs": [7, 8]}
    report(fleet, 1, **working)
    assert worker.wait_s == 6

    worker.end_request(7)
    report(fleet, 1, **working)  # sent before the call ended
    assert worker.wait_s == 3


def test_after_a_cooldown_the_requests_double_and_each_ended_one_allows_another():
    slow_start, times = SlowStart(), []
    slow_start.cool_down(until=10)
    for _ in range(5):
        times.append(slow_start.next_request_at)
        slow_start.record_request()
    assert times == pytest.approx([10, 10.05, 10.1, 10.1, 10.15])

    slow_start.cool_down(until=20)
    slow_start.record_finish()
    assert slow_start.next_request_at < 0
    slow_start.record_request()
    assert slow_start.next_request_at == 20


@pytest.mark.parametrize(
    ("offers", "name", "path", "expected"),
    [
        ([offer("a"), offer("a", "lora")], "any", CHAT, {1, 2}),
        ([offer("a"), offer("a", "lora")], "lora", CHAT, {2}),
        ([offer("a"), offer("b")], "b", CHAT, {2}),
        ([offer("a"), offer("b")], "any", CHAT, 404),
        ([offer("a"), offer("b")], None, CHAT, 400),
        ([offer("a"), offer("b", path=AUDIO)], None, AUDIO, {2}),
        ([offer("a"), offer("b", path=AUDIO)], "a", AUDIO, 404),
        ([offer("a"), offer(path="/paint")], "any", CHAT, {1}),
        ([offer("a"), offer("b"), offer(path="/paint")], "any", "/paint", {3}),
        # None is Vast's PyWorker, which does not say what it serves
        ([None], "any", CHAT, {1}),
        ([offer("a"), None], "a", CHAT, {1, 2}),
        ([offer("a"), offer("b"), None], "a", CHAT, {1}),
        ([offer("a"), offer("b"), None], "local", CHAT, {3}),
    ],
)
def test_which_workers_may_get_a_request(offers, name, path, expected):
    fleet = Fleet()
    for number, serves in enumerate(offers, 1):
        report(fleet, number, **({"serves": serves} if serves else {"needs_vast_tickets": True}))

    assert chosen(fleet, name, path) == expected


def test_a_model_whose_worker_is_gone_is_waited_for_until_it_is_removed():
    fleet = Fleet()
    report(fleet, 2, serves=offer("b", "b-lora"))
    report(fleet, 1, now=60, serves=offer("c"))
    assert fleet.catalog.listed == ["c", "b", "b-lora"]
    assert (chosen(fleet, "b"), chosen(fleet, "local")) == (set(), {1})

    report(fleet, 2, now=61, max_perf=0, serves=offer())  # loading, so it has no name for it yet
    assert chosen(fleet, "b") == {2}

    report(fleet, 1, now=KEPT_S + 62, serves=offer("c"))
    fleet.expire_history(KEPT_S + 62)
    assert (chosen(fleet, "b"), chosen(fleet, "b-lora")) == (set(), set())

    fleet.forget_model("b")
    assert (fleet.catalog.listed, chosen(fleet, "b")) == (["c"], {1})


def test_a_worker_that_changes_its_model_does_not_answer_for_the_old_one():
    fleet = Fleet()
    report(fleet, 1, serves=offer("a"))
    report(fleet, 1, serves=offer("b"))

    assert [chosen(fleet, name) for name in ("a", "b", "local", None)] == [set(), {1}, {1}, {1}]


def test_a_retry_without_a_model_reaches_even_the_busier_model():
    fleet = Fleet()
    report(fleet, 1, serves=offer("idle"))
    report(fleet, 2, cur_load=1e9, serves=offer("busy"))
    report(fleet, 3, max_perf=0, serves=offer("loading"))

    assert {route(fleet, 1, now=0).id for _ in range(64)} == {1}
    assert {route(fleet, 1, now=0, any_model=True).id for _ in range(64)} == {1, 2}


def test_the_stored_history_opens():
    fleet = Fleet()
    FleetSnapshot(pathlib.Path(__file__).parents[2] / "samples/router", fleet)

    assert fleet.history.by_worker == {3000: (("a", "a-lora"), {CHAT})}
    assert fleet.catalog.base_models == {"a": "a", "a-lora": "a", "gone": "gone"}


@pytest.mark.parametrize("score", [0, 100])
def test_a_worker_that_names_no_model_for_now_keeps_the_one_that_it_had(score):
    fleet = Fleet()
    fleet.history.record(
        2, Capabilities(("b",), frozenset([CHAT])), forget_at=KEPT_S if score else 50
    )
    for now in range(0, 600, 10):
        report(fleet, 1, now, serves=offer("a"))
        report(fleet, 2, now, max_perf=score, serves=offer())
        fleet.expire_history(now)

    assert (chosen(fleet, "a"), chosen(fleet, "b")) == ({1}, {2})


@pytest.mark.parametrize("path", ["/paint", AUDIO])
def test_a_loading_workers_route_is_waited_for(path):
    fleet = Fleet()
    report(fleet, 1, serves=offer("a"))
    report(fleet, 2, max_perf=0, serves=offer(path=path))

    assert path in fleet.catalog.paths
    assert chosen(fleet, "any", path) <= {2}
    assert chosen(fleet, "any") == {1}
