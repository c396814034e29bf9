from pathlib import Path

import msgspec
import pytest

from workergate.errors import SetupError
from workergate.profiles.loader import built_in_names, read_built_in
from workergate_cli.launch.container import prepare
from workergate_cli.launch.engine_command import engine_command
from workergate_cli.launch.preflight import begin_model_log

ADDRESS = ["--host", "127.0.0.1", "--port", "18000"]


def command(engine, url="http://127.0.0.1:18000", **environ):
    return engine_command(read_built_in(engine).launch, url, {"MODEL_NAME": "org/model"} | environ)


def after_serve(started):
    return started.words[started.words.index("serve") + 1 :]


def vllm_arguments(**environ):
    return after_serve(command("vllm", **environ))[1 : -len(ADDRESS)]


@pytest.mark.parametrize("name", built_in_names())
def test_every_profile_has_a_pinned_image(name):
    tag = read_built_in(name).launch.image.rpartition(":")[2]

    assert any(character.isdigit() for character in tag)


@pytest.mark.parametrize(
    ("typed", "name"), [(" VLLM ", "vllm"), ("openai", "vllm"), ("Hello-World", "hello_world")]
)
def test_an_engine_is_found_as_people_type_it(typed, name):
    assert read_built_in(typed).name == name


def test_the_engines_own_variable_wins_over_model_name():
    assert after_serve(command("vllm", VLLM_MODEL=" other ")) == ["other", *ADDRESS]


def test_a_missing_model_is_named():
    with pytest.raises(SetupError, match="MODEL_NAME is not set"):
        command("sglang", MODEL_NAME=" ")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", []),
        ("  --a  1\r\n--b\r\n", ["--a", "1", "--b"]),
        ("--a 1 \\\r\n  --b \\\n  --c", ["--a", "1", "--b", "--c"]),
        ("""--config '{"model": "{port}"}'""", ["--config", '{"model": "{port}"}']),
        ("$(reboot); `id` * #1 $HOME", ["$(reboot);", "`id`", "*", "#1", "$HOME"]),
    ],
)
def test_arguments_are_split_as_a_shell_would_and_stay_text(text, words):
    assert vllm_arguments(VLLM_ARGS=text) == words


def test_a_model_name_stays_one_word():
    assert after_serve(command("vllm", MODEL_NAME="a b; {port}"))[0] == "a b; {port}"


def test_an_open_quote_is_named_without_showing_a_key():
    with pytest.raises(SetupError, match=r"VLLM_ARGS .*no closing quotation") as refusal:
        vllm_arguments(VLLM_ARGS="--api-key hunter2 --name 'x")

    assert "hunter2" not in str(refusal.value)


def test_arguments_from_the_file_follow_those_from_the_variable(tmp_path):
    file = tmp_path / "args.conf"
    file.write_bytes(b"\xef\xbb\xbf--b 2\r\n\r\n--c\r\n")
    image = msgspec.structs.replace(read_built_in("vllm").launch, arguments_file=str(file))

    started = engine_command(image, "http://localhost:9", {"MODEL_NAME": "m", "VLLM_ARGS": "--a"})

    assert after_serve(started)[1:-4] == ["--a", "--b", "2", "--c"]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama", "trtllm"])
def test_the_loopback_address_comes_after_the_users_own(engine):
    exposed = {f"{engine.upper()}_ARGS": "--host 0.0.0.0 --port 1"}

    assert command(engine, **exposed).words[-8:] == ["--host", "0.0.0.0", "--port", "1", *ADDRESS]


def test_vllm_is_given_the_engines_key_if_there_is_one():
    assert command("vllm", ENGINE_API_KEY=" k ").environment["VLLM_API_KEY"] == "k"
    assert "VLLM_API_KEY" not in command("vllm").environment


def test_downloads_go_to_the_workspace_unless_the_user_chose():
    environment = command("vllm", WORKSPACE_DIR="/data", VLLM_CACHE_ROOT="/mine").environment

    assert (environment["HF_HOME"], environment["VLLM_CACHE_ROOT"]) == ("/data/.hf_home", "/mine")


def test_an_engine_on_another_host_is_refused():
    with pytest.raises(SetupError, match=r"MODEL_SERVER_URL .* runs its own engine"):
        command("vllm", url="http://engine.test:8000")


def test_the_worker_hears_of_the_engines_model_and_never_of_the_last_boots_log(tmp_path):
    log = tmp_path / "engine.log"
    log.write_text("Application startup complete.\n")
    environ = {"MODEL_NAME": "a", "VLLM_MODEL": "b", "MODEL_LOG": str(log), "BACKEND": ""}

    command = prepare("vllm", environ)
    begin_model_log(Path(command.environment["MODEL_LOG"]))

    assert (environ["BACKEND"], environ["MODEL_NAME"]) == ("vllm", "b")
    assert [file.name for file in tmp_path.iterdir()] == ["engine.log.old"]
