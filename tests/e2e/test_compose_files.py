"""What Compose makes of compose.yaml for each engine and each control plane."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from scripts.cache import CHECKOUT, run
from scripts.containers import Compose
from scripts.programs import compose_command
from scripts.stack_settings import checked, given_variables
from tests.support.env_files import AS_COMPOSE, KNOWN
from workergate.profiles.loader import built_in_names, read_built_in
from workergate.runtime.children import WORKER_SECRETS

pytestmark = pytest.mark.docker

WITHOUT_A_MODEL = {"hello_world", "null"}


def gpus(service):
    devices = service.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices")
    return [(device["driver"], device["capabilities"]) for device in devices or ()]


def published_hosts(services):
    return {
        name: port.get("host_ip", "any")
        for name, service in services.items()
        if service.get("scale") != 0
        for port in service.get("ports", ())
    }


@pytest.mark.parametrize("backend", [*built_in_names(), "openai"])
def test_each_engine_has_a_container_with_the_gpu_where_it_needs_one(backend):
    engine = Compose({"BACKEND": backend}).services()["engine"]

    on_the_cpu = backend in WITHOUT_A_MODEL or read_built_in(backend).launch.cpu_image
    assert gpus(engine) == ([] if on_the_cpu else [("nvidia", ["gpu"])])
    assert "ports" not in engine
    if not on_the_cpu:
        assert engine["image"] == read_built_in(backend).launch.image
        assert engine["healthcheck"]["test"]


@pytest.mark.parametrize("backend", ["llama", "ollama"])
def test_the_override_puts_a_cpu_engine_on_the_gpu(backend):
    files = [CHECKOUT / "compose.yaml", CHECKOUT / "compose.gpu.yaml"]
    engine = Compose({"BACKEND": backend}, files).services()["engine"]

    assert gpus(engine) == [("nvidia", ["gpu"])]
    assert engine["image"] == read_built_in(backend).launch.image


def test_an_engines_arguments_are_split_and_never_run():
    variables = {"BACKEND": "vllm", "MODEL_NAME": "a model", "VLLM_ARGS": '--x \'{"a": "b; c"}\''}

    command = Compose(variables).services()["engine"]["command"]

    assert command[3:8] == ["vllm", "serve", "a model", "--x", '{"a": "b; c"}']


@pytest.mark.parametrize(
    "remote",
    [
        {"REPORT_ADDR": "https://control-plane.example"},
        {"CONTAINER_ID": "7"},
        {"REPORT_ADDR": "https://control-plane.example", "CONTAINER_ID": "7"},
    ],
)
@pytest.mark.parametrize(("address", "proxy"), [("192.0.2.7", "any"), ("", "127.0.0.1")])
def test_a_remote_control_plane_publishes_the_proxy_as_its_tickets_need(remote, address, proxy):
    services = Compose(remote | {"PUBLIC_IPADDR": address}).services()

    assert published_hosts(services) == {"proxy": proxy, "reporter": "127.0.0.1"}


def test_the_router_gets_its_files_and_stops_before_redis():
    files = {"TLS_CERT_FILE": "local/a", "TLS_KEY_FILE": "local/b", "ROUTER_TEAMS_FILE": "local/c"}

    router = Compose(files).services()["router"]

    assert router["environment"].items() >= (files | {"ROUTER_URL": "https://router:8080"}).items()
    assert "redis" in router["depends_on"]


def plain_compose(env_file, **shell):
    command = (*compose_command(), "--env-file", env_file, "config", "--format", "json")
    environ = {"PATH": os.environ["PATH"], "WORKERGATE_ENV_FILE": str(env_file)} | shell
    return json.loads(run(*command, cwd=CHECKOUT, env=environ))["services"]


def test_plain_compose_reads_a_file_from_windows_and_lets_the_shell_win(tmp_path):
    lines = ["WORKER_PORT = 3100 ", "", "export MAX_SESSIONS=3", "MY_HOOK=x # why", "REPORT_ADDR="]
    (tmp_path / ".env").write_text("\r\n".join(lines), encoding="utf-8-sig")

    services = plain_compose(tmp_path / ".env", MAX_SESSIONS="4")

    expected = {"WORKER_PORT": "3100", "MAX_SESSIONS": "4", "MY_HOOK": "x"}
    assert expected.items() <= services["proxy"]["environment"].items()
    assert services["proxy"]["ports"][0]["published"] == "3100"
    assert set(published_hosts(services).values()) == {"127.0.0.1"}


def test_the_example_changes_nothing_until_a_line_is_uncommented():
    assert plain_compose(CHECKOUT / "config/example.env") == plain_compose(os.devnull)


def as_make_up(env_file):
    variables, _ = checked(given_variables({"WORKERGATE_ENV_FILE": str(env_file)}))
    return Compose(variables).services()


def test_make_up_and_plain_compose_expand_references_alike(tmp_path):
    lines = [f"KEY_{number}={typed}" for number, (typed, _) in enumerate(AS_COMPOSE)]
    (tmp_path / ".env").write_text(KNOWN + "\n".join([*lines, "ROUTER_API_KEY=$A$$\n"]))
    expected = {f"KEY_{number}": value for number, (_, value) in enumerate(AS_COMPOSE)}
    expected["ROUTER_API_KEY"] = "one$"

    for services in (plain_compose(tmp_path / ".env"), as_make_up(tmp_path / ".env")):
        printed = services["router"]["environment"]  # with each $ doubled
        assert {name: printed.get(name, "").replace("$$", "$") for name in expected} == expected


def test_commands_that_run_at_once_each_see_their_own_variables():
    def seen_with(name):
        services = Compose({name: "set"}).services()
        return [
            [found for found in services[service]["environment"] if found.startswith("OWN_")]
            for service in ("router", "engine")
        ]

    names = [f"OWN_{number}" for number in range(4)]
    with ThreadPoolExecutor(len(names)) as pool:
        assert list(pool.map(seen_with, names)) == [[[name], [name]] for name in names]


def test_the_engines_container_has_none_of_the_workers_secrets(tmp_path):
    lines = [f"{name}=redis://the-workers-secret" for name in WORKER_SECRETS]
    (tmp_path / ".env").write_text("\n".join([*lines, "HF_TOKEN=hub", "OWN=mine\n"]))
    copied = {"ROUTER_API_KEY": "the-workers-secret", "SHARED_KEY": "the-workers-secret"}

    plain = plain_compose(tmp_path / ".env")["engine"]

    assert {"HF_TOKEN": "hub", "OWN": "mine"}.items() <= plain["environment"].items()
    assert "the-workers-secret" not in json.dumps([plain, Compose(copied).services()["engine"]])


def test_the_bencher_is_told_the_engines_arguments_and_image():
    def told(**variables):
        return Compose(variables).services()["bencher"]["environment"]

    on_the_gpu = told(COMPOSE_FILE="compose.yaml:compose.gpu.yaml")

    assert told(LLAMA_ARGS="-np 2")["LLAMA_ARGS"] == "-np 2"
    assert told(ENGINE_IMAGE="mine:1")["WORKERGATE_ENGINE_IMAGE"] == "mine:1"
    assert told()["WORKERGATE_ENGINE_IMAGE"] == "launch.cpu_image"
    assert on_the_gpu["WORKERGATE_ENGINE_IMAGE"] == "launch.image"
