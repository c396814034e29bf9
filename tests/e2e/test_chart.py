"""The Helm chart as it is rendered. `make test-kubernetes` runs it."""

import json
import os
import re
import subprocess
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import redis
import yaml

from scripts.base_images import promtool_image
from scripts.cache import run
from tests.support.chart import CHART, program, render
from tests.support.waiting import HOST, free_port, is_listening, until
from workergate import __version__
from workergate.errors import SetupError
from workergate.profiles.loader import built_in_names, read_built_in
from workergate.runtime.children import WORKER_SECRETS
from workergate.settings import read_router_settings, read_settings
from workergate_cli.launch.pod import Image, start_script

QWEN = {"backend": " vLLM", "model": "Qwen/Qwen3-8B", "gpus": 2}
SCALED = {"defaults": {"autoscaling": {"enabled": True}}, "monitoring": {"prometheusUrl": "any"}}
EVERYTHING = {
    "image": "ours:1",
    "defaults": {"env": {"MAX_QUEUE_TIME": 2.5}, "secretEnv": ["hub"]},
    "monitoring": {"enabled": True, "prometheusUrl": "http://prometheus:9090"},
    "models": {
        "qwen": QWEN | {"autoscaling": {"enabled": True, "minReplicas": 0}},
        "small": {"backend": "llama", "model": 'a "b": $(HOME)', "replicas": 0},
        "packed": {"profile": "/opt/model/mine.yaml", "image": "mine:1"},
    },
}


@pytest.fixture(scope="module")
def rendered():
    return render(EVERYTHING)


def pod_of(rendered, name):
    kind = "StatefulSet" if name in ("router", "redis") else "Deployment"
    return rendered[kind, f"wg-{name}"]["spec"]["template"]["spec"]


def containers_of(rendered, name):
    pod = pod_of(rendered, name)
    return {each["name"]: each for each in (*pod.get("initContainers", ()), *pod["containers"])}


def environment_of(container):
    given = {each["name"]: each.get("value", "10.0.0.7") for each in container["env"]}
    return {name: text.replace("$$", "$") for name, text in given.items()}


def test_the_routers_can_stand_in_front_of_vast_alone():
    vast = {"endpoints": {"Qwen/Qwen3-8B": "chat", "b": "my pictures"}, "existingSecret": "mine"}
    router = containers_of(render({"image": "ours:1", "vast": vast}), "router")["router"]

    settings = read_router_settings(environment_of(router))

    assert dict(settings.vast_endpoints) == vast["endpoints"]
    assert settings.fleet_name == "wg.team"
    (key,) = [each for each in router["env"] if each["name"] == "VAST_API_KEY"]
    assert key["valueFrom"]["secretKeyRef"] == {"name": "mine", "key": "api-key"}


def test_the_routers_keep_jobs_in_their_redis_unless_given_another_storage():
    def router_with(**values):
        rendered = render({"image": "ours:1", "models": {"m": QWEN}, "router": values})
        return containers_of(rendered, "router")["router"]

    usual = read_router_settings(environment_of(router_with()))
    on_s3 = router_with(env={"JOB_STORAGE": "s3://jobs"}, secretEnv=["aws"])
    given = read_router_settings(environment_of(on_s3))

    assert (usual.job_storage, usual.job_storage_mb) == ("redis", 100)
    assert (given.job_storage, given.job_storage_mb) == ("s3://jobs", 5000)
    assert on_s3["envFrom"] == [{"secretRef": {"name": "aws"}}]


def containers_for(model):
    return containers_of(render({"image": "ours:1", "models": {"m": model}}), "worker-m")


def script_of(containers, folder):
    prepare = containers["prepare"]
    return start_script(folder, Image(prepare["command"][-1]), environment_of(prepare))


def test_helm_finds_no_fault_and_the_version_is_the_packages():
    run(program("helm"), "lint", "--strict", CHART, "--values", "-", input=json.dumps(EVERYTHING))

    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == __version__


