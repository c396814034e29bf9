import pytest

from tests.support.profiles import profile_of
from workergate.profiles.loader import built_in_names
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


def test_every_built_in_engine_has_a_list():
    profiles = [profile_of(BACKEND=name) for name in built_in_names()]

    assert [each.name for each in profiles if each.on_close_routes is None] == ["null"]


@pytest.mark.parametrize(
    ("text", "allowed"),
    [
        ("extends: vllm", "/v1/completions"),
        ("extends: vllm\non_close_routes: [/bye]", "/bye"),
        ("engine_url: http://engine:1\nscore: 1\nhealth: {route: /ok}\nroutes: {/a: {}}", "/a"),
    ],
)
def test_a_users_profile_allows_no_path_that_it_does_not_name(tmp_path, text, allowed):
    (mine := tmp_path / "mine.yaml").write_text(text)
    profile = profile_of(ENGINE_PROFILE=mine)

    assert close_path(f"{allowed}?all", profile) == f"{allowed}?all"
    with pytest.raises(ValueError, match=f"allows {allowed}.*ON_CLOSE_ROUTES"):
        close_path("/v1/load_lora_adapter", profile)


def test_the_variable_replaces_the_profiles_list():
    profile = profile_of(BACKEND="vllm", ON_CLOSE_ROUTES="bye, /cleanup/")

    assert [close_path(path, profile) for path in ("/bye", "/cleanup")] == ["/bye", "/cleanup"]
    with pytest.raises(ValueError, match="allows /bye, /cleanup"):
        close_path("/v1/completions", profile)
