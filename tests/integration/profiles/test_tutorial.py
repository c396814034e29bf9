"""docs/tutorial.md, followed to the letter, on ports of its own."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.support.waiting import free_port, is_listening, until
from tests.support.worker import clean_environment
from workergate.runtime.paths import CONFIG_DIR

PAGE = (CONFIG_DIR.parent / "docs/tutorial.md").read_text()


def files_of(page):
    return dict(re.findall(r"as\s`([\w.]+)`:\n\n```\w+\n(.*?)```", page, re.S))


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page, re.S)


def test_the_tutorial_shows_the_built_in_profile():
    for name in ("hello_world.yaml", "hello_world_hooks.py"):
        assert (
            files_of(PAGE)[name]
            == (CONFIG_DIR / "engines" / name).read_text().partition("launch:")[0]
        )


async def test_the_tutorial_prints_what_it_says(tmp_path, state_dir):
    ports = {name: free_port() for name in ("ROUTER_PORT", "WORKER_PORT", "STATUS_PORT")}
    page = PAGE.replace("5001", str(free_port())).replace("8080", str(ports["ROUTER_PORT"]))
    for name, text in files_of(page).items():
        (tmp_path / name).write_text(text)
    (tmp_path / "config").symlink_to(CONFIG_DIR)
    *start, call = blocks_of(page, "sh")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    env = clean_environment(ports | {"STATE_DIR": state_dir, "PATH": path})

    options = {"cwd": tmp_path, "env": env, "text": True, "start_new_session": True}
    with subprocess.Popen(["bash"], stdin=subprocess.PIPE, **options) as shell:
        try:
            print(*start, file=shell.stdin, flush=True)
            await until(lambda: is_listening(ports["ROUTER_PORT"]), 60)
            print(f"({call}) > printed; kill $(jobs -p); wait; exit", file=shell.stdin, flush=True)
            await until(lambda: shell.poll() is not None, 120)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)

    assert [(tmp_path / "printed").read_text()] == blocks_of(page, "text")
