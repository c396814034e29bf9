"""Starting child processes, and ending them."""

import contextlib
import ctypes
import os
import signal
import sys
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def python_command(module: str) -> list[str]:
    """Runs its `main()`. Unlike with `-m`, a `queue.py` in the current folder shadows nothing."""
    run = f"from {module} import main; main()"
    return [sys.executable, "-c", f"import sys; sys.path = [p for p in sys.path if p]; {run}"]


def die_with_parent(by: int = signal.SIGKILL) -> None:
    """For `preexec_fn`. Start the child from the main thread: its parent is that thread."""
    parent = os.getppid()
    _prctl(_PR_SET_PDEATHSIG, by)
    if os.getppid() != parent:
        os._exit(1)


def adopt_orphans() -> None:
    """A descendant whose parent ends becomes our child, even if it has a session of its own."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """After `adopt_orphans`: a generation at a time, until none is left."""
    while children := _children():
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.parent.name))
    return found
