"""A supervised child ends with its parent, even if that dies before the child has begun."""

import subprocess
import sys

PARENT = """
import os, time
from workergate.runtime.supervised import Child

def wait_until_orphaned(parent=os.getpid()):
    while os.getppid() == parent:
        time.sleep(0.01)

os.register_at_fork(after_in_child=wait_until_orphaned, after_in_parent=lambda: os._exit(0))
Child("service", lambda: print("the orphan runs", flush=True)).keep_running()
"""


def test_a_service_does_not_start_if_its_parent_died_just_after_the_fork():
    done = subprocess.run(
        [sys.executable, "-c", PARENT], capture_output=True, text=True, timeout=60, check=True
    )

    assert (done.stdout, done.stderr) == ("", "")
