"""This module defines a hosted worker.py's manifest, and the files in STATE_DIR that reach it.

The manifest describes the file's routes and settings. `workergate_host` writes the same fields by
hand, because it runs in the user's Python and cannot import this module.
"""

import re
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from workergate.runtime.files import replace_file

STATE_FILE = "worker-file.json"
ROUTES_SOCKET = "file.sock"  # This socket serves the hosted file's own routes.
# This socket serves its callbacks. No client's request is forwarded to it.
CALLS_SOCKET = "calls.sock"
REPOSITORY_FOLDER = "worker-repo"
REPOSITORY_STAMP = "worker-env/installed"  # If this file is missing, WORKER_REPO is fetched again.
JOB_HEADER = "X-Workergate-Job"
WORKLOAD_HEADER = "X-Workergate-Workload"
# This header marks the host's 503 when it could not connect to the engine.
UNSENT_HEADER = "X-Workergate-Unsent"


class FileRoute(Struct, frozen=True, kw_only=True):
    method: str  # "*" means any method.
    path: str
    pattern: str = ""  # This is a regular expression, if the path has variable parts.
    # A "plain" route has no callbacks. A "parsed" route's callbacks make the engine's request, and
    # a "relayed" route's also make the reply. An "open" route is one that the file appended to
    # `worker.routes`, and it needs no ticket.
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
    # The file's checksum is used only to recognise scores that earlier releases stored.
    checksum: int
    folder: str  # This is the file's working directory.
    engine_url: str | None
    health: str | None
    model_log: str | None
    on_load: tuple[str, ...]
    on_error: tuple[str, ...]
    on_info: tuple[str, ...]
    max_sessions: int
    routes: tuple[FileRoute, ...]
    benchmark: FileBenchmark
    variables: dict[str, str]  # These are the worker's settings that the file has changed.
    warnings: tuple[str, ...]


class FileState(Struct, frozen=True, kw_only=True):
    manifest: Manifest | None = None
    # This is empty while the file is serving.
    waiting_for: str = "`workergate up` to start the worker's file"
    # The error stays until the file serves again, so that a crash loop is reported once.
    error: str = ""


def read_file_state(state_dir: Path) -> FileState:
    try:
        return msgspec.json.decode((state_dir / STATE_FILE).read_bytes(), type=FileState)
    except (OSError, ValueError):
        return FileState()


def write_file_state(state_dir: Path, state: FileState) -> None:
    replace_file(state_dir / STATE_FILE, msgspec.json.encode(state), 0o600, durable=False)