def test_a_pod_stops_in_the_order_of_compose_and_only_the_engine_is_unconfined(rendered):
    containers = containers_of(rendered, "worker-qwen")
    stopping = [name for name in reversed(containers) if name != "prepare"]
    engine = containers.pop("engine")

    assert stopping == ["proxy", "bencher", "engine", "reporter", "redis"]
    shared = containers_of(rendered, "router") | containers_of(rendered, "redis")
    for each in (*containers.values(), *shared.values()):
        confinement = each["securityContext"]
        assert (confinement["runAsNonRoot"], confinement["readOnlyRootFilesystem"]) == (True, True)
    assert not [key for key in engine if key.endswith("Probe")]
    assert "state" not in [mount["name"] for mount in engine["volumeMounts"]]
    assert "wg-keys" not in json.dumps(engine)


def test_a_running_pod_shares_neither_its_files_nor_its_packages(rendered):
    volumes = {each["name"]: each for each in pod_of(rendered, "worker-qwen")["volumes"]}
    containers = containers_of(rendered, "worker-qwen")

    def volume_at(container, path):
        (name,) = (m["name"] for m in container["volumeMounts"] if m["mountPath"] == path)
        return volumes[name]

    engine = containers["engine"]
    assert "emptyDir" in volume_at(engine, environment_of(engine)["STATE_DIR"])
    for name in ("engine", "proxy", "reporter", "bencher"):
        assert "emptyDir" in volume_at(containers[name], "/app/local")


def test_each_model_has_its_own_image_gpus_and_replicas(rendered):
    qwen, small = (
        containers_of(rendered, f"worker-{name}")["engine"] for name in ("qwen", "small")
    )

    assert (qwen["image"], qwen["resources"]) == (
        read_built_in("vllm").launch.image,
        {"limits": {"nvidia.com/gpu": 2}},
    )
    assert (small["image"], small["resources"]) == (read_built_in("llama").launch.cpu_image, {})
    assert containers_of(rendered, "worker-packed")["proxy"]["image"] == "mine:1"
    replicas = [
        rendered["Deployment", f"wg-worker-{n}"]["spec"].get("replicas")
        for n in EVERYTHING["models"]
    ]
    assert replicas == [None, 0, 1]


def test_the_services_can_read_their_settings_and_text_stays_text(rendered):
    worker = read_settings(environment_of(containers_of(rendered, "worker-small")["proxy"]))
    router = read_router_settings(environment_of(containers_of(rendered, "router")["router"]))

    assert (worker.model_name, worker.max_queue_time) == ('a "b": $(HOME)', 2.5)
    assert worker.worker_url == "http://10.0.0.7:3000"  # the routers share no root certificate
    assert set(router.router_models) == {"Qwen/Qwen3-8B", worker.model_name, "packed"}
    for number, address in enumerate(worker.report_addr):
        assert address == f"http://wg-router-{number}:8080"
        assert rendered["Service", f"wg-router-{number}"]["spec"]["publishNotReadyAddresses"]


@pytest.mark.parametrize("backend", built_in_names())
def test_every_built_in_engine_is_launched_as_its_profile_says(backend, tmp_path):
    model = {"backend": backend, "model": "it's one", "gpus": 1, "env": {"COMFY_MODEL": "sd3"}}
    containers, launch = containers_for(model), read_built_in(backend).launch

    script = script_of(containers, tmp_path)

    assert ("engine" in containers) is bool(launch.command)
    if launch.command:
        (tmp_path / "run-engine.sh").write_text('printf "%s\\n" "$@"')
        words = run("sh", "-c", script).splitlines()
        assert any(word.endswith("it's one") for word in words) is bool(launch.model_variable)
        assert not [word for word in words if "0.0.0.0" in word or "{" in word]


