"""The supervisor is the parent process of a hosted worker.py.

It runs the file once, records the file's state in STATE_DIR, and kills whatever the file leaves
running. `workergate up` then starts it again.
"""

import contextlib
import importlib.util
import json
import os
import secrets
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, Any

import msgspec

from workergate.errors import SetupError
from workergate.profiles.manifest import (
    CALLS_SOCKET,
    ROUTES_SOCKET,
    FileState,
    read_file_state,
    write_file_state,
)
from workergate.runtime.children import adopt_orphans, kill_descendants, tie_to_this_process
from workergate.runtime.restart_pipe import file_pipe, wait_until_asked
from workergate.runtime.sockets import raise_descriptor_limit
from workergate.settings import Settings, read_settings
from workergate.settings.redaction import without_secrets
from workergate_cli.hosting.environment import activated, users_environment
from workergate_cli.hosting.repository import Repository

_STOP_S = 2  # The file gets this long for its own clean-up.
_LONGEST_ERROR_CHARS = 1000
_NEXT_START = "the worker's file to be started again"


class _StateRecorder:
    def __init__(self, settings: Settings) -> None:
        self.state = read_file_state(settings.state_dir)
        self.has_reported_error = False
        self._settings = settings

    def record(self, **changes: Any) -> None:
        if error := changes.get("error"):
            changes["error"] = without_secrets(error, self._settings)[:_LONGEST_ERROR_CHARS]
            changes["waiting_for"], self.has_reported_error = _NEXT_START, True
        self.state = msgspec.convert(msgspec.to_builtins(self.state) | changes, FileState)
        write_file_state(self._settings.state_dir, self.state)

    def follow(self, pipe: IO[bytes], repository: Repository | None) -> None:
        for line in pipe:
            try:
                self.record(**json.loads(line))
            except ValueError as error:
                self.record(error=f"the worker's file has a setting of the wrong type: {error}")
            if repository and not self.state.waiting_for:
                repository.mark_as_working()


def main() -> None:
    settings = read_settings(os.environ)
    recorder = _StateRecorder(settings)
    adopt_orphans()
    raise_descriptor_limit()
    signal.signal(signal.SIGTERM, _stop)
    try:
        _run(settings, recorder)
    except SetupError as error:
        recorder.record(error=str(error))
    finally:
        kill_descendants()
    sys.exit(1)


def _stop(*_: object) -> None:
    # A second SIGTERM must not cut the clean-up short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    sys.exit()


def _run(settings: Settings, recorder: _StateRecorder) -> None:
    environ = _vast_variables(settings) | users_environment()
    if settings.master_token:
        # The file gets a random token, not the real one. If it found none, its own default would
        # replace the worker's token, and a route that it guards with the token would be open. The
        # random token goes into our environment too, so that `without_secrets` hides it in the
        # file's errors.
        environ["MASTER_TOKEN"] = os.environ["MASTER_TOKEN"] = secrets.token_hex(24)
    python = settings.worker_python or sys.executable
    repository, folder, file = None, None, settings.worker_file
    if file is None:
        recorder.record(waiting_for="WORKER_REPO to be fetched, and its requirements installed")
        repository = Repository(settings)
        python, folder, file = repository.install(), repository.folder, repository.worker_file()
    recorder.record(waiting_for=f"{file.name} to call run")
    host = importlib.util.find_spec("workergate_host.start")
    assert host
    read_end, write_end = os.pipe()
    sockets = (settings.state_dir / name for name in (ROUTES_SOCKET, CALLS_SOCKET))
    try:
        child = subprocess.Popen(
            [python, "-u", str(host.origin), file, str(write_end), *sockets],
            cwd=folder,
            env=environ if python == sys.executable else activated(Path(python), environ),
            pass_fds=[write_end],
            preexec_fn=tie_to_this_process(),
        )
    except OSError as error:
        raise SetupError(f"cannot start {python}: {error.strerror}; check WORKER_PYTHON") from None
    os.close(write_end)
    reader = threading.Thread(target=recorder.follow, args=[os.fdopen(read_end, "rb"), repository])
    reader.start()
    threading.Thread(target=_end_when_asked, args=[settings, recorder], daemon=True).start()
    status = _wait_for(child)
    kill_descendants()  # A descendant may be holding the pipe open.
    reader.join()
    if not recorder.has_reported_error:
        how = f"with status {status}" if status >= 0 else f"on signal {-status}"
        recorder.record(error=f"{file.name} has ended {how}")


def _end_when_asked(settings: Settings, recorder: _StateRecorder) -> None:
    wait_until_asked(file_pipe(settings.state_dir))
    with contextlib.suppress(OSError):  # The disk may be full.
        recorder.record(waiting_for=_NEXT_START)
    os.kill(os.getpid(), signal.SIGTERM)


def _vast_variables(settings: Settings) -> dict[str, str]:
    """Return the variables that Vast always sets.

    Without them, a hosted file could fall back on Vast's real address.
    """
    return {
        "CONTAINER_ID": str(settings.container_id),
        "PUBLIC_IPADDR": settings.public_ipaddr,
        "REPORT_ADDR": ",".join(settings.report_addr),
        "USE_SSL": str(settings.use_ssl).lower(),
        "WORKER_PORT": str(settings.worker_port),
    }


def _wait_for(child: "subprocess.Popen[bytes]") -> int:
    """Wait for the child and return its exit status. Reap any orphans that end meanwhile."""
    try:
        while True:
            pid, status = os.wait()
            if pid == child.pid:
                return os.waitstatus_to_exitcode(status)
    except SystemExit:
        child.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(_STOP_S)
        raise
