import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from scripts.base_images import derived_image
from scripts.containers import TEST_IMAGE, Compose
from scripts.model import model_file
from tests.kubernetes.cluster import cluster_with, wait_until
from tests.kubernetes.prometheus import prometheus_image, start_prometheus, values_of
from tests.support.chart import CHART, render

ECHO_PROFILE = """
health: {route: /health}
score: 100
routes: {/echo: {workload: 1}}
launch: {command: "python echo.py {host} {port}"}
"""
ECHO_SERVER = """
import os, sys
from aiohttp import web

async def echo(request):
    return web.json_response([await request.json(), os.environ["GREETING"]])

async def health(_):
    return web.Response(status=503 if os.path.exists("/workspace/sick") else 200)

app = web.Application()
app.add_routes([web.post("/echo", echo), web.get("/health", health)])
web.run_app(app, host=sys.argv[1], port=int(sys.argv[2]))
"""


class Release:
    """The chart as "wg", with real llama.cpp as "smol", and a profile of a user's own as "echo"."""

    def __init__(self, cluster, values):
        self.cluster = cluster
        self.values = values
        self.upgrade()
        # The cluster has neither KEDA nor the Prometheus Operator, so these are not installed.
        optional = {
            "monitoring": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
            "defaults": {"autoscaling": {"enabled": True, "maxReplicas": 3}},
        }
        self.rendered = render(values | optional, cluster.namespace)

    def upgrade(self):
        options = "--install", "--values", "-"
        self.cluster.helm("upgrade", "wg", CHART, *options, input=json.dumps(self.values))

    def pods(self, selector="app.kubernetes.io/instance=wg"):
        return self.cluster.get("pods", "--selector", selector)["items"]

    def workers(self, name):
        return self.pods(f"workergate/model={name}")

    def until_rolled_out(self):
        workers = (f"deployment/wg-worker-{name}" for name in self.values["models"])
        for each in ("statefulset/wg-redis", "statefulset/wg-router", *workers):
            self.cluster.kubectl("rollout", "status", each, "--timeout", "8m")

        def none_is_stopping():
            return not any("deletionTimestamp" in pod["metadata"] for pod in self.pods())

        wait_until(none_is_stopping, 60, "the old pods have gone")

    def scale_by_the_figure(self, name, until_replicas):
        """Stands in for KEDA: the ScaledObject's query, within its bounds, gives the replicas."""
        spec = self.rendered["ScaledObject", f"wg-worker-{name}"]["spec"]
        model, seen = self.values["models"][name], []

        def step():
            for figure in values_of(self.cluster, spec["triggers"][0]["metadata"]["query"]):
                seen.extend([figure] * (seen[-1:] != [figure]))
                wanted = min(max(int(figure), min(model["replicas"], 1)), spec["maxReplicaCount"])
                if wanted != model["replicas"]:
                    model["replicas"] = wanted
                    self.upgrade()
            return model["replicas"] == until_replicas

        wait_until(step, 240, f"{name} is scaled to {until_replicas}")
        print(f"{name}: the figure went {seen}, and the replicas are {until_replicas}")
        self.until_rolled_out()

    def in_client(self, code, *arguments):
        python = "exec", "--stdin", "client", "--", "/client/bin/python", "-c", code, *arguments
        return self.cluster.command("kubectl", *python)

    @contextlib.contextmanager
    def streaming(self, clients, tokens=24):
        """Gives a dict, which afterwards holds the count of each outcome."""
        code = Path(__file__).with_name("streams.py").read_text()
        command = self.in_client(code, clients, tokens)
        outcomes = {}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            yield outcomes
            outcomes |= json.loads(process.communicate(timeout=180)[0])
        print(f"{clients} streaming clients: {outcomes}")


def _client_pod(image):
    key = {"secretKeyRef": {"name": "wg-keys", "key": "api-key"}}
    container = {
        "name": "client",
        "image": image,
        "command": ["sleep", "infinity"],
        "env": [{"name": "OPENAI_API_KEY", "valueFrom": key}, {"name": "MODEL", "value": "smol"}],
    }
    spec = {"containers": [container], "terminationGracePeriodSeconds": 1}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "client"}, "spec": spec}


@pytest.fixture(scope="session")
def release():
    compose = Compose({"SERVICES_IMAGE": TEST_IMAGE, "BACKEND": "llama"})
    compose.prepare_images()
    python, redis, llama = (compose.variables[f"{n}_IMAGE"] for n in ("PYTHON", "REDIS", "ENGINE"))
    with_model = derived_image(
        "llama-with-model",
        llama,
        "COPY model.gguf /",
        fill_context=lambda context: shutil.copy(model_file(), context / "model.gguf"),
    )
    client = derived_image(
        "client", python, "RUN python3 -m venv /client && /client/bin/pip install openai"
    )
    llama_env = {"LLAMA_MODEL": "/model.gguf", "LLAMA_ARGS": "--threads 1 --ctx-size 4096"}
    values = {
        "image": TEST_IMAGE,
        "redisImage": redis,
        "redis": {"volume": {"emptyDir": {}}},  # the cluster may have no StorageClass
        "resources": {"requests": {"cpu": "10m"}},
        "router": {"targetUtilisation": 0.25},
        "models": {
            "smol": {
                "backend": "llama",
                "model": "smol",
                "image": with_model,
                "replicas": 1,
                "env": llama_env | {"BENCHMARK_SECONDS": 20},
            },
            "echo": {
                "profile": "local/echo.yaml",
                "files": {"echo.yaml": ECHO_PROFILE, "echo.py": ECHO_SERVER},
                "replicas": 0,
                "env": {"GREETING": "$(HOME) costs $$5", "PROBE_SECONDS": 1},
            },
        },
    }
    with cluster_with([TEST_IMAGE, redis, with_model, client, prometheus_image()]) as cluster:
        release = Release(cluster, values)
        cluster.create(_client_pod(client))
        start_prometheus(cluster, release.rendered)
        yield release


@pytest.fixture(autouse=True)
def output_if_it_fails(release, request):
    failed = request.session.testsfailed
    yield
    if request.session.testsfailed > failed:
        logs = "logs", "--selector", "app.kubernetes.io/instance=wg", "--all-containers", "--prefix"
        for arguments in (("get", "pods,events"), (*logs, "--tail", "15", "--ignore-errors")):
            subprocess.run(release.cluster.command("kubectl", *arguments), check=False)
