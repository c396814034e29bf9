"""What a hosted worker.py says of itself, and the files in STATE_DIR through which it is reached.

`workergate_host` writes the same fields by hand, because it cannot import this.
"""

import re
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from workergate.runtime.files import replace_file

STATE_FILE = "worker-file.json"
ROUTES_SOCKET = "file.sock"  # the file's own routes
CALLS_SOCKET = "calls.sock"  # its callbacks; no client's request is passed on to this one
REPOSITORY_FOLDER = "worker-repo"
REPOSITORY_STAMP = "worker-env/installed"  # without it, WORKER_REPO is fetched again
JOB_HEADER = "X-Workergate-Job"
WORKLOAD_HEADER = "X-Workergate-Workload"
UNSENT_HEADER = "X-Workergate-Unsent"  # on the file's 503: its engine took no connection


class FileRoute(Struct, frozen=True, kw_only=True):
    method: str  # or *
    path: str
    pattern: str = ""  # a regular expression, if the path has variable parts
    # plain: it has no callbacks. parsed: they make the engine's request. relayed: they answer it.
    # open: appended by the file, and served without a ticket.
    kind: Literal["plain", "parsed", "relayed", "open"]
    parallel: bool = False
    max_queue_time: float | None = None

    @property
    def paths(self) -> re.Pattern[str]:
        return re.compile(self.pattern or re.escape(self.path))


class FileBenchmark(Struct, frozen=True, kw_only=True):
    route: str
    concurrency: int
    runs: int
    warm_up: bool


class Manifest(Struct, frozen=True, kw_only=True):
    name: str
    checksum: int  # of the file; it only recognises the scores that earlier releases stored
    folder: str  # its working directory
    engine_url: str | None
    health: str | None
    model_log: str | None
    on_load: tuple[str, ...]
    on_error: tuple[str, ...]
    on_info: tuple[str, ...]
    max_sessions: int
    routes: tuple[FileRoute, ...]
    benchmark: FileBenchmark
    variables: dict[str, str]  # the worker's settings that the file has changed
    warnings: tuple[str, ...]


class FileState(Struct, frozen=True, kw_only=True):
    manifest: Manifest | None = None
    waiting_for: str = "`workergate up` to start the worker's file"  # empty: it serves
    error: str = ""  # stands until it serves again, so that a crash loop is one error


def read_file_state(state_dir: Path) -> FileState:
    try:
        return msgspec.json.decode((state_dir / STATE_FILE).read_bytes(), type=FileState)
    except (OSError, ValueError):
        return FileState()


def write_file_state(state_dir: Path, state: FileState) -> None:
    replace_file(state_dir / STATE_FILE, msgspec.json.encode(state), 0o600, durable=False)
