import pytest
from msgspec.structs import replace

from tests.support.profiles import profile_of
from workergate_proxy.sessions.close_routes import close_path

SGLANG = profile_of(BACKEND="sglang", MODEL_SERVER_URL="http://engine:18000")


@pytest.mark.parametrize(
    "given",
    [
        "/close_session",
        "close_session",
        "http://engine:18000/close_session",
        "http://localhost:18000/close_session",
    ],
)
def test_a_listed_path_may_be_spelt_as_the_pyworker_takes_it(given):
    assert close_path(given, SGLANG) == "/close_session"


@pytest.mark.parametrize(
    "given",
    [
        *("/update_weights_from_disk", "/close_session/../flush_cache", "/close_session x"),
        *("http://other:18000/close_session", "//engine:1/close_session", "http://engine:x/"),
    ],
)
def test_any_other_is_refused(given):
    with pytest.raises(ValueError, match=r"allows|expected a path|Port"):
        close_path(given, SGLANG)


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("extends: vllm", "/v1/completions, /v1/chat/completions"),
        ("extends: vllm\non_close_routes: [/bye]", "/bye"),
        (
            "engine_url: http://engine:1\nscore: 1\nhealth: {route: /ok}\nroutes: {/a: {}}",
            "no path",
        ),
    ],
)
def test_a_users_profile_allows_only_the_paths_that_it_lists_or_inherits(tmp_path, text, allowed):
    (mine := tmp_path / "mine.yaml").write_text(text)

    with pytest.raises(ValueError, match=f"allows {allowed}; .*ON_CLOSE_ROUTES"):
        close_path("/v1/load_lora_adapter", profile_of(ENGINE_PROFILE=mine))


@pytest.mark.parametrize("worker", [{"BACKEND": "vllm"}, {"WORKER_FILE": "worker.py"}])
def test_the_variable_lists_the_paths_for_a_profile_or_a_hosted_file(tmp_path, worker):
    profile = profile_of(**worker, STATE_DIR=tmp_path, ON_CLOSE_ROUTES="bye, /cleanup/")
    profile = replace(profile, engine_url="http://engine:1")  # a hosted file names it later

    assert close_path("/bye", profile) == "/bye"
    assert close_path("/cleanup?all", profile) == "/cleanup?all"
    with pytest.raises(ValueError, match="allows /bye, /cleanup;"):
        close_path("/v1/completions", profile)