def test_the_engine_has_its_key_but_no_secret_of_the_workers_and_the_script_neither(tmp_path):
    env = {"ENGINE_API_KEY": " it's $ecret\n", "VAST_API_KEY": "the-account's"}
    containers = containers_for(QWEN | {"env": env, "secretEnv": ["more"]})
    engine, script = environment_of(containers["engine"]), script_of(containers, tmp_path)
    (tmp_path / "run-engine.sh").write_text('printf %s "$VLLM_API_KEY"')

    assert "ecret" not in script
    assert run("sh", "-c", script, env=engine | {"PATH": os.environ["PATH"]}) == "it's $ecret"
    assert [engine[name] for name in WORKER_SECRETS] == [""] * len(WORKER_SECRETS)


@pytest.mark.parametrize(
    ("router", "affinity"),
    [
        ({}, "ClientIP"),
        ({"serviceType": "LoadBalancer"}, "None"),
        ({"serviceType": "LoadBalancer", "sessionAffinity": "ClientIP"}, "ClientIP"),
    ],
)
def test_a_load_balancer_has_no_affinity_unless_asked_and_takes_annotations(router, affinity):
    values = EVERYTHING | {"router": router | {"serviceAnnotations": {"cloud/internal": True}}}

    service = render(values)["Service", "wg-gateway"]

    assert service["spec"]["sessionAffinity"] == affinity
    assert service["metadata"]["annotations"] == {"cloud/internal": "true"}


def test_tgi_downloads_to_the_workspace(tmp_path):
    script = script_of(containers_for(QWEN | {"backend": "tgi"}), tmp_path)

    assert "export HF_HOME=/workspace/.hf_home\n" in script


def test_a_profiles_own_launch_runs_in_the_engines_image_or_is_refused(tmp_path, monkeypatch):
    def script(model, launch):
        (tmp_path / "mine.yaml").write_text(f"extends: vllm\nlaunch: {launch}")
        containers = containers_for(model | {"profile": "mine.yaml"})
        return script_of(containers, tmp_path)

    monkeypatch.chdir(tmp_path)
    plain = script(QWEN, "{environment: {A: b}}")

    assert ("export A=b\n" in plain, "vllm serve" in plain, "python" in plain) == (
        True,
        True,
        False,
    )
    with pytest.raises(SetupError, match="need workergate"):
        script(QWEN, "{packages: [six]}")
    with pytest.raises(SetupError, match="image of its own"):
        script({"model": "any"}, "{environment: {A: b}}")


def test_values_mean_what_their_writer_meant():
    defaults = {"workspace": {"hostPath": {"path": "/m"}}, "nodeSelector": {"a": True, "b": 8}}
    slice_of_a_gpu = {"limits": {"nvidia.com/mig-1g.10gb": 1}}
    models = {
        "own": QWEN | {"workspace": {"emptyDir": {}}, "nodeSelector": {}},
        "slice": {"backend": "llama", "model": "m", "resources": slice_of_a_gpu},
        "none": {"backend": None, "env": {"https_proxy": "http://proxy"}},
    }
    rendered = render({"image": "ours:1", "defaults": defaults, "models": models})
    own, none = pod_of(rendered, "worker-own"), pod_of(rendered, "worker-none")

    assert (own["volumes"][-1], own["nodeSelector"]) == ({"name": "workspace", "emptyDir": {}}, {})
    assert none["nodeSelector"] == {"a": "true", "b": "8"}
    assert environment_of(none["containers"][0])["BACKEND"] == "null"
    engine = containers_of(rendered, "worker-slice")["engine"]
    assert engine["image"] == read_built_in("llama").launch.image
    assert "NVIDIA_VISIBLE_DEVICES" not in environment_of(engine)


def test_workers_already_report_to_a_router_that_is_added(rendered):
    more = render(EVERYTHING | {"router": {"replicas": 3}})

    assert pod_of(more, "worker-qwen") == pod_of(rendered, "worker-qwen")
    assert "wg-router-2:" in json.dumps(pod_of(more, "worker-qwen"))


