"""The steps of docs/your-model.md, on ports of their own, with a stand-in for its model."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest

from scripts.cache import CHECKOUT
from scripts.containers import TEST_IMAGE, Compose
from scripts.programs import compose_command
from tests.support.checkout import copy_checkout
from tests.support.engine_base import engine_base
from tests.support.stack import without_settings
from tests.support.waiting import free_port

pytestmark = pytest.mark.docker

PAGE = (CHECKOUT / "docs/your-model.md").read_text().partition("## Run an existing worker.py")[0]
# The page's server runs as it is. These take the place of the packages that bring the model.
STAND_INS = {
    "soundfile": "LibsndfileError = OSError\n"
    "class Sound(bytes):\n    def mean(self, axis): return self\n"
    "def read(file, **_): return Sound(file.read()), 0",
    "soxr": "def resample(sound, *_): return sound",
    "transformers": "def pipeline(*_): return lambda sound, **_: {'text': f'{len(sound)} bytes'}",
}


def script_of(page):
    """Its commands, and a here-document for each file that it says to save."""
    steps = re.findall(r"(?:Save this as `([^`]+)`.*?)?```(\w+)\n(.*?)```", page, re.S)
    return "".join(
        f"cat >{name} <<'END'\n{text}END\n" if name else text
        for name, language, text in steps
        if language != "text"
    )


def replaced(text, changes):
    for old, new in changes.items():
        assert old in text, f"the tutorial no longer says {old!r}"
        text = text.replace(old, new)
    return text


def test_the_model_is_served_as_processes_under_compose_and_from_its_image(tmp_path, state_dir):
    name = f"workergate-test-{uuid.uuid4().hex[:8]}"
    ports = {port: str(free_port()) for port in ("ROUTER_PORT", "STATUS_PORT", "WORKER_PORT")}
    compose = Compose({"COMPOSE_PROJECT_NAME": name, "SERVICES_IMAGE": TEST_IMAGE})
    compose.prepare_images(with_engine=False)
    folder = copy_checkout(tmp_path) / "local/whisper"
    folder.mkdir()
    for module, code in STAND_INS.items():
        (folder / f"{module}.py").write_text(code)
    changes = {
        "python3 -m venv ../tutorial-env\n. ../tutorial-env/bin/activate\npip install .\n": "",
        ", soundfile, soxr, torch, transformers": "",
        "max_concurrency: 1": f"max_concurrency: 1\nengine_url: http://127.0.0.1:{free_port()}",
        "workergate up": f"STATE_DIR={state_dir} workergate up",
        "docker compose": shlex.join(compose_command()),
        "workergate build": f"workergate build --base {engine_base()} --tag {name}",
        "--name whisper": f"--name {name} --env BENCHMARK_SECONDS",
        "workergate-whisper": name,
        "--force whisper": f"--force {name}",
        "127.0.0.1:8080": f"127.0.0.1:{ports['ROUTER_PORT']}",
        "127.0.0.1:9300": f"127.0.0.1:{ports['STATUS_PORT']}",
        "sh transcribe.sh": "timeout 200 sh transcribe.sh >>printed",
    }
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = without_settings() | compose.variables | ports | {"PATH": path, "BENCHMARK_SECONDS": "2"}

    command = ["bash", "-ex", "-c", replaced(script_of(PAGE), changes)]
    with subprocess.Popen(command, cwd=tmp_path, env=env, start_new_session=True) as shell:
        try:
            assert shell.wait(550) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
            print(compose.output("logs", "--tail", "30"))
            compose.output("down", "--volumes", "--timeout", "0")
            subprocess.run(f"docker rm --force {name}; docker rmi --no-prune {name}", shell=True)

    heard = {"text": f"{(CHECKOUT / 'config/engines/speech.wav').stat().st_size} bytes"}
    assert list(map(json.loads, (tmp_path / "printed").read_text().splitlines())) == [heard] * 3
