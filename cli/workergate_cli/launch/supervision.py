"""This module keeps child processes running, and stops them in order.

Each child has a session of its own, so a signal to our process group reaches only us. Each also has
a parent-death signal, so that none outlives us.
"""

import logging
import math
import os
import signal
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import IO

from workergate.runtime.children import die_with_parent, kill_session

log = logging.getLogger("workergate.up")

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_AWAITED_SIGNALS = {signal.SIGCHLD, *_STOP_SIGNALS}
_FIRST_BACKOFF_S = 0.05
_LONGEST_BACKOFF_S = 5.0
_HEALTHY_AFTER_S = 10
_POLL_STAGES_EVERY_S = 0.1


@dataclass(repr=False)  # There is no repr, because the command and the environment may hold keys.
class Child:
    name: str
    command: Sequence[str]
    # The child gets this if the user presses Ctrl-C while it is stopping.
    abort_signal: int = signal.SIGKILL
    relay_output: bool = False  # Set this for a program whose log lines are not in our format.
    environment: Mapping[str, str] | None = None  # None means our own environment.
    shortest_backoff_s: float = _FIRST_BACKOFF_S  # This is the least wait before a restart.
    # The child gets this long to stop even after the deadline. Redis needs it to close its file.
    shortest_stop_s: float = 0.5
    longest_stop_s: float = math.inf
    orphan_signal: int = signal.SIGKILL  # The child gets this if we are killed.
    restart_key: object = None  # The child is restarted when this value changes.
    process: "subprocess.Popen[str] | None" = None
    start_at: float = 0.0
    backoff_s: float = _FIRST_BACKOFF_S

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def keep_running(self) -> None:
        now = time.monotonic()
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
            kill_session(self.process.pid)
            self.process.wait()

    def _schedule_restart(self, now: float) -> None:
        crashing = now - self.start_at < _HEALTHY_AFTER_S
        self.backoff_s = (
            min(self.backoff_s * 2, _LONGEST_BACKOFF_S) if crashing else _FIRST_BACKOFF_S
        )
        self.process, self.start_at = None, now + max(self.backoff_s, self.shortest_backoff_s)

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
            preexec_fn=self._prepare_child,
        )
        if self.process.stdout:
            threading.Thread(target=self._relay, args=[self.process.stdout], daemon=True).start()

    def _prepare_child(self) -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED_SIGNALS)
        die_with_parent(self.orphan_signal)

    def _relay(self, output: IO[str]) -> None:
        with output:
            for line in output:
                log.info("%s: %s", self.name, line.rstrip())


Stages = list[list[Child]]


def supervise(
    stages: Stages, grace_s: float, poll_stages: Callable[[], Stages | None] | None = None
) -> None:
    """Keep the children running until SIGTERM or SIGINT, and then stop one stage after another.

    Later stages keep running while an earlier one stops. `poll_stages` is called repeatedly, and
    may return new stages to run. If it raises, every child is stopped before the error is passed
    on.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED_SIGNALS)
    try:
        while (
            _restart_and_wait(_children(stages), _POLL_STAGES_EVERY_S if poll_stages else 60)
            not in _STOP_SIGNALS
        ):
            if poll_stages and (wanted := poll_stages()):
                stages = _replace(stages, wanted, grace_s)
        log.info("stopping: open requests have up to %g s; press Ctrl-C to cut them", grace_s)
    except Exception:
        _stop_in_turn(stages, [], grace_s)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED_SIGNALS)
        raise
    _stop_in_turn(stages, [], grace_s)
    log.info("stopped")


def _children(stages: Stages) -> list[Child]:
    return [child for stage in stages for child in stage]


def _replace(stages: Stages, wanted: Stages, grace_s: float) -> Stages:
    """Stop the children that `wanted` drops or changes, and return the new stages."""
    restart_keys = {child.name: child.restart_key for child in _children(wanted)}
    kept = {c.name: c for c in _children(stages) if restart_keys.get(c.name, c) == c.restart_key}
    outdated = [[child for child in stage if child.name not in kept] for stage in stages]
    if _stop_in_turn(outdated, list(kept.values()), grace_s):
        # A stop signal came meanwhile. Send it again, for the main loop.
        os.kill(os.getpid(), signal.SIGTERM)
        return [[child for child in stage if child.name in kept] for stage in stages]
    return [[kept.get(child.name, child) for child in stage] for stage in wanted]


def _stop_in_turn(stages: Stages, others: list[Child], grace_s: float) -> bool:
    """Stop the stages in order. Return whether a stop signal arrived meanwhile."""
    deadline, signalled = time.monotonic() + grace_s, False
    for index, stage in enumerate(stages):
        left_s = max([deadline - time.monotonic(), *(c.shortest_stop_s for c in stage)])
        left_s = min([left_s, *(c.longest_stop_s for c in stage)])
        signalled |= _stop(
            stage, _children(stages[index + 1 :]) + others, time.monotonic() + left_s
        )
    return signalled


def _stop(stage: list[Child], later: list[Child], deadline: float) -> bool:
    signalled = False
    for child in stage:
        if child.process:
            child.process.terminate()
    while any(child.running for child in stage) and (left_s := deadline - time.monotonic()) > 0:
        received = _restart_and_wait(later, left_s)
        signalled |= received in _STOP_SIGNALS
        if received == signal.SIGINT:
            for child in stage:
                if child.process:
                    child.process.send_signal(child.abort_signal)
    for child in stage:
        if child.running:
            log.warning("%s has not stopped; killing it", child.name)
        child.kill()
    return signalled


def _restart_and_wait(children: list[Child], longest_s: float) -> int | None:
    """Start the children that are due, then wait for a signal or the next start.

    Return the signal.
    """
    for child in children:
        child.keep_running()
    now = time.monotonic()
    due_in_s = [max(child.start_at - now, 0) for child in children if child.process is None]
    received = signal.sigtimedwait(_AWAITED_SIGNALS, min([longest_s, *due_in_s]))
    return received.si_signo if received else None
