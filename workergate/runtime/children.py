"""Starting child processes, and ending them."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Mapping
from pathlib import Path

# compose.yaml and the chart's workers.yaml blank the same names in the engine's container.
WORKER_SECRETS = (
    *("MASTER_TOKEN", "ROUTER_API_KEY", "VAST_API_KEY"),
    *("REDIS_URL", "WORKER_REPO", "PYWORKER_REPO"),  # a URL may hold a password
)
_SHORTEST_UNIQUE_KEY = 12  # a shorter one may be another variable's value by chance

_PARENT, _SESSION = 1, 3  # fields of /proc/PID/stat, after the name
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def python_command(module: str) -> list[str]:
    """Runs its `main()`. Unlike with `-m`, a `queue.py` in the current folder shadows nothing."""
    run = f"from {module} import main; main()"
    return [sys.executable, "-c", f"import sys; sys.path = [p for p in sys.path if p]; {run}"]


def without_worker_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a child that is not one of the worker's services.

    Copies of the router's two keys go too, as `ROUTER_API_KEY=$SHARED_KEY` leaves one, unless the
    user has given the engine that same key.
    """
    keys = {environ.get(name, "").strip() for name in ("MASTER_TOKEN", "ROUTER_API_KEY")}
    keys -= {environ.get("ENGINE_API_KEY", "").strip()}
    return {
        name: text
        for name, text in environ.items()
        if name.upper() not in WORKER_SECRETS
        and not any(len(key) >= _SHORTEST_UNIQUE_KEY and key in text.split() for key in keys)
    }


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
    while children := _processes_with(_PARENT, os.getpid()):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def kill_session(leader: int) -> None:
    """Its process group is not enough: supervisord gives each of its programs another."""
    for target in (-leader, *_processes_with(_SESSION, leader)):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(target, signal.SIGKILL)


def _processes_with(field: int, value: int) -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[field]) == value:
                found.append(int(stat.parent.name))
    return found
