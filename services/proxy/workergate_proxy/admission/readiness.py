"""Readiness says whether the proxy admits requests at all, and if not, what it is waiting for."""

import asyncio
import logging

from workergate.bus.signals import EngineState, Phase
from workergate.http.errors import Cause, HttpError, retry_after

log = logging.getLogger(__name__)

# The proxy needs these before it can admit a request.
CERTIFICATE = "the proxy's certificate"
PUBLIC_KEY = "the control plane's public key"

_RETRY_AFTER_S = 2


class Readiness:
    """Callers change the inputs and then call `update`, which recomputes the outputs.

    `score` is 0 unless the worker is ready.
    """

    def __init__(self, *dependencies: str) -> None:
        self.engine: EngineState | None = None
        # This maps each missing dependency to its error, or to "" while it is merely awaited.
        self.missing = dict.fromkeys(dependencies, "")
        self.corrected_score = 0.0  # if set, this replaces the benchmark's score
        self.backend_error = ""
        self.engine_is_unreachable = False  # it has refused a connection
        self.restored = False  # the state in Redis has been loaded
        self.outbox_full = False
        self.draining = False
        self.stopped = False  # the drain is over, and every event is in Redis

        self.score = 0.0
        self.cause = Cause.NOT_READY
        self.waiting_for = ""
        self.error = ""
        self.changed = asyncio.Event()
        self.update()

    @property
    def is_ready(self) -> bool:
        return self.score > 0

    @property
    def engine_is_ready(self) -> bool:
        """Return whether admitted work can run, which it also can while the worker drains."""
        is_ready = self.engine is not None and self.engine.phase is Phase.READY
        return is_ready and not (self.backend_error or self.engine_is_unreachable)

    def record_problem(self, dependency: str, problem: str) -> None:
        """Record why a dependency is missing. An empty `problem` says that it is there."""
        if not problem:
            self.missing.pop(dependency, None)
        elif problem != self.missing.get(dependency):
            log.error("%s", problem)
            self.missing[dependency] = problem
        self.update()

    def update(self) -> None:
        before = self.score, self.waiting_for, self.error
        self.cause, self.waiting_for = self._blocker()
        score = self.corrected_score or (self.engine.score if self.engine else 0.0)
        self.score = 0.0 if self.waiting_for else score
        engine_error = self.engine.error if self.engine else ""
        errors = [self.backend_error, *self.missing.values(), engine_error]
        self.error = next(filter(None, errors), "")
        if (self.score, self.waiting_for, self.error) != before:
            self.changed.set()
            if bool(self.score) != bool(before[0]):
                log.info("admitting requests" if self.score else self.refusal())

    def refusal(self) -> HttpError:
        """Return the error for a request that arrives while the worker is not ready."""
        # The reason may quote the engine's log, which is for the operator and not for clients.
        state = "stopping" if self.draining else "not ready"
        detail = f": waiting for {self.waiting_for}" if not self.error else ": it has failed"
        return HttpError(self.cause, f"the worker is {state}{detail}", retry_after(_RETRY_AFTER_S))

    def _blocker(self) -> tuple[Cause, str]:
        """Return the first thing that the worker is waiting for, which is "" if it is ready."""
        if self.outbox_full:
            return Cause.BACKLOG_FULL, "the backlog of reports to be delivered"
        if self.draining:
            return Cause.DRAINING, "open requests to finish"
        if not self.restored:
            return Cause.NOT_READY, "Redis"
        if self.engine is None:
            return Cause.NOT_READY, "the bencher"
        if self.engine.phase is not Phase.READY:
            return Cause.NOT_READY, self.engine.waiting_for or "the engine"
        if self.engine_is_unreachable:
            return Cause.NOT_READY, "the engine to take connections"
        hung = "its hooks or callbacks to return" if self.backend_error else ""
        return Cause.NOT_READY, next(iter(self.missing), hung)
