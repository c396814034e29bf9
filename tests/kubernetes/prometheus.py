"""A real Prometheus in the cluster, which scrapes as the chart's PodMonitors say.

The Prometheus Operator would write this configuration; `_scrape_config` stands in for it.
"""

import json
import re
import shutil
from urllib.parse import urlencode

from scripts.base_images import debian_image, derived_image
from scripts.programs import conda_environment

_PACKAGE = "prometheus=2.34.0"  # Debian's build cannot find pods
_POD = "__meta_kubernetes_pod"


def prometheus_image():
    def copy(context):
        shutil.copy(conda_environment(_PACKAGE) / "bin/prometheus", context)

    steps = f"# {_PACKAGE}", "COPY prometheus /usr/local/bin/"
    return derived_image("prometheus", debian_image(), *steps, fill_context=copy)


def _scrape_config(monitor, namespace):
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    kept = {
        f"{_POD}_label_{re.sub(r'[./]', '_', name)}": value
        for name, value in monitor["spec"]["selector"]["matchLabels"].items()
    } | {f"{_POD}_container_port_name": endpoint["port"]}
    copied = {"__meta_kubernetes_namespace": "namespace", f"{_POD}_name": "pod"} | {
        each["sourceLabels"][0]: each["targetLabel"] for each in endpoint.get("relabelings", ())
    }
    config = {
        "job_name": monitor["metadata"]["name"],
        "scrape_interval": endpoint["interval"],
        "kubernetes_sd_configs": [{"role": "pod", "namespaces": {"names": [namespace]}}],
        "relabel_configs": [
            *({"source_labels": [n], "regex": v, "action": "keep"} for n, v in kept.items()),
            *({"source_labels": [source], "target_label": to} for source, to in copied.items()),
        ],
    }
    if secret := endpoint.get("authorization", {}).get("credentials"):
        config["authorization"] = {"credentials_file": f"/{secret['name']}/{secret['key']}"}
    return config


def start_prometheus(cluster, rendered):
    monitors = [each for (kind, _), each in rendered.items() if kind == "PodMonitor"]
    config = {
        "global": {"evaluation_interval": "10s"},
        "rule_files": ["alerts.json"],
        "scrape_configs": [_scrape_config(each, cluster.namespace) for each in monitors],
    }
    files = {"config.json": config, "alerts.json": rendered["PrometheusRule", "wg-alerts"]["spec"]}
    data = {name: json.dumps(content) for name, content in files.items()}
    name = {"name": "prometheus", "labels": {"app.kubernetes.io/name": "prometheus"}}
    container = {
        "name": "prometheus",
        "image": prometheus_image(),
        "command": ["prometheus", "--config.file=/config/config.json", "--storage.tsdb.path=/tmp"],
        "volumeMounts": [{"name": each, "mountPath": f"/{each}"} for each in ("config", "wg-keys")],
    }
    volumes = [
        {"name": "config", "configMap": {"name": "prometheus"}},
        {"name": "wg-keys", "secret": {"secretName": "wg-keys"}},
    ]
    cluster.kubectl("create", "role", "pods", "--verb", "get,list,watch", "--resource", "pods")
    account = f"--serviceaccount={cluster.namespace}:default"
    cluster.kubectl("create", "rolebinding", "pods", "--role", "pods", account)
    spec = {"containers": [container], "volumes": volumes}
    cluster.create(
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": name, "data": data},
        {"apiVersion": "v1", "kind": "Pod", "metadata": name, "spec": spec},
    )


def ask_prometheus(cluster, path, **query):
    pod = f"/api/v1/namespaces/{cluster.namespace}/pods/prometheus:9090/proxy"
    reply = cluster.kubectl("get", "--raw", f"{pod}/api/v1/{path}?{urlencode(query)}")
    return json.loads(reply)["data"]


def values_of(cluster, query):
    found = ask_prometheus(cluster, "query", query=query)["result"]
    return [float(each["value"][1]) for each in found]
