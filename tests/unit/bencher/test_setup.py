"""Which changes to an engine outdate its score, and which do not."""

import json
import subprocess

import pytest

from workergate.profiles.launch import environment_folder
from workergate.profiles.loader import load_profile
from workergate.profiles.schema import Profile
from workergate.settings import read_settings
from workergate_bencher.engine.setup import changes, read_setup

ARGUMENTS = """-np 16 --ctx-size 4096 --extra '{"a": 1}'"""
PROFILE = """\
launch:
  command: python server.py --config given.json {host} {port}
  packages: [requirements.txt]
health: {route: /health}
routes: {/predict: {benchmark: {payload: {}}}}
"""
FILES = {
    "model.yaml": PROFILE,
    "server.py": 'import os\nSLOTS = os.environ["SLOTS"], os.environ["HOSTNAME"], "DB_PASSWORD"\n',
    "parts/model.py": "SIZE = 1\n",
    "given.json": "{}",
    "requirements.txt": "numpy==2.0\ntorch\n",
}


def setup_of(state_dir, **env):
    env = {"STATE_DIR": str(state_dir), "MODEL_NAME": "a"} | env
    settings = read_settings(env)
    profile = load_profile(settings)
    return read_setup(Profile(launch=profile.launch), settings, env, 1)  # it asks no engine


def llama(**env):
    return setup_of("/s", **{"BACKEND": "llama", "LLAMA_ARGS": ARGUMENTS} | env)


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())


def changed(*parts):
    return "; ".join(f"the engine's {part} changed" for part in parts)


@pytest.mark.parametrize(
    ("before", "now"),
    [
        ("-np 16", "-np 1"),
        ("-np 16", ""),
        ("-ngl -1", "-ngl -2"),
        ("-np 1 -np 2", "-np 2 -np 1"),
        ("--max-num-batched-tokens 8", "--max-num-batched-tokens 16"),
        ("--api-key a -np 1", "--api-key a -np 2"),
        ("--port 80 one.py", "--port 80 two.py"),
        ("-md /tmp/x/small.gguf", "-md /tmp/x/large.gguf"),
        ("-md /data/tmp/a", "-md /data/tmp/b"),
        ("-c 'serve --slots 1'", "-c 'serve --slots 2'"),
        ("-np 'unclosed 1", "-np 'unclosed 2"),
    ],
)
def test_other_arguments_are_a_change(before, now):
    assert changes(llama(LLAMA_ARGS=before), llama(LLAMA_ARGS=now)) == changed("arguments")


@pytest.mark.parametrize(
    ("before", "now"),
    [
        (ARGUMENTS, """  --extra='{"a":1}' \\\r\n --ctx_size=4096\t-np "16"\r\n"""),
        ("", "--port 8001 --host 0.0.0.0 --master-port=29500"),
        ("", "--api-key one two --hf-token=hf_abc -hft x --api-key-file /run/key"),
        ("--api-key -dash-first-key", "--api-key another"),
        ("--slot-save-path /tmp/tmpab12/", "--slot-save-path /tmp/tmpcd34"),
        ("-md /tmp/ab/small.gguf", "-md /tmp/cd/small.gguf"),
        ("--rpc 10.0.0.1:5001", "--rpc 10.0.0.1:5002"),
        ("--draft https://me:one@host/a", "--draft https://me:two@host/a"),
        ("-c 'serve --port 1'", "-c 'serve  --port 2'"),
    ],
)
def test_spelling_addresses_keys_and_temporary_folders_are_no_change(before, now):
    assert llama(LLAMA_ARGS=before) == llama(LLAMA_ARGS=now)