def test_a_score_is_shared_only_among_pods_that_would_measure_the_same():
    def group(**changes):
        rendered = render({"image": "ours:1", "models": {"m": QWEN | changes}})
        return environment_of(containers_of(rendered, "worker-m")["bencher"])["SCORE_GROUP"]

    others = {"gpus": 4}, {"image": "newer"}, {"env": {"VLLM_ARGS": "--enforce-eager"}}

    assert group(replicas=5) == group()
    assert len({group(), *(group(**changes) for changes in others)}) == 4


def test_only_routers_reach_a_worker_and_no_empty_list_opens_a_port(rendered):
    def rules(rendered):
        ingress = rendered["NetworkPolicy", "wg-workers"]["spec"]["ingress"]
        return {rule["ports"][0]["port"]: rule["from"] for rule in ingress}

    routers = rendered["StatefulSet", "wg-router"]["spec"]["selector"]

    assert rules(rendered).keys() == {3000, 9300}
    closed = render(EVERYTHING | {"networkPolicy": {"monitoring": []}})
    assert rules(closed) == {3000: [{"podSelector": routers}]}


async def test_redis_takes_only_the_routers_password_and_keeps_its_data(rendered, tmp_path):
    """The containers' commands run here, with folders in place of their volumes."""

    def command(pod, name):
        volume = re.compile(r"(?<![^ <>])/(?=keys|password|config|data)")
        return [
            volume.sub(f"{tmp_path}/", word).replace("exec workergate router", "printenv REDIS_URL")
            for word in containers_of(rendered, pod)[name]["command"]
        ]

    for folder in ("keys", "password", "config", "data"):
        (tmp_path / folder).mkdir()
    (tmp_path / "keys/signing-key").write_text("any key")
    for name, text in rendered["ConfigMap", "wg-redis"]["data"].items():
        (tmp_path / "config" / name).write_text(text)
    port = free_port()
    run(*command("redis", "password"))
    url = run(*command("router", "router")).strip().replace("wg-redis:6379", f"{HOST}:{port}")

    # Redis would otherwise overwrite its command line once it has started.
    here = "--bind", HOST, "--port", str(port), "--set-proc-title", "no"

    for starts in (1, 2):
        server = subprocess.Popen([*command("redis", "redis"), *here])
        try:
            await until(lambda: is_listening(port))
            assert urlsplit(url).password not in Path(f"/proc/{server.pid}/cmdline").read_text()
            with redis.Redis.from_url(url) as router, redis.Redis(HOST, port) as stranger:
                assert router.incr("starts") == starts
                with pytest.raises(redis.AuthenticationError):
                    stranger.execute_command("GET", "starts")
        finally:
            server.kill()
            server.wait()


def test_only_routers_reach_redis_and_they_do_not_wait_for_it(rendered):
    policy = rendered["NetworkPolicy", "wg-redis"]["spec"]
    routers, server = (rendered["StatefulSet", f"wg-{n}"]["spec"] for n in ("router", "redis"))

    assert policy["podSelector"] == server["selector"]
    assert [rule["from"] for rule in policy["ingress"]] == [[{"podSelector": routers["selector"]}]]
    assert list(containers_of(rendered, "router")) == ["router"]


def test_redis_has_a_claim_or_another_volume_or_is_the_users_own():
    def with_redis(values):
        rendered = render(EVERYTHING | {"redis": values})
        return rendered, {kind for kind, name in rendered if name == "wg-redis"}

    claimed, _ = with_redis({"size": "5Gi", "storageClassName": "fast"})
    claim = claimed["PersistentVolumeClaim", "wg-redis"]["spec"]
    assert (claim["storageClassName"], claim["resources"]["requests"]["storage"]) == ("fast", "5Gi")

    assert "PersistentVolumeClaim" in with_redis(None)[1]  # as with an earlier chart's values

    unclaimed, kinds = with_redis({"volume": {"emptyDir": {}}})
    assert "PersistentVolumeClaim" not in kinds
    assert {"name": "data", "emptyDir": {}} in pod_of(unclaimed, "redis")["volumes"]

    own, kinds = with_redis({"existingSecret": "mine"})
    url = {"name": "REDIS_URL", "valueFrom": {"secretKeyRef": {"name": "mine", "key": "url"}}}
    assert (kinds, url in containers_of(own, "router")["router"]["env"]) == (set(), True)


