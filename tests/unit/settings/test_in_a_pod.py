import os

import pytest

from tests.support.profiles import profile_of, settings_of
from workergate.errors import SetupError
from workergate.settings.env_file import load_env_files
from workergate_cli.launch.engine_command import engine_command

POD = {"KUBERNETES_SERVICE_HOST": "10.96.0.1", "REPORT_ADDR": "http://router:8080"}
LINK = "tcp://10.96.0.7:8080"


def test_what_kubernetes_injects_for_services_is_not_a_setting(tmp_path, monkeypatch):
    assert settings_of(ROUTER_PORT=LINK, WORKER_PORT=LINK, STATUS_PORT=LINK) == settings_of()

    profile, given = profile_of(BACKEND="vllm"), {"MODEL_NAME": "tiny", "VLLM_PORT": LINK}
    assert "VLLM_PORT" not in engine_command(profile.launch, profile.engine_url, given).environment

    monkeypatch.setenv("ROUTER_PORT", LINK)
    (tmp_path / "settings").write_text("ROUTER_PORT=8081")
    load_env_files(tmp_path / "settings")
    assert os.environ["ROUTER_PORT"] == "8081"


def test_each_pod_has_an_id_of_its_own_and_keeps_its_keys_in_redis():
    pods = [settings_of(**POD, PUBLIC_IPADDR=f"10.244.{n // 250}.{n % 250}") for n in range(1000)]

    assert len({pod.container_id for pod in pods}) == 1000
    assert (pods[0].in_a_pod, settings_of(REPORT_ADDR=POD["REPORT_ADDR"]).in_a_pod) == (True, False)
    assert settings_of(**POD, CONTAINER_ID=7).container_id == 7
    shared = settings_of(**POD, PUBLIC_IPADDR="10.244.0.1", REDIS_URL="redis://redis")
    assert (shared.container_id, shared.redis_namespace) == (
        pods[1].container_id,
        "3000@10.244.0.1",
    )


@pytest.mark.parametrize("name", ["REPORT_TO_ALL", "SCORE_GROUP"])
def test_what_is_for_our_routers_is_never_sent_to_vast(name):
    with pytest.raises(SetupError, match=name):
        settings_of(CONTAINER_ID=7, PUBLIC_IPADDR="10.0.0.1", VAST_TCP_PORT_3000=1, **{name: 1})
