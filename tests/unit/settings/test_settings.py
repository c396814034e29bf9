import codecs
import re
from pathlib import Path

import pytest

from workergate.errors import SetupError
from workergate.settings import READERS, read_settings
from workergate.settings.env_file import read_env_file
from workergate.settings.keys import kept_secret, master_token
from workergate.settings.redaction import is_secret, without_secrets
from workergate_cli.launch.boot_error import boot_error_addresses, boot_error_status

VAST = {"CONTAINER_ID": "77", "PUBLIC_IPADDR": "203.0.113.7", "VAST_TCP_PORT_3000": "40123"}


def test_without_settings_everything_stays_on_this_machine():
    settings = read_settings({})

    assert settings.bundled_router
    assert settings.report_addr == ("http://127.0.0.1:8080",)
    assert (settings.worker_host, settings.worker_url) == ("127.0.0.1", "http://127.0.0.1:3000")
    assert settings.drain_seconds == 120


def test_vasts_variables_choose_vast_with_tls_and_a_short_grace():
    settings = read_settings(VAST)

    assert settings.report_addr == ("https://run.vast.ai",)
    assert (settings.worker_host, settings.worker_url) == ("0.0.0.0", "https://203.0.113.7:40123")
    assert settings.sign_cert_url == "https://console.vast.ai/api/v0/sign_cert"
    assert (settings.drain_seconds, settings.state_dir) == (8, Path("/workspace/workergate"))


def test_another_control_plane_never_sends_anything_to_vast():
    settings = read_settings(VAST | {"REPORT_ADDR": "http://127.0.0.1:9", "USE_SSL": "true"})

    assert settings.sign_cert_url == "http://127.0.0.1:9/api/v0/sign_cert"


@pytest.mark.parametrize("missing", ["PUBLIC_IPADDR", "VAST_TCP_PORT_3000"])
def test_vast_needs_its_variables(missing):
    with pytest.raises(SetupError, match=f"{missing} is not set"):
        read_settings({name: value for name, value in VAST.items() if name != missing})


@pytest.mark.parametrize(
    ("name", "typed", "clean"),
    [
        ("BACKEND", " vLLM\r", "vllm"),
        ("USE_SSL", "TRUE ", "true"),
        ("UNSECURED", "No", "false"),
        ("WORKER_PORT", " 3005 ", "3005"),
        ("WORKER_PORT", "", "3000"),
        ("BENCHMARK_MODE", "Fixed", "fixed"),
        ("MODEL_SERVER_URL", "HTTP://Engine:8000/", "http://engine:8000"),
        ("REPORT_ADDR", " http://a/ , http://b// ,", "http://a,http://b"),
        ("OPENAI_ROUTES", "v1/embeddings/, /v1/rerank", "/v1/embeddings,/v1/rerank"),
        ("STATE_DIR", "/tmp/state/ ", "/tmp/state"),
        ("MODEL_ERROR_LOG_MSGS", "one\r\n\r\ntwo\r\n", "one\ntwo"),
    ],
)
def test_a_loosely_typed_value_reads_like_a_clean_one(name, typed, clean):
    assert read_settings({name: typed}) == read_settings({name: clean})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("WORKER_PORT", "three-thousand"),
        ("WORKER_PORT", "70000"),
        ("WORKER_PORT", "65535"),
        ("MAX_CONCURRENCY", "0"),
        ("MAX_CONCURRENCY", "1.5"),
        ("MAX_QUEUE_TIME", "nan"),
        ("MAX_QUEUE_TIME", "1,5"),
        ("KV_CEILING", "90"),
        ("DRAIN_SECONDS", "9999999999"),
        ("USE_SSL", "maybe"),
        ("PROTOCOL_VERSION", "2"),
        ("MODEL_SERVER_URL", "localhost:8000"),
        ("MODEL_SERVER_URL", "http://host:port"),
        ("MODEL_SERVER_URL", "http://a..b"),
        ("REPORT_ADDR", ","),
        ("PUBLIC_IPADDR", "http://203.0.113.7"),
        ("PUBLIC_IPADDR", "203.0.113.7:80"),
        ("WORKER_HOST", "a..b"),
        ("REDIS_URL", "localhost"),
        ("REDIS_URL", "redis://host:port"),
        ("TLS_CERT_FILE", "/only/one"),
        ("STATE_DIR", "/" + "long" * 30),
        ("MAX_BODY_MB", "600"),
    ],
)
def test_a_bad_value_names_its_variable(name, value):
    with pytest.raises(SetupError, match=name):
        read_settings({name: value})


@pytest.mark.parametrize(
    ("name", "value"),
    [("ENGINE_API_KEY", "hunter2\nX: y"), ("MODEL_SERVER_URL", "http://me:hunter2@host")],
)
def test_a_bad_secret_is_not_quoted(name, value):
    with pytest.raises(SetupError) as caught:
        read_settings({name: value})

    assert "hunter2" not in str(caught.value)


