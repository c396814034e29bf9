"""A child is a process that is started again whenever it ends.

Each child has a session of its own, so a signal to our process group reaches only us. Each also has
a parent-death signal, so that none outlives us.
"""

import logging
import math
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from workergate.errors import SetupError
from workergate.runtime.children import kill_session, tie_to_this_process, without_worker_secrets
from workergate.runtime.forked import Fork
from workergate.runtime.paths import CONFIG_DIR

log = logging.getLogger("workergate.up")

_FIRST_BACKOFF_S = 0.05
_LONGEST_BACKOFF_S = 5.0
_HEALTHY_AFTER_S = 10


@dataclass(repr=False)  # There is no repr, because the command and the environment may hold keys.
class Child:
    name: str
    command: Sequence[str] | Callable[[], object]  # A function is run in a fork of this process.
    # The child gets this if the user presses Ctrl-C while it is stopping.
    abort_signal: int = signal.SIGKILL
    relay_output: bool = False  # Set this for a program whose log lines are not in our format.
    environment: Mapping[str, str] | None = None  # This is for a program. None means our own.
    before_fork: Callable[[], object] = lambda: None
    shortest_backoff_s: float = _FIRST_BACKOFF_S  # This is the least wait before a restart.
    # The child gets this long to stop even after the deadline. Redis needs it to close its file.
    shortest_stop_s: float = 0.5
    longest_stop_s: float = math.inf
    orphan_signal: int = signal.SIGKILL  # The child gets this if we are killed.
    restart_key: object = None  # The child is restarted when this value changes.
    process: "subprocess.Popen[bytes] | Fork | None" = None
    start_at: float = 0.0
    backoff_s: float = _FIRST_BACKOFF_S
    _output: IO[bytes] | None = None

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def keep_running(self) -> None:
        """Start the child if that is due, and log its output. Call this about once a second."""
        now = time.monotonic()
        self._relay()
        if self.process and not self.running:
            log.error("%s ended with status %d; restarting it", self.name, self.process.returncode)
            self.kill()
            self._schedule_restart(now)
        elif self.process is None and now >= self.start_at:
            try:
                self._start()
            except OSError as error:
                log.error("cannot start %s: %s; trying again", self.name, error)
                self._schedule_restart(now)

    def kill(self) -> None:
        """Kill the child and all its descendants, which could keep a port or the GPU's memory."""
        if self.process:
            self.process.send_signal(signal.SIGKILL)  # A new fork may have no session yet.
            kill_session(self.process.pid)
            self.process.wait()
        if self._output:
            self._relay()
            self._output.close()
            self._output = None

    def _schedule_restart(self, now: float) -> None:
        crashing = now - self.start_at < _HEALTHY_AFTER_S
        self.backoff_s = (
            min(self.backoff_s * 2, _LONGEST_BACKOFF_S) if crashing else _FIRST_BACKOFF_S
        )
        self.process, self.start_at = None, now + max(self.backoff_s, self.shortest_backoff_s)

    def _start(self) -> None:
        self.start_at = time.monotonic()
        prepare = partial(_prepare_child, tie_to_this_process(self.orphan_signal))
        if callable(self.command):
            self.before_fork()
            self.process = Fork(partial(_run_forked, prepare, self.command))
            return
        self.process = subprocess.Popen(
            self.command,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if self.relay_output else None,
            stderr=subprocess.STDOUT if self.relay_output else None,
            bufsize=0,
            preexec_fn=prepare,
        )
        if output := self.process.stdout:
            os.set_blocking(output.fileno(), False)
            self._output = output

    def _relay(self) -> None:
        """Log what the child has written. No thread does this, because its parent may fork."""
        if self._output:
            for line in (self._output.read() or b"").decode(errors="replace").splitlines():
                log.info("%s: %s", self.name, line.rstrip())


def _run_forked(prepare: Callable[[], None], run: Callable[[], object]) -> None:
    prepare()
    run()


def _prepare_child(tie: Callable[[], None]) -> None:
    os.setsid()
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # its parent may have blocked some
    tie()


def check_redis_server() -> None:
    if not shutil.which("redis-server"):
        raise SetupError(
            "redis-server is not on PATH; install it (`apt-get install redis-server`), "
            "or set REDIS_URL"
        )


def redis_server(data_dir: Path, socket: Path) -> Child:
    """Return a Redis that only this user can reach."""
    check_redis_server()
    script = ["sh", str(CONFIG_DIR / "start-redis.sh"), str(data_dir)]
    command = [*script, "--port", "0", "--unixsocket", str(socket), "--unixsocketperm", "600"]
    environ = without_worker_secrets(os.environ)
    return Child("redis-server", command, relay_output=True, environment=environ)
