import pytest

from workergate.http.errors import HttpError
from workergate_router.control_plane.certificate_service import hosts_to_certify
from workergate_router.control_plane.tickets import Reqnums, signs_url_alone
from workergate_router.server.not_found import why_not_found


def test_reqnum_rises_across_a_restart_with_the_clock_set_back(tmp_path):
    before = Reqnums(tmp_path)
    highest = max(before.take(now) for now in range(2000, 2200) for _ in range(5))

    assert Reqnums(tmp_path).take(now=1000) > highest


def test_the_reqnums_of_two_routers_stay_in_the_order_of_time(tmp_path):
    older, newer = Reqnums(tmp_path / "older"), Reqnums(tmp_path / "newer")
    older.take(now=1000)

    assert newer.take(now=90_000) < older.take(now=90_001) < newer.take(now=90_002)


def test_reqnum_rises_across_a_restart_when_its_file_cannot_be_written(tmp_path, caplog):
    not_a_directory = tmp_path / "file"
    not_a_directory.touch()

    assert Reqnums(not_a_directory).take(now=1000) < Reqnums(not_a_directory).take(now=1001)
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
    with pytest.raises(HttpError, match="needs the master token"):
        hosts_to_certify({"other"}, caller="caller", reported={"other"}, has_token=False)


@pytest.mark.parametrize(
    ("path", "meant"),
    [
        ("/chat/completions", "/v1/chat/completions"),
        ("/models", "/v1/models"),
        ("/v1/v1/messages", "/v1/messages"),
        ("/api/v1/rerank", "/v1/rerank"),
        ("/v1//chat/completions", "/v1/chat/completions"),
        ("/v1/chat/completions", None),
        ("/v1/responses/resp_1", None),
        ("/v1/threads/thread_1/messages", None),
        ("/paint", None),
        ("/v1/chat/completions/chat/completions", "/v1/chat/completions"),
        ("/api/embeddings", None),
    ],
)
def test_a_404_blames_the_base_url_only_if_that_is_the_cause(path, meant):
    message = why_not_found(path, ["/v1/completions", "/v1/rerank"])

    assert f"for {meant}, " in message if meant else message == f"no worker serves {path}"
