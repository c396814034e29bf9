"""Running child processes for ever, and stopping them in order.

Each child has a session of its own, so a signal to our process group reaches only us, and a
parent-death signal, so that none outlives us.
"""

import contextlib
import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from workergate.runtime.children import die_with_parent

log = logging.getLogger("workergate.up")

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_AWAITED_SIGNALS = {signal.SIGCHLD, *_STOP_SIGNALS}
_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 5.0
_HEALTHY_AFTER_S = 10


def _prepare_child() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED_SIGNALS)
    die_with_parent()


@dataclass(repr=False)  # its command and its environment may hold keys
class Child:
    name: str
    command: Sequence[str]
    cut_signal: int = signal.SIGKILL  # ends a stop that the user will not wait for
    relay_output: bool = False  # for a program whose log lines are not in our format
    environment: Mapping[str, str] | None = None  # None: ours
    shortest_pause_s: float = _FIRST_PAUSE_S  # before it is started again
    longest_stop_s: float = math.inf
    process: "subprocess.Popen[str] | None" = None
    start_at: float = 0.0
    pause_s: float = _FIRST_PAUSE_S

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def keep_running(self) -> None:
        now = time.monotonic()
        if self.process and not self.running:
            log.error("%s ended with status %d; restarting it", self.name, self.process.returncode)
            self.kill()
            self._postpone(now)
        elif self.process is None and now >= self.start_at:
            try:
                self._start()
            except OSError as error:
                log.error("cannot start %s: %s; trying again", self.name, error)
                self._postpone(now)

    def kill(self) -> None:
        """With all that it has started, which would keep a port or the GPU's memory."""
        if self.process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def _postpone(self, now: float) -> None:
        crashing = now - self.start_at < _HEALTHY_AFTER_S
        self.pause_s = min(self.pause_s * 2, _LONGEST_PAUSE_S) if crashing else _FIRST_PAUSE_S
        self.process, self.start_at = None, now + max(self.pause_s, self.shortest_pause_s)

    def _start(self) -> None:
        self.start_at = time.monotonic()
        self.process = subprocess.Popen(
            self.command,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if self.relay_output else None,
            stderr=subprocess.STDOUT if self.relay_output else None,
            errors="replace",
            start_new_session=True,
            preexec_fn=_prepare_child,
        )
        if self.process.stdout:
            threading.Thread(target=self._relay, args=[self.process.stdout], daemon=True).start()

    def _relay(self, output: IO[str]) -> None:
        with output:
            for line in output:
                log.info("%s: %s", self.name, line.rstrip())


def supervise(stages: list[list[Child]], grace_s: float) -> None:
    """Until SIGTERM or SIGINT. Then each stage stops in turn, while the later ones keep running."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    everyone = [child for stage in stages for child in stage]
    while _tend(everyone, longest_s=60) not in _STOP_SIGNALS:
        pass
    log.info("stopping: open requests have up to %g s; press Ctrl-C to cut them", grace_s)
    deadline = time.monotonic() + grace_s
    for index, stage in enumerate(stages):
        later = [child for later_stage in stages[index + 1 :] for child in later_stage]
        # Even past the deadline each stage gets a moment: Redis closes its file in it.
        left_s = max(deadline - time.monotonic(), 0.5)
        _stop(stage, later, time.monotonic() + min([left_s, *(c.longest_stop_s for c in stage)]))
    log.info("stopped")


def _stop(stage: list[Child], later: list[Child], deadline: float) -> None:
    for child in stage:
        if child.process:
            child.process.terminate()
    while any(child.running for child in stage) and (left_s := deadline - time.monotonic()) > 0:
        if _tend(later, left_s) == signal.SIGINT:
            for child in stage:
                if child.process:
                    child.process.send_signal(child.cut_signal)
    for child in stage:
        if child.running:
            log.warning("%s has not stopped; killing it", child.name)
        child.kill()


def _tend(children: list[Child], longest_s: float) -> int | None:
    """Start what is due, then wait for a signal or for the next start."""
    for child in children:
        child.keep_running()
    now = time.monotonic()
    due_in_s = [max(child.start_at - now, 0) for child in children if child.process is None]
    received = signal.sigtimedwait(_AWAITED_SIGNALS, min([longest_s, *due_in_s]))
    return received.si_signo if received else None
