"""This module starts child processes and ends them."""

import contextlib
import ctypes
import os
import signal
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

BUCKET_KEYS = ("JOB_STORAGE_ACCESS_KEY", "JOB_STORAGE_SECRET_KEY")
# compose.yaml and the chart's workers.yaml blank the same names in the engine's container.
WORKER_SECRETS = (
    *("MASTER_TOKEN", "ROUTER_API_KEY", "VAST_API_KEY", *BUCKET_KEYS),
    *("REDIS_URL", "WORKER_REPO", "PYWORKER_REPO"),  # A URL may hold a password.
)
_SHORTEST_UNIQUE_KEY = 12  # A shorter key could be another variable's value by chance.

_PARENT, _SESSION = 1, 3  # These are fields of /proc/PID/stat, counted after the name.
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def python_command(module: str) -> list[str]:
    """Return a command that runs the module's `main()`.

    Unlike `python -m`, it does not let a `queue.py` in the current folder shadow a real module.
    """
    run = f"from {module} import main; main()"
    return [sys.executable, "-c", f"import sys; sys.path = [p for p in sys.path if p]; {run}"]


def without_worker_secrets(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the environment for a child that is not one of the worker's services.

    Any variable that holds a copy of MASTER_TOKEN or ROUTER_API_KEY is removed too, such as
    SHARED_KEY after `ROUTER_API_KEY=$SHARED_KEY`. A key that is also ENGINE_API_KEY is kept.
    """
    keys = {environ.get(name, "").strip() for name in ("MASTER_TOKEN", "ROUTER_API_KEY")}
    keys -= {environ.get("ENGINE_API_KEY", "").strip()}
    return {
        name: text
        for name, text in environ.items()
        if name.upper() not in WORKER_SECRETS
        and not any(len(key) >= _SHORTEST_UNIQUE_KEY and key in text.split() for key in keys)
    }


def tie_to_this_process(by: int = signal.SIGKILL) -> Callable[[], None]:
    """Return what a new child calls, as its `preexec_fn`, to get the signal `by` when we die.

    Start the child from the main thread, because Linux takes the starting thread for the parent.
    """
    parent = os.getpid()  # A child that asked for it could be an orphan already.

    def tie() -> None:
        _prctl(_PR_SET_PDEATHSIG, by)
        if os.getppid() != parent:
            os._exit(1)

    return tie


def adopt_orphans() -> None:
    """Become the parent of every descendant whose own parent ends, even in another session."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def kill_descendants() -> None:
    """Kill every descendant, one generation at a time. Call `adopt_orphans` beforehand."""
    while children := _processes_with(_PARENT, os.getpid()):
        for pid in children:
            os.kill(pid, signal.SIGKILL)
        for pid in children:
            os.waitpid(pid, 0)


def kill_session(leader: int) -> None:
    """Kill every process in a session.

    Killing the process group is not enough, because supervisord gives each program its own group.
    """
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
