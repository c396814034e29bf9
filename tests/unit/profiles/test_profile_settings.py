import pytest

from tests.support.profiles import profile_of
from workergate.errors import SetupError
from workergate.profiles.loader import ENGINE_EXIT_MARKER, built_in_names


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("openai", "vllm"),
        (" LLAMA ", "llama"),
        ("ComfyUI_JSON", "comfyui-json"),
        ("hello-world", "hello_world"),
    ],
)
def test_backend_is_taken_as_it_is_meant(typed, name):
    assert profile_of(BACKEND=typed).name == name


@pytest.mark.parametrize("name", built_in_names())
def test_the_engines_exit_is_fatal_whatever_the_markers_are_set_to(name):
    assert ENGINE_EXIT_MARKER in profile_of(BACKEND=name, MODEL_ERROR_LOG_MSGS="Oops").log.fatal


@pytest.mark.parametrize(
    ("env", "message"),
    [
        ({"BACKEND": "vlm"}, "BACKEND is 'vlm'; use one of ace, comfyui, .*, vllm, wan"),
        ({"BACKEND": ""}, "BACKEND is not set; use one of"),
        ({"BACKEND": "_openai"}, "use one of"),
        ({"ENGINE_PROFILE": "/nowhere/mine.yaml"}, "cannot read /nowhere/mine.yaml"),
        ({"BACKEND": "comfyui", "COMFY_MODEL": ""}, "COMFY_MODEL is not set"),
        ({"BACKEND": "ollama", "MODEL_NAME": ""}, "MODEL_NAME is not set"),
        ({"OPENAI_ROUTES": "/v1/chat"}, "OPENAI_ROUTES: '/v1/chat' .* use one of /v1/completions"),
        ({"BENCHMARK_ROUTE": "/v1/chat"}, "BENCHMARK_ROUTE '/v1/chat' .* use one of"),
        (
            {"OPENAI_ROUTES": "/v1/rerank", "BENCHMARK_ROUTE": "/v1/score"},
            "which OPENAI_ROUTES leaves out; use one of /v1/rerank",
        ),
        ({"BACKEND": "comfyui", "BENCHMARK_ROUTE": "/custom-workflow"}, "has no benchmark"),
    ],
)
def test_a_wrong_setting_names_the_choices(env, message):
    with pytest.raises(SetupError, match=message):
        profile_of(**{"BACKEND": "vllm"} | env)


def test_a_profile_can_require_a_variable_of_its_own(tmp_path, monkeypatch):
    (path := tmp_path / "mine.yaml").write_text("extends: vllm\nrequires: my_licence")
    with pytest.raises(SetupError, match="MY_LICENCE is not set"):
        profile_of(ENGINE_PROFILE=path)

    monkeypatch.setenv("MY_LICENCE", "yes")
    assert profile_of(ENGINE_PROFILE=path).requires == ("MY_LICENCE",)


def test_a_media_route_is_served_once_it_is_benchmarked_and_may_take_longer():
    plain = profile_of(BACKEND="vllm")
    video = profile_of(BACKEND="vllm", BENCHMARK_ROUTE="v1/Videos/sync/")

    assert {*plain.routes, "/v1/videos/sync"} == set(video.routes)
    assert (plain.benchmark_route, video.benchmark_route) == ("/v1/completions", "/v1/videos/sync")
    assert (plain.stall_seconds, video.stall_seconds) == (600, 14400)


def test_openai_routes_limits_what_is_served_and_benchmarked():
    profile = profile_of(BACKEND="llama", OPENAI_ROUTES="/v1/embeddings, v1/rerank,")

    assert list(profile.routes) == ["/v1/embeddings", "/v1/rerank"]
    assert profile.benchmark_route == "/v1/embeddings"


def test_settings_replace_the_profiles_values():
    profile = profile_of(
        BACKEND="vllm",
        MODEL_SERVER_URL="http://engine:1",
        MODEL_HEALTH_ENDPOINT="v1/models",
        MODEL_LOAD_LOG_MSG="Up\r\n\r\nRunning",
        MODEL_ERROR_LOG_MSGS="Oops\nRuntimeError: Engine",
        MODEL_INFO_LOG_MSGS="Fetching",
        MAX_QUEUE_TIME=0,
        STALL_SECONDS=5,
    )

    assert profile.health_url == "http://engine:1/v1/models"
    assert profile.health.needs_ready_line
    assert (profile.log.ready, profile.log.info) == (("Up", "Running"), ("Fetching",))
    assert profile.log.error == ("Oops", "RuntimeError: Engine")
    assert profile.log.fatal == ("RuntimeError: Engine", ENGINE_EXIT_MARKER)
    assert (profile.max_queue_time, profile.stall_seconds) == (0, 5)


def test_only_null_takes_its_control_port_and_health_url():
    env = {"NULL_CONTROL_PORT": 7000, "BACKEND_HEALTH_URL": "http://app:1/ok"}
    null, vllm = profile_of(BACKEND="null", **env), profile_of(BACKEND="vllm", **env)

    assert (null.release_port, null.health_url, null.engine_url) == (7000, "http://app:1/ok", None)
    assert (vllm.release_port, vllm.health_url) == (None, "http://127.0.0.1:18000/health")
