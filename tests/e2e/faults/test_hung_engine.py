"""The bencher has a hung engine restarted, from another container and as another user."""

import pytest

from tests.e2e.faults.bundle import Bundle
from tests.support.waiting import until

pytestmark = pytest.mark.docker

# Only the engine itself: its wrapper and the container's first process go on running.
FREEZE = """
import os, pathlib, signal
for command in pathlib.Path("/proc").glob("[0-9]*/cmdline"):
    if command.read_bytes().startswith(b"python\\0-m"):
        os.kill(int(command.parent.name), signal.SIGSTOP)
"""


async def test_a_hung_engines_container_is_restarted():
    bundle = Bundle(RESTART_SECONDS="2")
    try:
        bundle.up()
        await bundle.until_ready()

        assert bundle.container("engine").exec_run(["python", "-c", FREEZE]).exit_code == 0

        await bundle.until_reported(lambda status: status["error_msg"], "the engine has failed")
        await until(lambda: bundle.container("engine").attrs["RestartCount"] == 1, 60, pause_s=0.5)
        await bundle.until_ready()
    finally:
        bundle.remove()
