"""The bencher asks for a restart of the engine or a hosted file through a named pipe.

A pipe reaches another container through a read-only volume, needs no disk space, and keeps no old
request for the next run. `images/run-engine.sh` listens on the engine's.
"""

import os
import stat
from pathlib import Path


def engine_pipe(model_log: Path | str) -> Path:
    return Path(f"{model_log}.restart")


def file_pipe(state_dir: Path) -> Path:
    return state_dir / "worker-file.restart"


def ask_for_restart(pipe: Path) -> bool:
    """Ask for a restart, and return whether any process was listening on the pipe."""
    try:
        # The engine can write into its log's folder, so it may have put something else there.
        with os.fdopen(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "wb", 0) as file:
            return stat.S_ISFIFO(os.fstat(file.fileno()).st_mode) and bool(file.write(b"\n"))
    except OSError:
        return False


def wait_until_asked(pipe: Path) -> None:
    pipe.unlink(missing_ok=True)
    os.mkfifo(pipe, 0o600)
    # Opening the pipe for writing too keeps the read from seeing an end of file.
    with pipe.open("r+b", 0) as file:
        file.read(1)
