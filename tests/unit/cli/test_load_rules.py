import json

import pytest
from click.testing import CliRunner

from workergate.errors import SetupError
from workergate.profiles.loader import built_in_names
from workergate.settings import read_settings
from workergate_cli.commands.load import load
from workergate_cli.loadtest.control_planes import control_plane_for
from workergate_cli.loadtest.output import check_writable, read_results, write_new
from workergate_cli.loadtest.payloads import plan_traffic
from workergate_cli.loadtest.results import Percentiles, Request, percentiles_of, summarise


def settings(**env):
    return read_settings({"ROUTER_API_KEY": "routers", "STATE_DIR": "/nonexistent"} | env)


@pytest.mark.parametrize(
    ("instance", "autoscaler", "console", "key"),
    [
        ("local", "http://127.0.0.1:8080", "http://127.0.0.1:8080", "routers"),
        ("prod", "https://run.vast.ai", "https://console.vast.ai", "vasts"),
        ("alpha", "https://run-alpha.vast.ai", "https://alpha.vast.ai", "vasts"),
        ("candidate", "https://run-candidate.vast.ai", "https://candidate.vast.ai", "vasts"),
    ],
)
def test_each_instance_has_its_addresses_and_its_key(instance, autoscaler, console, key):
    control_plane = control_plane_for(
        instance, {"ROUTER_API_KEY": "routers", "VAST_API_KEY": "vasts"}
    )

    assert (control_plane.autoscaler_url, control_plane.console_url, control_plane.key) == (
        autoscaler,
        console,
        key,
    )


def test_vast_needs_its_own_key():
    with pytest.raises(SetupError, match="VAST_API_KEY is not set"):
        control_plane_for("prod", {})


@pytest.mark.parametrize("name", sorted(set(built_in_names()) - {"null"}))
def test_each_profile_gives_payloads_without_its_engine(name):
    given = settings(BACKEND=name, MODEL_NAME="any", COMFY_MODEL="flux")

    payload, cost = next(plan_traffic(given, None, None, None, 1).payloads)

    assert json.loads(payload)
    assert cost > 0


@pytest.mark.parametrize("stream", [True, False])
def test_route_stream_and_scale_shape_the_payload(stream):
    traffic = plan_traffic(settings(), "/v1/chat/completions", None, stream, 0.1)

    body, cost = next(traffic.payloads)

    payload = json.loads(body)
    assert (traffic.route, bool(payload.get("stream"))) == ("/v1/chat/completions", stream)
    assert payload["messages"]
    assert payload["max_tokens"] == cost == 50


@pytest.mark.parametrize(("stream", "route"), [(None, "/generate_stream"), (False, "/generate")])
def test_an_engine_that_streams_on_a_route_of_its_own_is_sent_there(stream, route):
    assert plan_traffic(settings(BACKEND="tgi"), None, None, stream, 1).route == route


def test_an_unknown_route_names_the_choices():
    with pytest.raises(SetupError, match=r"--route '/v1/chat' .*/v1/chat/completions"):
        plan_traffic(settings(), "/v1/chat", None, None, 1)


@pytest.mark.parametrize(
    ("text", "named"), [('{\n"a": }', "line 2"), ("[]", "no payload"), ("[1]", "line 1")]
)
def test_a_bad_payload_file_is_named(tmp_path, text, named):
    (tmp_path / "mine.json").write_text(text)

    with pytest.raises(SetupError, match=rf"mine\.json.*{named}"):
        plan_traffic(settings(), None, tmp_path / "mine.json", None, 1)


@pytest.mark.parametrize("rate", ["0", "nan", "fast"])
def test_an_unusable_rate_is_refused(rate):
    result = CliRunner().invoke(load, ["--rps", rate])

    assert (result.exit_code, "a number above 0" in result.output) == (2, True)


def test_percentiles_are_values_that_were_seen():
    assert percentiles_of([None, *range(100, 0, -1)]) == Percentiles(
        p50=50, p95=95, p99=99, max=100
    )
    assert percentiles_of([None]) is None


def test_quick_failures_do_not_improve_the_latency():
    requests = [Request(0, 0, "200", True, latency_s=4), Request(1, 0, "429", latency_s=0.01)]

    summary = summarise(requests, cpu_s=0)

    assert (summary.latency_s.p50, summary.succeeded_per_s, summary.sent_per_s) == (4, 0.25, 1)


@pytest.mark.parametrize(("late", "fell_behind"), [(1, False), (2, True)])
def test_more_than_one_late_start_in_a_hundred_is_falling_behind(late, fell_behind):
    requests = [Request(i, 0.5 * (i < late), latency_s=1) for i in range(100)]

    assert summarise(requests, cpu_s=0).fell_behind is fell_behind


def test_an_earlier_file_is_never_replaced(tmp_path):
    paths = [write_new(tmp_path / "load.json", content) for content in (b"1", b"2", b"3")]

    assert [path.read_bytes() for path in paths] == [b"1", b"2", b"3"]


def test_unusable_files_are_named(tmp_path):
    (tmp_path / "other.json").write_text("{}")

    with pytest.raises(SetupError, match="not the JSON of a load test"):
        read_results(tmp_path / "other.json")
    with pytest.raises(SetupError, match="cannot write to"):
        check_writable(tmp_path / "other.json")
