"""The defaults that follow from where the worker is, and from who its control plane is."""

import pytest

from workergate.settings import read_settings

REMOTE = {"REPORT_ADDR": "http://router:8080"}
VAST = {"CONTAINER_ID": "77", "PUBLIC_IPADDR": "203.0.113.7", "VAST_TCP_PORT_3000": "40123"}
IMAGE = {"WORKERGATE_IMAGE": "vllm"}


@pytest.mark.parametrize(
    ("address", "listens_on", "url"),
    [
        ("127.0.0.1", "127.0.0.1", "http://127.0.0.1:3000"),
        ("127.0.0.2", "127.0.0.2", "http://127.0.0.2:3000"),
        ("LocalHost", "localhost", "http://localhost:3000"),
        ("[::1]", "::1", "http://[::1]:3000"),
        ("10.0.0.7", "0.0.0.0", "https://10.0.0.7:3000"),
        ("gpu.example", "0.0.0.0", "https://gpu.example:3000"),
        ("2001:db8::7", "::", "https://[2001:db8::7]:3000"),
    ],
)
def test_only_an_address_beyond_loopback_opens_the_port_and_it_gets_tls(address, listens_on, url):
    settings = read_settings({"PUBLIC_IPADDR": address})

    assert (settings.worker_host, settings.worker_url) == (listens_on, url)


def test_in_an_image_a_given_loopback_address_is_a_published_port():
    assert read_settings(IMAGE).worker_host == "127.0.0.1"
    assert read_settings(IMAGE | {"PUBLIC_IPADDR": "127.0.0.1"}).worker_host == "0.0.0.0"


def test_the_inner_url_has_tls_when_the_port_has():
    given = {"PUBLIC_IPADDR": "10.0.0.7", "WORKER_INNER_URL": "http://proxy:3000"}

    assert read_settings(given).worker_inner_url == "https://proxy:3000"
    assert read_settings(given | {"USE_SSL": "no"}).worker_inner_url == "http://proxy:3000"


def test_hosts_with_the_same_port_have_their_own_ids_whether_or_not_they_use_tls():
    def id_of(**variables):
        return read_settings(REMOTE | variables).container_id

    ids = [id_of(PUBLIC_IPADDR=host) for host in ("10.0.0.1", "10.0.0.2", "127.0.0.2")]
    ids += [id_of(WORKER_INNER_URL=f"http://{host}:3000") for host in ("a", "b")]

    assert len({*ids, 3000}) == 6
    assert id_of(PUBLIC_IPADDR="10.0.0.1", USE_SSL="false") == ids[0]
    assert id_of() == id_of(PUBLIC_IPADDR="127.0.0.1") == 3000
    assert read_settings({"PUBLIC_IPADDR": "10.0.0.1"}).container_id == 3000


def test_a_derived_id_leaves_the_keys_in_redis_where_the_first_release_put_them():
    settings = read_settings(REMOTE | {"PUBLIC_IPADDR": "10.0.0.1", "REDIS_URL": "redis://redis"})

    assert settings.container_id != 3000
    assert settings.redis_namespace == "3000@10.0.0.1"


@pytest.fixture
def folders(state_dir):
    return {
        "WORKSPACE_DIR": str(state_dir / "workspace"),
        "XDG_STATE_HOME": str(state_dir / "home"),
    }


@pytest.mark.parametrize(
    ("given", "drain_s", "parent"),
    [
        ({}, 120, "home"),
        (VAST, 8, "workspace"),
        (VAST | {"REPORT_ADDR": "https://run.vast.ai"}, 8, "workspace"),
        (VAST | REMOTE, 120, "home"),
        (VAST | REMOTE | {"VAST_CONTAINERLABEL": "C.77"}, 8, "workspace"),
        (IMAGE, 120, "workspace"),
    ],
)
def test_vasts_defaults_apply_only_on_vast(folders, given, drain_s, parent):
    settings = read_settings(folders | given)

    assert (settings.drain_seconds, settings.state_dir.parent.name) == (drain_s, parent)


@pytest.mark.parametrize(("given", "parent"), [(VAST | REMOTE, "workspace"), (IMAGE, "home")])
def test_a_state_folder_of_an_earlier_release_is_kept(state_dir, folders, given, parent):
    (earlier := state_dir / parent / "workergate").mkdir(parents=True)

    assert read_settings(folders | given).state_dir == earlier


@pytest.mark.parametrize(
    "variables",
    [
        {"BENCHMARK_SECONDS": "60"},
        {"SLO_TTFT_SECONDS": "2"},
        {"BENCHMARK_MODE": "fixed"},
        {"WORKLOAD_MODE": "requested"},
        {"WORKER_FILE": __file__},
    ],
)
def test_a_worker_serves_on_a_first_score_unless_a_setting_needs_the_full_benchmark(variables):
    assert read_settings({}).serves_on_first_score
    assert not read_settings(variables).serves_on_first_score
