import pytest

from workergate_router.control_plane.tickets import RESERVED_REQNUMS, Reqnums, signs_url_alone
from workergate_router.control_plane.trust import hosts_to_certify
from workergate_router.inbound import RefusalError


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
