"""Whether the proxy admits at all, and if not, what it is waiting for."""

import asyncio
import logging

from workergate.bus.signals import EngineState, Phase
from workergate.http.errors import Cause, HttpError, retry_after

log = logging.getLogger(__name__)

_RETRY_AFTER_S = 2


class Readiness:
    """Change the inputs, then call `update`. Requests read only `score`."""

    def __init__(self) -> None:
        self.engine: EngineState | None = None
        self.missing: dict[str, str] = {}  # what has not been had yet: its error, if it is one
        self.corrected_score = 0.0  # takes the place of the engine's, if there is one
        self.own_error = ""
        self.engine_is_unreachable = False  # it has refused a connection
        self.restored = False
        self.backlog_full = False
        self.draining = False
        self.stopped = False  # the drain is over, and every event is in Redis

        self.score = 0.0
        self.cause = Cause.NOT_READY
        self.waiting_for = ""
        self.error = ""
        self.changed = asyncio.Event()

    @property
    def engine_is_ready(self) -> bool:
        """For what has been admitted already, which also runs while the worker drains."""
        is_ready = self.engine is not None and self.engine.phase is Phase.READY
        return is_ready and not (self.own_error or self.engine_is_unreachable)

    def wait_for(self, dependency: str) -> None:
        """Admit nothing until `record_problem` says that this dependency is there."""
        self.missing[dependency] = ""
        self.update()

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
        errors = [self.own_error, *self.missing.values(), self.engine.error if self.engine else ""]
        self.error = next(filter(None, errors), "")
        if (self.score, self.waiting_for, self.error) != before:
            self.changed.set()
            if bool(self.score) != bool(before[0]):
                log.info("admitting requests" if self.score else self.refusal())

    def refusal(self) -> HttpError:
        # The reason may quote the engine's log, which is for the operator and not for clients.
        state = "stopping" if self.draining else "not ready"
        detail = f": waiting for {self.waiting_for}" if not self.error else ": it has failed"
        return HttpError(self.cause, f"the worker is {state}{detail}", retry_after(_RETRY_AFTER_S))

    def _blocker(self) -> tuple[Cause, str]:
        if self.backlog_full:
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
        return Cause.NOT_READY, next(iter(self.missing), self.own_error and "its hooks to return")
