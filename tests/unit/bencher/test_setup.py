"""These tests check which changes to an engine outdate its score, and which do not."""

import os
import subprocess
import time

import pytest

from workergate.profiles.launch import environment_folder
from workergate.profiles.loader import load_profile
from workergate.runtime.restart_pipe import engine_pipe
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
    return read_setup(load_profile(settings), settings, env)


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
        ("--model /tmp/models/small", "--model /tmp/models/large"),
        ("--model-url https://h/a", "--model-url https://h/b"),
        ("--ms-per-token 1", "--ms-per-token 50"),
        ("--num-experts-per-token 2", "--num-experts-per-token 8"),
        ("--numa-bind 0", "--numa-bind 0-3"),
        ("", "--ip-adapter big"),
        ("", "--no-host"),
        ("--api-key k one.py", "--api-key k two.py"),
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
        ("", "--api-key one --hf_token=hf_abc"),
        ("", "PORT=1 HF_TOKEN=hf_abc"),
        ("--api-key -dash-first-key", "--api-key another"),
        ("-c 'serve --port 1'", "-c 'serve  --port 2'"),
    ],
)
def test_spelling_addresses_and_keys_are_no_change(before, now):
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
        ({"MODEL_SERVER_URL": "http://127.0.0.1:1", "VLLM_ARGS": "", "TERM": "vt100"}, False),
        ({"LLAMA_PORT_80_TCP_ADDR": "10.0.0.1", "LLAMA_SERVICE_PORT_HTTP": "80"}, False),
        ({"LLAMA_ARG_MODEL_URL": "https://h/a"}, True),
    ],
    ids=str,
)
def test_only_the_engines_own_variables_count(env, counts):
    card = {"CUDA_VISIBLE_DEVICES": "0"}

    assert changes(llama(**card), llama(**card | env)) == (changed("variables") if counts else "")


@pytest.mark.parametrize(
    ("backend", "name", "part"),
    [
        ("comfyui-json", "COMFYUI_ARGS", "arguments"),
        ("wan", "COMFYUI_ARGS", "arguments"),
        ("tgi", "QUANTIZE", "variables"),
        ("tgi", "NUM_SHARD", "variables"),
        ("tgi", "MAX_BATCH_TOTAL_TOKENS", "variables"),
        ("sglang", "SGL_ENABLE_JIT_DEEPGEMM", "variables"),
        ("vllm", "VLLM_CPU_OMP_THREADS_BIND", "variables"),
    ],
)
def test_each_engines_own_settings_count(backend, name, part):
    before, now = (setup_of("/s", BACKEND=backend, **{name: text}) for text in "12")

    assert changes(before, now) == changed(part)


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
        ({"outputs/1/seg0.ts": "1", "hf_cache/modules/a.py": "1", "cache/b/c.py": "1"}, {}, []),
        ({"cache/__init__.py": "1"}, {}, ["code"]),
    ],
)
def test_what_counts_of_a_users_own_server(tmp_path, files, env, parts):
    profile = {"ENGINE_PROFILE": str(tmp_path / "model.yaml")}
    write(tmp_path, FILES)
    before = setup_of(tmp_path, **profile)

    write(tmp_path, files)

    assert changes(before, setup_of(tmp_path, **profile, **env)) == changed(*parts)


def with_command(command):
    return {"model.yaml": PROFILE.replace("python server.py --config given.json", command)}


SCRIPT = with_command("sh -c 'python server.py -n ${THREADS} --config given.json; true'")
NESTED = {"requirements.txt": "-r a/b.txt", "a/b.txt": "-r c.txt", "a/c.txt": "-r b.txt\nx==1"}
READER = {"server.py": "'MODEL_URL', 'HF_REPO_ID', 'LORA_ID'"}
CROWD = {f"pictures/{number}/a.png": "" for number in range(2100)} | {"src/a/model.py": "1"}


@pytest.mark.parametrize(
    ("first", "files", "env", "parts"),
    [
        (SCRIPT, {}, {"THREADS": "1"}, ["variables"]),
        (SCRIPT, {"given.json": "[]"}, {}, ["code"]),
        (NESTED, {"a/c.txt": "-r b.txt\nx==2"}, {}, ["packages"]),
        (READER, {}, {"MODEL_URL": "https://h/a"}, ["variables"]),
        (READER, {}, {"HF_REPO_ID": "a/b"}, ["variables"]),
        (READER, {}, {"LORA_ID": "1"}, ["variables"]),
        (with_command("python server.py --to stats.json"), {"stats.json": "1"}, {}, []),
        (CROWD, {"src/a/model.py": "2"}, {}, ["code"]),
    ],
)
def test_what_counts_of_a_less_usual_server(tmp_path, first, files, env, parts):
    profile = {"ENGINE_PROFILE": str(tmp_path / "model.yaml")}
    write(tmp_path, FILES | first)
    before = setup_of(tmp_path, **profile)

    write(tmp_path, files)

    assert changes(before, setup_of(tmp_path, **profile, **env)) == changed(*parts)


@pytest.mark.parametrize(
    ("name", "warning"), [("a/{}.png", "too many entries"), ("{}/a.png", "too large to read")]
)
def test_a_folder_that_is_not_read_whole_is_warned_of(tmp_path, caplog, name, warning):
    write(tmp_path, FILES | {name.format(number): "" for number in range(2100)})

    setup_of(tmp_path, ENGINE_PROFILE=str(tmp_path / "model.yaml"))

    assert warning in caplog.text


def run_of(folder, written_while_loading):
    """Return the setup of a run that starts with the folder as it is."""
    started_at, pipe = time.time() - 50, engine_pipe(folder / "model.log")
    pipe.touch()
    for path in folder.rglob("*"):
        os.utime(path, (started_at, started_at))
    write(folder, written_while_loading)
    return setup_of(
        folder, ENGINE_PROFILE=str(folder / "model.yaml"), MODEL_LOG=str(folder / "model.log")
    )


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("server.py", "code"),
        ("given.json", "code"),
        ("model.yaml", "arguments"),
        ("requirements.txt", "packages"),
    ],
)
def test_a_file_that_is_saved_after_the_start_is_not_taken_for_what_runs(tmp_path, name, part):
    write(tmp_path, FILES)

    assert changes(run_of(tmp_path, {name: FILES[name]}), run_of(tmp_path, {})) == changed(part)


def test_what_a_server_writes_at_each_start_is_no_change(tmp_path):
    write(tmp_path, FILES)

    before, now = (run_of(tmp_path, {"given.json": text, "made_pb2.py": "1"}) for text in "12")

    assert before == now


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


def test_a_change_is_told_without_the_arguments_or_variables():
    before, now = (llama(LLAMA_ARGS=f"--pass {text}", LLAMA_PASS=text) for text in ("old", "new"))

    assert changes(before, now) == changed("arguments", "variables")
