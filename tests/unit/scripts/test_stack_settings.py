import pytest
from dotenv import dotenv_values

from scripts.cache import CHECKOUT
from scripts.stack_settings import checked, container_paths, given_variables, llama_model_file
from workergate.errors import SetupError
from workergate.settings import READERS


def test_every_setting_reaches_the_containers():
    assert READERS.keys() <= dotenv_values(CHECKOUT / "compose/settings.env").keys()


def test_the_shell_wins_over_the_file_and_empty_is_unset(tmp_path):
    file = tmp_path / ".env"
    file.write_text("max_sessions=3\nMAX_BODY_MB=5\nREPORT_ADDR=' '\nMY_HOOK=x\n")
    shell = {"MAX_SESSIONS": "4", "MAX_BODY_MB": "", "UNRELATED": "y"}

    given = given_variables(shell | {"WORKERGATE_ENV_FILE": str(file)})

    assert given == {"MAX_SESSIONS": "4", "MAX_BODY_MB": "5", "MY_HOOK": "x"}


@pytest.mark.parametrize(
    ("name", "typed", "plain"),
    [
        ("BACKEND", "vLLM", "vllm"),
        ("WORKER_PORT", "3100.0", "3100"),
        ("STATUS_HOST", "LocalHost", "127.0.0.1"),
        ("ROUTER_HOST", "::1", "[::1]"),
        ("ROUTER_API_KEY", "MiXed", "MiXed"),
    ],
)
def test_compose_gets_a_value_in_its_plainest_spelling(name, typed, plain):
    assert checked({name: typed})[0][name] == plain


def test_a_loopback_address_is_published_on_loopback():
    remote = {"REPORT_ADDR": "http://router"}

    assert checked(remote | {"PUBLIC_IPADDR": "localhost"})[0]["WORKER_HOST"] == "127.0.0.1"
    assert "WORKER_HOST" not in checked(remote | {"PUBLIC_IPADDR": "192.0.2.7"})[0]


def test_an_unknown_engine_is_refused_with_the_choices():
    with pytest.raises(SetupError, match=r"BACKEND is 'vlm'.*vllm"):
        checked({"BACKEND": "vlm"})


@pytest.mark.parametrize("name", ["BENCHMARK_JSON_PATH", "ROUTER_KEYS_FILE", "ROUTER_TEAMS_FILE"])
def test_a_file_must_be_where_the_containers_see_it(name):
    inside = {name: f"{CHECKOUT}/local/a/../b.json"}
    outside = {name: f"{CHECKOUT}/local/../b.json"}

    assert container_paths(inside) == {name: "local/b.json"}
    with pytest.raises(SetupError, match=rf"{name} is .* use local/b\.json"):
        container_paths(outside)


def test_a_model_is_a_file_that_exists_or_a_repository(tmp_path):
    (file := tmp_path / "model.gguf").touch()

    assert llama_model_file({"LLAMA_MODEL": str(file), "MODEL_NAME": "other"}) == file.resolve()
    assert llama_model_file({"MODEL_NAME": "owner/model-GGUF:Q8_0"}) is None
    with pytest.raises(SetupError, match=r"LLAMA_MODEL is 'absent\.gguf', but there is no such"):
        llama_model_file({"LLAMA_MODEL": "absent.gguf"})
