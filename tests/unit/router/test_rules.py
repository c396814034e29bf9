from collections import Counter

import pytest

from workergate.vast.wire import WorkerStatus
from workergate_router.control_plane.tickets import RESERVED_REQNUMS, Reqnums, signs_url_alone
from workergate_router.control_plane.trust import hosts_to_certify
from workergate_router.fleet import SILENCE_S, Fleet
from workergate_router.inbound import RefusalError


def hear(fleet, worker_id, now=0, error_msg="", max_perf=100, **fields):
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
    return fleet.hear(status, url, now)


def test_least_wait_wins_over_least_load():
    fleet = Fleet()
    hear(fleet, 1, cur_load=100, max_perf=10)
    hear(fleet, 2, cur_load=500, max_perf=100)

    assert fleet.route(1, now=0).status.id == 2


def test_a_burst_is_spread_by_capacity():
    fleet = Fleet()
    hear(fleet, 1, max_perf=100)
    hear(fleet, 2, max_perf=300)

    assert Counter(fleet.route(50, now=0).status.id for _ in range(40)) == {1: 10, 2: 30}


def test_a_status_replaces_what_was_routed_before_it():
    fleet = Fleet()
    hear(fleet, 1)
    hear(fleet, 2, cur_load=10)
    fleet.route(1000, now=0)
    assert fleet.route(0, now=0).status.id == 2

    hear(fleet, 1)

    assert fleet.route(0, now=0).status.id == 1


def test_idle_workers_take_turns_across_statuses():
    fleet, chosen = Fleet(), []
    for _ in range(4):
        hear(fleet, 1)
        hear(fleet, 2)
        chosen.append(fleet.route(100, now=0).status.id)

    assert chosen == [1, 2, 1, 2]


def test_loading_and_failed_workers_are_explained_and_not_routed_to():
    fleet = Fleet()
    hear(fleet, 1, max_perf=0)
    hear(fleet, 2, error_msg="out of memory")

    assert fleet.route(1, now=0) is None
    assert "worker 1 is loading" in fleet.why_not_ready(now=0)
    assert "worker 2 failed: out of memory" in fleet.why_not_ready(now=0)


def test_a_silent_worker_is_forgotten_until_it_reports_again():
    fleet = Fleet()
    hear(fleet, 1)

    assert fleet.route(1, now=SILENCE_S)
    assert fleet.route(1, now=SILENCE_S + 1) is None
    assert fleet.workers(now=SILENCE_S + 1) == []
    assert hear(fleet, 1, now=99)
    assert fleet.route(1, now=99)


def test_reqnum_rises_across_a_restart_with_the_clock_set_back(tmp_path):
    before = Reqnums(tmp_path, now=2000)
    highest = max(before.take() for _ in range(RESERVED_REQNUMS + 5))

    assert Reqnums(tmp_path, now=1000).take() > highest


def test_reqnum_rises_across_a_restart_when_its_file_cannot_be_written(tmp_path, caplog):
    not_a_directory = tmp_path / "file"
    not_a_directory.touch()

    assert Reqnums(not_a_directory, now=1000).take() < Reqnums(not_a_directory, now=1001).take()
    assert "cannot write" in caplog.text


@pytest.mark.parametrize(
    ("version", "url_alone"), [("0.2.0", False), ("1.0.0", False), ("1.1.0", True), ("", False)]
)
def test_the_ticket_form_follows_the_protocol_version(version, url_alone):
    assert signs_url_alone(version) is url_alone


@pytest.mark.parametrize(
    ("asked", "has_token", "certified"),
    [
        ({"0.0.0.0"}, False, {"caller"}),
        (set(), False, {"caller"}),
        ({"caller"}, False, {"caller"}),
        ({"0.0.0.0"}, True, {"caller", "reported"}),
        ({"public", "inner"}, True, {"public", "inner"}),
    ],
)
def test_a_certificate_names_only_what_the_caller_can_prove(asked, has_token, certified):
    hosts = hosts_to_certify(asked, caller="caller", reported={"reported"}, has_token=has_token)

    assert hosts == certified


def test_another_host_needs_the_master_token():
    with pytest.raises(RefusalError, match="needs the master token"):
        hosts_to_certify({"other"}, caller="caller", reported={"other"}, has_token=False)