def test_teams_reach_the_routers_as_they_were_given_and_restart_none(rendered):
    teams = {
        "red": {"share": 0.5, "tokens_per_month": 9_000_000, "models": ['a "b": #c']},
        "no": {},
    }

    changed = render(EVERYTHING | {"teams": teams})

    assert yaml.safe_load(changed["ConfigMap", "wg-teams"]["data"]["teams.yaml"]) == teams
    assert pod_of(changed, "router") == pod_of(rendered, "router")
    router = containers_of(changed, "router")["router"]
    assert environment_of(router)["ROUTER_TEAMS_FILE"] == "/teams/teams.yaml"
    assert {"name": "teams", "mountPath": "/teams"} in router["volumeMounts"]


def test_with_tls_everything_still_reaches_the_routers_and_no_worker_has_the_key():
    rendered = render(EVERYTHING | {"router": {"tlsSecret": "own", "tlsServerName": "a.example"}})
    router, worker = containers_of(rendered, "router")["router"], pod_of(rendered, "worker-qwen")

    assert read_router_settings(environment_of(router)).router_url == "https://127.0.0.1:8080"
    assert {router[f"{n}Probe"]["httpGet"]["scheme"] for n in ("readiness", "liveness")} == {
        "HTTPS"
    }
    for name in ("proxy", "reporter", "bencher"):
        service = containers_of(rendered, "worker-qwen")[name]
        settings = read_settings(environment_of(service))
        assert settings.report_addr[0] == "https://wg-router-0:8080"
        mount = {"name": "router-tls", "mountPath": str(settings.router_ca_file.parent)}
        assert settings.router_trust == (None, Path("/router-tls/ca.crt"), "a.example")
        assert mount in service["volumeMounts"]
    (secret,) = (each["secret"] for each in worker["volumes"] if "secret" in each)
    assert [item["key"] for item in secret["items"]] == ["ca.crt"]
    (scrape,) = rendered["PodMonitor", "wg-routers"]["spec"]["podMetricsEndpoints"]
    assert (scrape["scheme"], scrape["tlsConfig"]["serverName"]) == ("https", "a.example")
    assert scrape["tlsConfig"]["ca"] == {"secret": {"name": "own", "key": "ca.crt"}}
    default_key = next(each for each in router["env"] if each["name"] == "ROUTER_API_KEY")
    assert scrape["authorization"]["credentials"] == default_key["valueFrom"]["secretKeyRef"]


def test_a_public_certificate_is_verified_by_its_name_and_needs_no_secret_at_a_worker():
    router = {"tlsSecret": "own", "tlsServerName": "a.example", "tlsPublic": True}
    rendered = render(EVERYTHING | {"router": router})
    proxy = containers_of(rendered, "worker-qwen")["proxy"]

    assert read_settings(environment_of(proxy)).router_trust == (None, None, "a.example")
    assert "router-tls" not in json.dumps(pod_of(rendered, "worker-qwen"))
    (scrape,) = rendered["PodMonitor", "wg-routers"]["spec"]["podMetricsEndpoints"]
    assert scrape["tlsConfig"] == {"serverName": "a.example"}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"image": ""}, "image"),
        ({"models": {}}, "models"),
        ({"models": {"Qwen_3": QWEN}}, "Qwen_3"),
        ({"models": {"m": QWEN | {"gpu": 1}}}, "gpu"),
        ({"models": {"m": QWEN | {"backend": "vlm"}}}, "models.m: .* vllm"),
        ({"models": {"m": {"backend": "vllm"}}}, "give the model"),
        ({"models": {"m": QWEN | {"env": {"REPORT_ADDR": "x"}}}}, "cannot set REPORT_ADDR"),
        ({"models": {"m": QWEN | {"autoscaling": {"enabled": True}}}}, "prometheusUrl"),
        ({"models": {"m": QWEN | {"gpus": 0}}}, "give its gpus"),
        ({"keys": {"existingSecret": "wg-keys"}}, "Helm would delete"),
        ({"teams": {"red": {"share": 0}}}, "share"),
        ({"teams": {"red": {"tokens_per_month": 1.5}}}, "tokens_per_month"),
        ({"teams": {"red": {"rpm": 600}}}, "rpm"),
        ({"redis": {"size": "1GB"}}, "size"),
        ({"router": {"tlsSecret": "own"}}, "tlsServerName"),
        ({"router": {"replicas": 5}}, "maxReplicas"),
        (SCALED | {"models": {"a": QWEN, "b": QWEN}}, "autoscale only one"),
        (SCALED | {"models": {"m": QWEN | {"autoscaling": {"minReplicas": 5}}}}, "minReplicas"),
    ],
)
def test_a_mistake_in_the_values_is_named(changes, named):
    with pytest.raises(SetupError, match=f"(?s)failed:.*{named}"):
        render({"image": "ours:1", "models": {"m": QWEN}} | changes)