def test_every_variable_is_documented():
    manual = (Path(__file__).parents[3] / "docs/settings.md").read_text()

    assert READERS.keys() - set(re.findall(r"`([A-Z\d_]+)`", manual)) == set()


@pytest.mark.parametrize(
    "saved",
    [
        b"BACKEND=llama\nWORKER_PORT=3005\n",
        codecs.BOM_UTF8 + b"BACKEND=llama\r\n\r\nWORKER_PORT=3005",
        b"# mine\n  backend = llama  \nexport Worker_Port='3005' # why\n",
    ],
)
def test_an_env_file_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / ".env").write_bytes(saved)

    assert read_env_file(tmp_path / ".env") == {"BACKEND": "llama", "WORKER_PORT": "3005"}


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (b"A=1\n\nBACKEND llama\n", "line 3"),
        (b"A=1\nBACKEND: llama\n", "line 2"),
        (b"'A=B'=c\n", "line 1"),
        ("BACKEND=llama\n".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_broken_env_file_names_the_cause(tmp_path, saved, message):
    (tmp_path / ".env").write_bytes(saved)

    with pytest.raises(SetupError, match=message):
        read_env_file(tmp_path / ".env")


@pytest.mark.parametrize(
    ("environ", "addresses"),
    [
        ({}, []),
        ({"CONTAINER_ID": "7"}, ["https://run.vast.ai"]),
        ({"CONTAINER_ID": "7", "REPORT_ADDR": "oops, http://b/"}, ["http://b"]),
        ({"CONTAINER_ID": "7", "REPORT_ADDR": "oops"}, []),
    ],
)
def test_a_boot_error_goes_to_each_usable_address(environ, addresses):
    assert boot_error_addresses(environ) == addresses


def test_a_boot_error_keeps_the_settings_that_are_usable():
    status = boot_error_status({"CONTAINER_ID": "7", "MASTER_TOKEN": "t", "USE_SSL": "?"}, "why")

    assert status == {"id": 7, "mtoken": "t", "version": "1.1.0", "url": "", "error_msg": "why"}


def test_a_generated_secret_is_kept_and_private(tmp_path):
    path = tmp_path / "new/secret"

    assert kept_secret(path) == kept_secret(path) == path.read_text()
    assert path.stat().st_mode & 0o777 == 0o600


def test_only_the_bundled_router_gets_a_generated_token(state_dir):
    assert master_token(read_settings({"STATE_DIR": str(state_dir)}))
    assert not master_token(read_settings({"STATE_DIR": str(state_dir), "REPORT_ADDR": "http://a"}))


def test_log_settings_that_are_meant_for_the_engine_are_a_warning():
    settings = read_settings({"LOG_LEVEL": "trace", "LOG_FORMAT": "%(message)s"})

    assert (settings.log_level, settings.log_format) == ("info", "text")
    assert [warning.split()[0] for warning in settings.warnings] == ["LOG_LEVEL", "LOG_FORMAT"]
    assert read_settings({"LOG_LEVEL": "WARN"}).log_level == "warning"


@pytest.mark.parametrize("value", ["# fill in", "#", "#fill in", "## my key"])
def test_a_comment_that_compose_took_for_a_value_is_named(value):
    with pytest.raises(SetupError, match="ROUTER_API_KEY holds a comment"):
        read_settings({"ROUTER_API_KEY": value})


def test_a_value_may_begin_with_a_hash():
    settings = read_settings({"ROUTER_API_KEY": "#x9", "MODEL_LOAD_LOG_MSG": "# Ready"})

    assert (settings.bundled_router.router_api_key, settings.model_load_log_msg) == (
        "#x9",
        ("# Ready",),
    )


def test_single_quotes_keep_a_value_as_it_is_typed(tmp_path):
    (tmp_path / ".env").write_text("A=1\nB='${A} $A \\\\n it\\'s' # why\nC=\"${A}\"\nD=${NO:-2}\n")

    assert read_env_file(tmp_path / ".env") == {
        "A": "1",
        "B": "${A} $A \\\\n it's",
        "C": "1",
        "D": "2",
    }


def test_no_secret_is_in_the_settings_repr():
    names = ("ENGINE_API_KEY", "ENGINE_METRICS_KEY", "MASTER_TOKEN", "ROUTER_API_KEY")
    settings = read_settings(dict.fromkeys(names, "hush") | {"REDIS_URL": "redis://:hush@host"})

    assert "hush" not in f"{settings!r} {settings} {settings.__rich_repr__()}"
    assert "worker_port=3000" in repr(settings)


def test_every_setting_that_is_named_like_a_secret_is_text_and_is_hidden(monkeypatch):
    for name in filter(is_secret, READERS):
        with monkeypatch.context() as environment:
            environment.setenv(name, secret := "redis://hush" if name == "REDIS_URL" else "hush")
            settings = read_settings({name: secret})

            assert without_secrets(f"at {secret}.", settings) == "at <key>.", name
    assert without_secrets("True False None 0 1", read_settings({})) == "True False None 0 1"
