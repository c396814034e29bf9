"""This module keeps child processes running, and stops them in order."""

import logging
import os
import signal
import time
from collections.abc import Callable

from workergate.runtime.supervised import Child

log = logging.getLogger("workergate.up")

_STOP_SIGNALS = {signal.SIGTERM, signal.SIGINT}
_AWAITED_SIGNALS = {signal.SIGCHLD, *_STOP_SIGNALS}
_POLL_STAGES_EVERY_S = 0.1
_RELAY_OUTPUT_EVERY_S = 1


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
        every_s = _POLL_STAGES_EVERY_S if poll_stages else _RELAY_OUTPUT_EVERY_S
        while _restart_and_wait(_children(stages), every_s) not in _STOP_SIGNALS:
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

    Return the signal. What stops last starts first, so Redis and the engine wait for no import.
    """
    for child in reversed(children):
        child.keep_running()
    now = time.monotonic()
    due_in_s = [max(child.start_at - now, 0) for child in children if child.process is None]
    received = signal.sigtimedwait(_AWAITED_SIGNALS, min([longest_s, *due_in_s]))
    return received.si_signo if received else None
