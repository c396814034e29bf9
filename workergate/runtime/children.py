"""Starting child processes."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def python_command(module: str) -> list[str]:
    """Runs its `main()`. Unlike with `-m`, a `queue.py` in the current folder shadows nothing."""
    run = f"from {module} import main; main()"
    return [sys.executable, "-c", f"import sys; sys.path = [p for p in sys.path if p]; {run}"]


def die_with_parent() -> None:
    """For `preexec_fn`. Start the child from the main thread: its parent is that thread."""
    parent = os.getppid()
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(1)