def test_the_manuals_values_render():
    manual = (CHART.parents[1] / "docs/deploy.md").read_text()
    first, *others = map(yaml.safe_load, re.findall(r"```yaml\n(.*?)```", manual, re.S))

    for values in ({}, *others):
        assert ("Service", "wg-gateway") in render(first | values)


@pytest.mark.docker
def test_each_alert_fires_for_its_fault_and_not_without_it(rendered, tmp_path):
    def fault(name, series):
        labels = {
            "namespace": "team",
            "model": "bad",
            **({"pod": "bad"} if "Ready" in name else {}),
        }
        rule = next(rule for rule in rules["groups"][0]["rules"] if rule["alert"] == name)
        firing = f'ALERTS{{alertname="{name}", alertstate="firing"}}'
        kept = ", ".join(f'{key}="{value}"' for key, value in labels.items())
        return {
            "input_series": [
                {
                    "series": f"workergate_{metric}{{{kept.replace('bad', model)}{more}}}",
                    "values": values,
                }
                for metric, more, *both in series
                for model, values in zip(("bad", "good"), both, strict=True)
            ],
            "promql_expr_test": [
                {
                    "expr": f"count by (model, severity) ({firing})",
                    "eval_time": "35m",
                    "exp_samples": [
                        {
                            "labels": f'{{model="bad", severity="{rule["labels"]["severity"]}"}}',
                            "value": 1,
                        }
                    ],
                }
            ],
        }

    rules, never, once = rendered["PrometheusRule", "wg-alerts"]["spec"], "0+0x40", "1+0x40"
    faults = {
        "WorkergateModelHasNoWorker": [
            ("gateway_workers_needed", "", once, never),
            ("gateway_workers", "", never, never),
        ],
        "WorkergateModelOverloaded": [
            ("gateway_demand_workers", "", once, once),
            ("gateway_workers", "", once, "2+0x40"),
        ],
        "WorkergateRequestsFail": [
            ("gateway_requests_total", ', status="502"', "0+10x40", "0+1x40"),
            ("gateway_requests_total", ', status="200"', "0+90x40", "0+99x40"),
        ],
        "WorkergateWorkerNotReady": [("ready", "", never, once)],
    }
    tests = [fault(name, series) | {"interval": "1m"} for name, series in faults.items()]
    (tmp_path / "rules.json").write_text(json.dumps(rules))
    (tmp_path / "tests.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": tests}))

    docker = "docker", "run", "--rm", "--network=none", "--volume", f"{tmp_path}:/it:ro"
    promtool = *docker, promtool_image(), "promtool"
    assert f"{len(faults)} rules" in run(*promtool, "check", "rules", "/it/rules.json")
    assert "SUCCESS" in run(*promtool, "test", "rules", "/it/tests.json")