@pytest.mark.parametrize(
    ("env", "counts"),
    [
        ({"LLAMA_ARG_N_PARALLEL": "1"}, True),
        ({"GPU_COUNT": "2"}, True),
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, True),
        ({"CUDA_VISIBLE_DEVICES": "1"}, False),
        ({"LLAMA_API_KEY": "k", "ENGINE_API_KEY": "k", "HF_TOKEN": "t"}, False),
        ({"LLAMA_ARG_PORT": "1", "LLAMA_SERVICE_HOST": "10.0.0.1", "LLAMA_ARG_FIT": " "}, False),
        ({"MODEL_SERVER_URL": "http://127.0.0.1:1", "VLLM_ARGS": "-x", "TERM": "vt100"}, False),
    ],
    ids=str,
)
def test_only_the_engines_own_variables_count(env, counts):
    card = {"CUDA_VISIBLE_DEVICES": "0"}

    assert changes(llama(**card), llama(**card | env)) == (changed("variables") if counts else "")


def test_an_image_counts_where_it_is_known():
    cpu, gpu, own = (
        llama(WORKERGATE_ENGINE_IMAGE=name) for name in ("launch.cpu_image", "launch.image", "my:1")
    )

    assert "server-cuda" in changes(cpu, gpu)
    assert changes(cpu, own).endswith("to 'my:1'")
    assert not changes(cpu, llama())


@pytest.mark.parametrize(
    ("files", "env", "parts"),
    [
        ({"server.py": FILES["server.py"] + "sleep(1)"}, {}, ["code"]),
        ({"parts/model.py": "SIZE = 2"}, {}, ["code"]),
        ({"given.json": "[]"}, {}, ["code"]),
        ({"requirements.txt": "numpy==2.1\ntorch"}, {}, ["packages"]),
        ({"model.yaml": PROFILE.replace("{port}", "{port} -w 2")}, {}, ["arguments"]),
        ({}, {"SLOTS": "1"}, ["variables"]),
        ({}, {"HOSTNAME": "pod-7", "DB_PASSWORD": "x", "UNREAD": "1"}, []),
        ({name: "\ufeff" + text.replace("\n", "\r\n") for name, text in FILES.items()}, {}, []),
        ({"requirements.txt": "# why\nTorch\n\nnumpy == 2.0  # pinned"}, {}, []),
        ({"model.yaml": PROFILE + "description: Mine\n"}, {}, []),
        ({"out/1.json": "1", "run.log": "", ".cache/a.py": "1", "README.md": ""}, {}, []),
        ({"env/pyvenv.cfg": "", "env/a.py": "1"}, {}, []),
    ],
)
def test_what_counts_of_a_users_own_server(tmp_path, files, env, parts):
    profile = {"ENGINE_PROFILE": str(tmp_path / "model.yaml")}
    write(tmp_path, FILES)
    before = setup_of(tmp_path, **profile)

    write(tmp_path, files)

    assert changes(before, setup_of(tmp_path, **profile, **env)) == changed(*parts)


def test_a_package_that_was_installed_in_another_version_is_a_change(tmp_path):
    env = {"ENGINE_PROFILE": str(tmp_path / "model.yaml")}
    write(tmp_path, FILES)
    folder = environment_folder(load_profile(read_settings(env)).launch, tmp_path)
    (package := folder / "lib/python3.12/site-packages/torch-2.7.dist-info").mkdir(parents=True)
    before = setup_of(tmp_path, **env)

    package.rename(package.with_name("torch-2.8.dist-info"))

    assert changes(before, setup_of(tmp_path, **env)) == changed("packages")


def test_another_commit_of_the_repository_is_a_change(tmp_path):
    def commit():
        git = ["git", "-C", tmp_path / "worker-repo", "-c", "user.name=A", "-c", "user.email=a@b"]
        for words in ("init", "commit --allow-empty -m one", "checkout --detach"):
            subprocess.run([*git, *words.split()], check=True, capture_output=True)
        return setup_of(tmp_path, WORKER_REPO="https://me:password@example.com/a.git")

    write(tmp_path, {"worker-repo/worker.py": ""})

    assert changes(commit(), commit()).startswith("the engine's commit changed from")


def test_no_argument_or_variable_is_kept_as_text():
    setup = llama(LLAMA_ARGS="--unknown hunter2", LLAMA_UNKNOWN="hunter2")

    assert "hunter2" not in json.dumps(setup)
