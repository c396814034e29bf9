"""The scripts in images/, around engines that are a line of shell."""

import os
import signal
import subprocess
import sys

import pytest

from tests.support.waiting import until
from workergate.profiles.loader import read_built_in
from workergate.runtime.paths import IMAGES_DIR

EXITED = "workergate: the engine exited with status"
STAND_IN_OLLAMA = """#!/bin/sh
case $1 in
serve) [ "$2" != --bad ] && touch "$0.serving" && exec sleep 60 ;;
list) [ -e "$0.serving" ] ;;
show) [ "$3" = present ] ;;
pull) echo "stand-in pulls $3" && [ "$3" != unknown ] ;;
esac
"""


@pytest.fixture
def log(tmp_path):
    return tmp_path / "a folder" / "engine.log"


@pytest.fixture
def run_engine(tmp_path, log):
    (tmp_path / "ollama").write_text(STAND_IN_OLLAMA)
    (tmp_path / "ollama").chmod(0o755)
    started = []

    def start(*command, model_log=log):
        with (tmp_path / "console").open("w") as console:
            process = subprocess.Popen(
                ["sh", IMAGES_DIR / "run-engine.sh", *command],
                env={"PATH": f"{tmp_path}:{os.environ['PATH']}", "MODEL_LOG": str(model_log)},
                stdout=console,
                stderr=console,
                start_new_session=True,
                # A shell's background jobs, which this test run may be, inherit it ignored.
                preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
            )
        started.append(process)
        return process

    yield start
    for process in started:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def has(log, text):
    return log.exists() and text in log.read_text()


def test_output_and_exit_reach_the_log_and_the_console(run_engine, log, tmp_path):
    status = run_engine("sh", "-c", "echo out; printf err >&2; exit 3").wait(30)

    assert status == 3
    assert log.read_text() == f"workergate: starting the engine\nout\nerr\n{EXITED} 3\n"
    assert (tmp_path / "console").read_text() == log.read_text()


def test_the_previous_log_is_kept_apart(run_engine, log):
    run_engine("echo", "first").wait(30)
    run_engine("echo", "second").wait(30)

    assert not has(log, "first")
    assert has(log.with_name("engine.log.old"), "first")


def test_the_log_and_the_one_before_are_private_but_the_engines_own_files_are_not(run_engine, log):
    log.parent.mkdir()
    log.write_text("a prompt")
    log.chmod(0o644)
    (usual := log.parent.parent / "usual").touch()

    run_engine("touch", log.with_name("output")).wait(30)

    modes = {path.name: path.stat().st_mode & 0o777 for path in log.parent.iterdir()}
    assert modes.pop("output") == usual.stat().st_mode & 0o777
    assert modes == {"engine.log": 0o600, "engine.log.old": 0o600}


def test_a_missing_program_is_an_exit(run_engine, log):
    assert run_engine("no-such-engine").wait(30) == 127
    assert has(log, f"{EXITED} 127")


def test_a_child_left_behind_does_not_hold_back_the_exit(run_engine, log):
    process = run_engine("sh", "-c", "sleep 60 & exit 1")

    assert process.wait(30) == 1
    assert has(log, f"{EXITED} 1")
    os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
async def test_a_requested_stop_is_passed_on_and_is_no_failure(run_engine, log, number):
    engine = "trap 'echo bye; exit 7' TERM; echo up; while :; do sleep 0.05; done"
    process = run_engine("sh", "-c", engine)
    await until(lambda: has(log, "up"))

    process.send_signal(number)

    assert process.wait(30) == 7
    assert log.read_text().endswith("up\nbye\n")


async def test_a_log_past_its_limit_is_emptied_and_goes_on(run_engine, log):
    run_engine("sh", "-c", "head -c 65000000 /dev/zero; while sleep 0.1; do echo more; done")
    old = log.with_name("engine.log.old")

    await until(lambda: old.exists() and 0 < log.stat().st_size < 1000)

    assert log.read_text().startswith("more\n")
    assert old.stat().st_size > 64_000_000


def test_a_log_that_cannot_be_written_is_named(run_engine, tmp_path):
    assert run_engine("true", model_log=tmp_path / "ollama" / "log").wait(30) == 2
    assert has(tmp_path / "console", "or change MODEL_LOG")


