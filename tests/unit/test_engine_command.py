import msgspec
import pytest

from workergate.errors import SetupError
from workergate.profile_loader import built_in_names
from workergate_cli.container import prepare
from workergate_cli.engine_command import engine_command
from workergate_cli.images import engine_images, find_image

ADDRESS = ["--host", "127.0.0.1", "--port", "18000"]


def command(engine, url="http://127.0.0.1:18000", **environ):
    return engine_command(find_image(engine)[1], url, {"MODEL_NAME": "org/model"} | environ)


def vllm_arguments(**environ):
    return command("vllm", **environ).words[3 : -len(ADDRESS)]


def test_every_profile_has_an_image():
    assert sorted(engine_images()) == built_in_names()


def test_every_base_is_pinned():
    tags = {image.base.rpartition(":")[2] for image in engine_images().values()}

    assert all(any(character.isdigit() for character in tag) for tag in tags)


@pytest.mark.parametrize(
    ("typed", "name"), [(" VLLM ", "vllm"), ("openai", "vllm"), ("Hello-World", "hello_world")]
)
def test_an_engine_is_found_as_people_type_it(typed, name):
    assert find_image(typed)[0] == name


def test_the_engines_own_variable_wins_over_model_name():
    assert command("vllm", VLLM_MODEL=" other ").words == ["vllm", "serve", "other", *ADDRESS]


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
    assert command("vllm", MODEL_NAME="a b; {port}").words[2] == "a b; {port}"


def test_an_open_quote_is_named_without_showing_a_key():
    with pytest.raises(SetupError, match=r"VLLM_ARGS .*no closing quotation") as refusal:
        vllm_arguments(VLLM_ARGS="--api-key hunter2 --name 'x")

    assert "hunter2" not in str(refusal.value)


def test_arguments_from_the_file_follow_those_from_the_variable(tmp_path):
    file = tmp_path / "args.conf"
    file.write_bytes(b"\xef\xbb\xbf--b 2\r\n\r\n--c\r\n")
    image = msgspec.structs.replace(find_image("vllm")[1], arguments_file=str(file))

    started = engine_command(image, "http://localhost:9", {"MODEL_NAME": "m", "VLLM_ARGS": "--a"})

    assert started.words[3:-4] == ["--a", "--b", "2", "--c"]


@pytest.mark.parametrize("engine", ["vllm", "sglang", "llama", "trtllm"])
def test_the_loopback_address_comes_after_the_users_own(engine):
    exposed = {f"{engine.upper()}_ARGS": "--host 0.0.0.0 --port 1"}

    assert command(engine, **exposed).words[-8:] == ["--host", "0.0.0.0", "--port", "1", *ADDRESS]


@pytest.mark.parametrize(
    ("environ", "added"),
    [
        ({}, True),
        ({"AUTO_PARALLEL": "False"}, False),
        ({"USE_ALL_GPUS": "false"}, False),
        ({"AUTO_PARALLEL": "true", "USE_ALL_GPUS": "false"}, True),
        ({"VLLM_ARGS": "--data-parallel-size=2"}, False),
        ({"VLLM_ARGS": "-tp 2"}, False),
        ({"VLLM_ARGS": "--tpu"}, True),
    ],
)
def test_every_gpu_is_used_unless_the_user_chose(environ, added):
    words = vllm_arguments(GPU_COUNT="4", **environ)

    assert (words[-2:] == ["--tensor-parallel-size", "4"]) is added


@pytest.mark.parametrize(("model", "flag"), [("org/model-GGUF:Q8_0", "-hf"), ("/m/a.gguf", "-m")])
def test_llama_takes_a_model_from_the_hub_or_from_disk(model, flag):
    assert command("llama", LLAMA_MODEL=model).words[3:5] == [flag, model]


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

    prepare("vllm", environ)

    assert (environ["BACKEND"], environ["MODEL_NAME"]) == ("vllm", "b")
    assert [file.name for file in tmp_path.iterdir()] == ["engine.log.old"]
