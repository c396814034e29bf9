"""One release's life in a real cluster. Each test goes on from the one before."""

import json
import re
import subprocess
import time

import pytest

from scripts.cache import run
from tests.kubernetes.cluster import wait_until
from tests.kubernetes.prometheus import ask_prometheus, values_of

pytestmark = pytest.mark.timeout(1200)

ASK = """
from openai import OpenAI
client = OpenAI(base_url="http://wg-gateway:8080/v1", max_retries=0)
print([model.id for model in client.models.list()])
question = [{"role": "user", "content": "What is the capital of France?"}]
ask = client.chat.completions.create
reply = ask(model="smol", messages=question, max_tokens=16, temperature=0)
print(reply.choices[0].message.content)
"""
ECHO = """
from openai import OpenAI
client = OpenAI(base_url="http://wg-gateway:8080", max_retries=8)
print(client.post("/echo", body={"say": 1}, cast_to=str))
"""
OPEN_PORTS = """
import socket, sys
def is_open(port):
    with socket.socket() as probe:
        probe.settimeout(2)
        return probe.connect_ex((sys.argv[1], port)) == 0
print([port for port in (6379, 18000) if is_open(port)])
"""


def name_of(pod):
    return pod["metadata"]["name"]


def restarts(pods):
    kinds = "initContainerStatuses", "containerStatuses"
    return sum(
        c["restartCount"] for pod in pods for kind in kinds for c in pod["status"].get(kind, ())
    )


def test_the_openai_client_gets_an_answer(release):
    release.until_rolled_out()

    said = wait_until(lambda: run(*release.in_client(ASK)), 30, "an answer")

    models, answer = said.splitlines()[:2]
    print(answer)
    assert (models, "Paris" in answer) == ("['echo', 'smol']", True)


def test_the_engine_and_redis_are_private_and_the_engine_has_no_secret(release):
    (pod,) = release.workers("smol")
    in_engine = "exec", name_of(pod), "--container", "engine", "--", "sh", "-c"

    assert run(*release.in_client(OPEN_PORTS, pod["status"]["podIP"])) == "[]\n"
    seen = release.cluster.kubectl(*in_engine, "env; ls /state /run/secrets 2>/dev/null; true")
    assert "MODEL_LOG" in seen
    assert not re.search("MASTER_TOKEN|redis.sock|kubernetes.io", seen)


def test_traffic_scales_it_to_three_and_the_new_pods_take_the_score(release):
    (first,) = release.workers("smol")

    with release.streaming(3) as outcomes:
        release.scale_by_the_figure("smol", until_replicas=3)
        serving = 'count(workergate_requests_total{outcome="served"} > 0)'
        wait_until(lambda: values_of(release.cluster, serving) == [3], 90, "each has served")

    assert list(outcomes) == ["whole"]
    for pod in release.workers("smol"):
        log = release.cluster.kubectl("logs", name_of(pod), "--container", "bencher")
        is_first = name_of(pod) == name_of(first)
        assert ("benchmark: " in log, "taking the score" in log) == (is_first, not is_first)
    assert values_of(release.cluster, 'workergate_gateway_workers{model="smol"}') == [3, 3]


def test_an_upgrade_replaces_every_pod_and_no_request_fails(release):
    def keys():
        return release.cluster.get("secret", "wg-keys")["data"]

    before, old = keys(), {pod["metadata"]["uid"] for pod in release.pods()}

    with release.streaming(4) as outcomes:
        release.values["drainSeconds"] = 100
        release.upgrade()
        release.until_rolled_out()

    new = {pod["metadata"]["uid"] for pod in release.pods()}
    assert (len(old), len(new), old & new) == (6, 6, set())
    assert list(outcomes) == ["whole"]
    assert (keys(), restarts(release.pods())) == (before, 0)


@pytest.mark.parametrize("victim", ["a worker", "wg-router-0", "wg-router-1"])
def test_a_killed_pod_costs_only_its_open_requests(release, victim):
    pod = name_of(release.workers("smol")[0]) if victim == "a worker" else victim

    with release.streaming(4, tokens=300) as outcomes:  # too long to end in the pod's last seconds
        metric = "workergate_working_requests"
        is_open = f"{metric} > 0 and timestamp({metric}) > {time.time()}"
        wait_until(lambda: values_of(release.cluster, is_open), 60, "these requests are open")
        release.cluster.kubectl("delete", "pod", pod, "--grace-period", "1")
        wait_until(lambda: len(release.pods()) == 6, 60, "another is made")
        release.cluster.kubectl(
            "wait", "--for", "condition=Ready", "pods", "--all", "--timeout", "5m"
        )

    assert outcomes.pop("whole") >= 4
    assert sum(outcomes.values()) <= 4


def test_every_query_of_the_dashboard_and_the_alerts_finds_data(release):
    cluster = release.cluster
    dashboard = json.loads(release.rendered["ConfigMap", "wg-dashboard"]["data"]["workergate.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    (group,) = ask_prometheus(cluster, "rules")["groups"]
    # An alert's own query finds nothing while all is well, so each of its metrics is asked for.
    queries += re.findall(r"workergate_\w+", " ".join(rule["query"] for rule in group["rules"]))
    queries += re.findall(r"workergate_\w+", json.dumps(dashboard["templating"]))

    for query in queries:
        filled = query.replace("$namespace", cluster.namespace).replace("$__rate_interval", "5m")
        assert any(value == value for value in values_of(cluster, filled)), query
    assert [rule["health"] for rule in group["rules"]] == ["ok"] * 4
    assert values_of(cluster, 'workergate_ready{model="smol"}')
    print(f"{len(queries)} queries found data")


def test_without_traffic_it_scales_back_to_one(release):
    release.scale_by_the_figure("smol", until_replicas=1)

    assert len(release.workers("smol")) == 1
    assert "Paris" in run(*release.in_client(ASK))


def test_the_manuals_commands_work_in_a_pod(release):
    def workergate(container, *words):
        pod = name_of(release.workers("smol")[0])
        return release.cluster.kubectl("exec", pod, "-c", container, "--", "workergate", *words)

    assert "ready" in workergate("reporter", "status")
    assert "score" in workergate("bencher", "bench", "--output", "/tmp").lower()


def test_a_request_wakes_a_model_that_has_no_worker(release):
    with subprocess.Popen(
        release.in_client(ECHO), stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as asking:
        release.scale_by_the_figure("echo", until_replicas=1)

        assert json.loads(asking.communicate(timeout=120)[0]) == [{"say": 1}, "$(HOME) costs $$5"]


def test_a_failed_engine_makes_its_pod_unready_and_restarts_nothing(release):
    (pod,) = release.workers("echo")
    kubectl = release.cluster.kubectl
    in_engine = "exec", name_of(pod), "--container", "engine", "--"

    kubectl(*in_engine, "touch", "/workspace/sick")
    kubectl("wait", "--for", "condition=Ready=false", "pod", name_of(pod), "--timeout", "3m")
    time.sleep(70)  # longer than a liveness probe takes to give up
    kubectl(*in_engine, "rm", "/workspace/sick")
    kubectl("wait", "--for", "condition=Ready", "pod", name_of(pod), "--timeout", "1m")

    assert restarts(release.workers("echo")) == 0


def test_uninstalling_leaves_nothing(release):
    release.cluster.helm("uninstall", "wg")

    def is_gone():
        kinds = "pods,services,secrets,configmaps,networkpolicies,poddisruptionbudgets"
        return not [each for each in release.cluster.get(kinds)["items"] if "wg" in name_of(each)]

    wait_until(is_gone, 60, "all of the release is gone")