@pytest.mark.parametrize(("model", "pulled"), [("present", False), ("new $model", True)])
async def test_ollama_pulls_only_a_model_that_it_lacks(run_engine, log, model, pulled):
    process = run_engine("sh", IMAGES_DIR / "serve-ollama.sh", model)
    await until(lambda: has(log, f"Model pull complete: {model}\n"))

    process.terminate()

    assert process.wait(30) == 0
    assert has(log, f"stand-in pulls {model}") is pulled


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["unknown"], "Failed to pull model: unknown"),
        (["present", "--bad"], "Ollama server process exited unexpectedly"),
    ],
)
def test_ollama_says_why_it_cannot_serve(run_engine, log, arguments, line):
    assert run_engine("sh", IMAGES_DIR / "serve-ollama.sh", *arguments).wait(30) == 1
    assert has(log, line)
    assert not has(log, "Model pull complete")


def output_of(script, *words, **env):
    command = ["sh", IMAGES_DIR / script, *words]
    env |= {"PATH": os.environ["PATH"]}
    return subprocess.run(command, env=env, capture_output=True, text=True).stdout.strip()


@pytest.mark.parametrize(
    ("argument", "env", "ending"),
    [
        ("a", {}, "a --spread 4"),
        ("--tpu", {"GPU_COUNT": " 2\r"}, "--tpu --spread 2"),
        ("a", {"AUTO_PARALLEL": "true", "USE_ALL_GPUS": "false"}, "a --spread 4"),
        ("a", {"AUTO_PARALLEL": " False"}, "a"),
        ("a", {"USE_ALL_GPUS": "false"}, "a"),
        ("a", {"GPU_COUNT": ""}, "a"),
        ("--data-parallel-size=2", {}, "--data-parallel-size=2"),
        ("-tp", {"GPU_COUNT": "all"}, "-tp"),
        ("a", {"GPU_COUNT": "2.0"}, "a --spread 2"),
        ("a", {"GPU_COUNT": "all"}, "Error: GPU_COUNT is 'all'; use a whole number"),
    ],
)
def test_every_gpu_is_used_unless_the_user_chose(argument, env, ending):
    env = {"GPU_COUNT": "4"} | env

    assert output_of("use-all-gpus.sh", "--spread", "echo", argument, **env) == ending


@pytest.mark.parametrize(
    ("model", "flag"), [("o/m-GGUF:Q8_0", "--hf-repo"), ("/m/a.gguf", "--model")]
)
def test_llama_takes_a_model_from_the_hub_or_from_disk(model, flag):
    assert output_of("serve-llama.sh", "echo", model, "-a") == f"{flag} {model} --metrics -a"


@pytest.mark.parametrize(
    ("engine", "flag"),
    [
        ("vllm", "--tensor-parallel-size"),
        ("sglang", "--tensor-parallel-size"),
        ("trtllm", "--tp_size"),
    ],
)
def test_an_engine_that_can_use_several_gpus_is_given_its_own_flag(engine, flag):
    start = read_built_in(engine).launch.command.split()[:3]

    assert start == ["sh", "{images}/use-all-gpus.sh", flag]


def test_llama_gets_the_key_and_leaves_cores_only_when_asked(tmp_path):
    server = tmp_path / "server"
    server.write_text('#!/bin/sh\necho "$LLAMA_API_KEY,$LLAMA_ARG_THREADS"')
    server.chmod(0o755)
    one_core = {"OMP_NUM_THREADS": "1"}  # for `nproc`, so that no quota of this machine counts

    assert output_of("serve-llama.sh", server, "m", ENGINE_API_KEY="k", **one_core) == "k,"
    assert output_of("serve-llama.sh", server, "m", LEAVE_HALF_THE_CORES="y", **one_core) == ",1"


def test_sglang_gets_the_key_outside_its_processs_arguments(tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang/launch_server.py").write_text(
        "import sys\nif __name__ == '__main__':\n"
        "    print(*sys.argv[1:], 'hunter2' in open('/proc/self/cmdline').read())"
    )
    command = [sys.executable, IMAGES_DIR / "serve-sglang.py", "--port", "1"]

    printed = subprocess.check_output(
        command, env={"PYTHONPATH": str(tmp_path), "ENGINE_API_KEY": "hunter2"}, text=True
    )

    assert printed == "--api-key=hunter2 --port 1 False\n"
