import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from workergate.errors import SetupError
from workergate_cli.deploy.file import read_endpoint_file
from workergate_cli.deploy.flags import docker_flags, variables_in
from workergate_cli.deploy.release import release_of
from workergate_cli.deploy.secrets import hide, secrets_in

SECRET = "hf_c81d0b6e5a4f"
KEYS = {"name": "chat", "image": "team/worker:1", "gpus": "num_gpus=1"}


@pytest.fixture
def release(tmp_path):
    def read(environ=(), **keys):
        path, environ = tmp_path / "endpoint.yaml", dict(environ)
        path.write_text("".join(f"{k}: {v}\n" for k, v in (KEYS | keys).items() if v is not None))
        return release_of(read_endpoint_file(path, environ), environ, lambda *_: "c0ffee" * 6)

    return read


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"max_worker": 3}, "line 4: 'max_worker' is not a key here; did you mean max_workers"),
        ({"max_workers": 0}, "line 4: max_workers is not valid; use a whole number of 1 or more"),
        ({"cold_workers": 2}, "cold_workers is above max_workers"),
        ({"name": "a/b"}, "name must be"),
        ({"gpus": None}, "has no gpus"),
        ({"gpus": "gpu_name=RTX 4090"}, "_ for a space"),
        ({"gpus": "num_gpus=1 dph_totl<=0.5"}, "dph_totl, which Vast cannot .* is it dph_total"),
        ({"image": None}, "add an image or a repository"),
        ({"env": f"HF_TOKEN={SECRET}"}, "env is not valid"),
        ({"env": f"{{HF_TOKEN={SECRET}}}"}, "use `NAME: value`"),
        ({"registry": f"{{password:{SECRET}}}"}, "'password:...' is not a key"),
        ({"env": '{A: "${TYPO}"}'}, "A refers to TYPO, which is not set"),
        ({"env": f"{{A: pa${SECRET}}}"}, r"write \$\$ for a dollar sign"),
        ({"env": f'{{A: "{SECRET}\\n-e B=1"}}'}, "A holds a line break"),
        ({"env": f"""\n  A: {SECRET}" -e B='1"""}, "A has quotes that Vast would misread"),
        ({"env": f"{{MAX_CONCURRENCY: {SECRET}}}"}, "MAX_CONCURRENCY is not valid"),
        ({"env": f"{{VAST_API_KEY: {SECRET}}}"}, "a worker needs no VAST_API_KEY"),
        ({"env": '{A: "--key ${VAST_API_KEY}"}'}, "A holds your account's key"),
        ({"env": f"{{PASSWORD: *{SECRET}}}"}, "line 4: .* put the value in quotes"),
        ({"env": "{HF_TOKEN: ${HF_TOKEN}}"}, "line 4: .* put the value in quotes"),
        ({"repository": "{url: 'git@host:a', workergate: 'https://host/b'}"}, "use https://"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_quoted(release, keys, said):
    with pytest.raises(SetupError, match=said) as raised:
        release({"VAST_API_KEY": "the-accounts-key"}, **keys)

    assert SECRET not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "image", "tag"),
    [
        ("worker", "worker", "latest"),
        ("host:5000/team/worker", "host:5000/team/worker", "latest"),
        ("host:5000/worker:1.2-B", "host:5000/worker", "1.2-B"),
        ("worker:${TAG:-3}", "worker", "3"),
    ],
)
def test_the_tag_is_split_from_the_image(release, text, image, tag):
    template = release(image=text).template

    assert (template["image"], template["tag"]) == (image, tag)


def test_the_users_terms_win_over_the_usual_ones(release):
    search = release(gpus="GPU_RAM >= 24  gpu_name in [A, B] verified=any", disk_gb=70).search

    usual = "disk_space>=70 rentable=true rented=false"
    assert search == f"gpu_ram>=24 gpu_name in [A, B] verified=any {usual}"


def test_values_arrive_as_typed_and_the_port_follows_its_setting(release):
    flags = release(env="{a: 010, B: no, C: $$5, WORKER_PORT: 4000}").template["env"]

    assert flags.startswith("-p 4000:4000 -e A=010 -e B=no -e C='$5' ")


def test_the_version_follows_the_settings_but_gives_no_hint_of_a_secret(release):
    first, rotated, changed = (
        release({"T": token}, env=f'{{A: {a}, B: "${{T}}"}}')
        for token, a in ((SECRET, 1), ("another-secret", 1), (SECRET, 2))
    )

    assert first.version == rotated.version != changed.version
    assert first.template["name"] != rotated.template["name"]


@settings(max_examples=500)
@given(st.text(""" "'\\$`=-eA\t{é""", min_size=1, max_size=8).filter(lambda v: v == v.strip()))
def test_a_value_is_refused_or_stays_one_value_for_vasts_client_and_for_a_shell(value):
    from vastai.utils import parse_env

    variables = {"A": value, "B": "next one"}
    try:
        flags = docker_flags(3000, variables)
    except SetupError:
        assert set(value) & set("\"'\t")
        return

    assert parse_env(flags) == {"-p 3000:3000": "1"} | variables
    assert shlex.split(flags)[3::2] == [f"A={value}", "B=next one"]
    assert variables_in(flags) == variables


def test_json_and_quoted_words_can_be_written():
    flags = docker_flags(1, {"A": '{"a": 1}', "B": "--alias 'a b' -t 1"})

    assert flags == """-p 1:1 -e A='{"a": 1}' -e B="--alias 'a b' -t 1\""""


def test_a_secret_is_hidden_inside_a_value_and_when_it_is_cut():
    secrets = secrets_in(
        {"ARGS": "--api-key sk-123 --max-tokens 4096", "URL": "https://me:pw1@h", "A_TOKEN": SECRET}
    )

    text = hide(f"sk-123 4096 https://me:pw1@h {SECRET[:10]}", secrets)

    assert text == "<key> 4096 https://<key>@h <key>"
