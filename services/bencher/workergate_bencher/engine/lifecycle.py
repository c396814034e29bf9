"""The engine's phases, and what moves it between them. No I/O, and `now` is passed in.

The engine is failed exactly while a fault stands, and each kind of fault has its own way to clear.

Engines log what clients send them, line breaks included. So from the moment that clients can reach
an engine until its port is seen closed, a line only raises a suspicion, which a probe must confirm.
An open port proves little, so an engine without a health route must also answer a request.
"""

import enum
import math
from dataclasses import dataclass

from workergate.bus.signals import Phase
from workergate.profiles.schema import Profile
from workergate.vast.patience import CLIENT_PATIENCE_S
from workergate_bencher.engine.causes import Causes
from workergate_bencher.engine.log_reader import Line, Mark
from workergate_bencher.engine.probe import Answer, Probe

FAILED_PROBES_ALLOWED = 2
_SUSPICION_S = 10
_WORK_OUTWEIGHS_S = 1.25  # a little more than the time between the proxy's heartbeats
_RECENT_S = 30
_DYING_S = 5  # an engine that was well this long after a line had got over it
_CAUSE_AWAITED_S = 1  # a traceback's last line may come a moment after the line that convicts
_LOG_LAG_S = 1  # a line is read this long after it was written, at most


class Fault(enum.Enum):
    FILE = enum.auto()
    LOG = enum.auto()
    DEADLINE = enum.auto()
    HEALTH = enum.auto()
    ANSWER = enum.auto()
    STALL = enum.auto()
    BENCHMARK = enum.auto()


class Event(enum.Enum):
    LOADED = enum.auto()
    SCORE_WANTED = enum.auto()
    SCORE_KNOWN = enum.auto()
    RESTARTED = enum.auto()
    FAULT = enum.auto()
    CLEARED = enum.auto()


# Any other event leaves the phase as it is. With a known score, benchmarking takes no time.
TRANSITIONS = {
    (Phase.LOADING, Event.LOADED): Phase.BENCHMARKING,
    (Phase.LOADING, Event.FAULT): Phase.FAILED,
    (Phase.BENCHMARKING, Event.SCORE_KNOWN): Phase.READY,
    (Phase.BENCHMARKING, Event.RESTARTED): Phase.LOADING,
    (Phase.BENCHMARKING, Event.FAULT): Phase.FAILED,
    (Phase.READY, Event.SCORE_WANTED): Phase.BENCHMARKING,
    (Phase.READY, Event.RESTARTED): Phase.LOADING,
    (Phase.READY, Event.FAULT): Phase.FAILED,
    (Phase.FAILED, Event.CLEARED): Phase.LOADING,
}


@dataclass
class _Suspicion:
    """What the log has claimed of an engine that clients can reach."""

    until: float
    fatal: Line | None = None
    restarted: bool = False
    ready_again: bool = False


@dataclass
class _PendingFault:
    line: Line
    due_at: float


class Lifecycle:
    """Tell it what was seen, then call `settle`."""

    def __init__(self, profile: Profile, now: float) -> None:
        self.phase = Phase.LOADING
        self.faults: dict[Fault, str] = {}
        self.score_wanted = False
        self.ready_line_seen = False
        self.loaded = False  # this run of the engine has been loaded, whatever came after
        self.clients_can_write = False  # into the log of this run
        self._profile = profile
        self._ready_line = ""
        if profile.model_log and profile.log.ready:
            markers = " or ".join(map(repr, profile.log.ready))
            self._ready_line = f"the line {markers} in {profile.model_log}"
        check = profile.health.ready_check
        signs = (self._ready_line, check and f"{check.route} to show that the engine is ready")
        self._ready_signs = ", or ".join(sign for sign in signs if sign)
        self._needs_ready_line = profile.health.needs_ready_line and bool(self._ready_signs)
        self.file_awaited = ""
        self._causes = Causes()
        self._suspicion: _Suspicion | None = None
        self._pending_fault: _PendingFault | None = None
        self._questioned_at: float | None = None  # by a fatal line, with no success since
        self._test_began_at = math.inf
        self._answered_at = -math.inf
        self._probe = Probe(Answer.FAILED, "not probed yet")
        self._failed_probes = 0  # since one passed, or the engine was seen to work
        self._well_at = now
        self._worked_at = self._failed_at = -math.inf
        self._went_down = False
        self._was_loaded = False  # and nothing says that it has been started again
        self._certainly_dead = False  # until it shows that it has started again
        self.loading_since = now

    @property
    def error(self) -> str:
        return next((self.faults[fault] for fault in Fault if fault in self.faults), "")

    @property
    def looks_loaded(self) -> bool:
        passed = self._probe.answer is Answer.PASSED and not self._certainly_dead
        if self.file_awaited:
            return False
        return passed and (self.ready_line_seen or not self._needs_ready_line)

    @property
    def measurable(self) -> bool:
        return self.loaded and self.faults.keys() <= {Fault.BENCHMARK}

    @property
    def has_served(self) -> bool:
        """Whether a failure is that of a run which had loaded, even if that run has died since."""
        return (self.loaded or self._was_loaded) and not self.file_awaited

    @property
    def owes_an_answer(self) -> bool:
        """Whether only a request can show that the engine works."""
        doubted = self._questioned_at is not None or Fault.STALL in self.faults
        return doubted and self.faults.keys() <= {Fault.ANSWER, Fault.STALL, Fault.BENCHMARK}

    @property
    def in_doubt(self) -> bool:
        """Whether the next probe should not wait its turn."""
        return self._suspicion is not None or self._probe.answer is Answer.REFUSED

    @property
    def waiting_for(self) -> str:
        """What the engine has yet to do. Empty if it is up to the benchmark, or ready."""
        if self.file_awaited:
            return self.file_awaited
        if Fault.LOG in self.faults:
            return "the engine to restart and load"
        if self.phase in (Phase.READY, Phase.BENCHMARKING):
            return ""
        if self._probe.answer is not Answer.PASSED:
            return f"the engine to {'recover' if self.loaded else 'load'}: {self._probe.detail}"
        if not self.looks_loaded:
            return self._ready_signs
        return "the engine to answer a request" if self.owes_an_answer else ""

    def saw_line(self, line: Line, now: float) -> None:
        if line.mark is Mark.READY:
            self.ready_line_seen, self._certainly_dead = True, False
            if self._suspicion:
                self._suspicion.ready_again = True
        elif line.mark is Mark.START and not self.clients_can_write:
            # A standing log fault stays, so that a crash loop is one error and not a flicker.
            self._raise_log_fault(now)
            self._causes.forget()
            self._begin_loading(now)
            self.ready_line_seen = self._was_loaded = False
        elif line.mark is Mark.START:
            self._suspect(now).restarted = True
        elif line.mark is not Mark.INFO:
            self._saw_bad_news(line, now)

    def saw_file(self, waiting_for: str, error: str) -> None:
        """A hosted worker.py, without which the engine counts as not loaded."""
        self.file_awaited = waiting_for
        if error:
            self.faults[Fault.FILE] = error
        else:
            self.faults.pop(Fault.FILE, None)
        if waiting_for:
            self._went_down, self._was_loaded = True, False
            self._on(Event.RESTARTED)

    def saw_work(self, at: float) -> None:
        """Reply bytes or moving counters, which outweigh a health route that is slow or wrong."""
        if at > self._worked_at and self._probe.answer is not Answer.REFUSED:
            self._worked_at, self._well_at = at, max(at, self._well_at)
            self._failed_probes = 0
            if self._questioned_at is not None and at > self._questioned_at:
                self._drop_question()
            if Fault.HEALTH in self.faults and at > self._failed_at:
                del self.faults[Fault.HEALTH]
                self._probe = Probe(Answer.PASSED)

    def saw_test_begin(self, now: float) -> None:
        """Time the test request from now, because it may have waited behind a long job."""
        self._test_began_at = min(now, self._test_began_at)

    def saw_answer(self, failure: str, now: float) -> None:
        """Note how a request of the bencher's own has ended."""
        if not failure:
            self._answered_at = now
            self._drop_question()
            self.faults.pop(Fault.STALL, None)
        elif self._questioned_at is not None:
            self._fail_answer(f"the engine fails a test request: {failure}")

    def saw_probe(self, probe: Probe, now: float) -> None:
        self._probe = probe
        if probe.answer is Answer.PASSED:
            self._failed_probes, self._well_at = 0, now
            self.faults.pop(Fault.HEALTH, None)
            if self._went_down:  # a new run of the engine, even if its log does not say so
                self._went_down = False
                self._drop_question()
                self.faults.pop(Fault.STALL, None)
            if self._suspicion and now > self._suspicion.until:
                self._suspicion = None
            return
        refused = probe.answer is Answer.REFUSED
        if refused and self.loaded and self.file_awaited:  # the engine has gone with its file
            self._begin_loading(now)
            self.ready_line_seen = self.clients_can_write = False
        self._went_down |= refused
        self._certainly_dead &= not refused
        self._failed_probes += 1
        if not refused and now - self._worked_at < _WORK_OUTWEIGHS_S:
            return
        paused = not refused and now - self._well_at < self._profile.health.pause_seconds
        if self._suspicion and not (paused and probe.timed_out):
            self._confirm(self._suspicion, now, gone=refused)
        if self.loaded and self._failed_probes > FAILED_PROBES_ALLOWED and not paused:
            self._fail_health(now)

    def update_phase(self, now: float) -> None:
        if self._pending_fault and now >= self._pending_fault.due_at:
            self._raise_log_fault(now)
        if self.phase is Phase.READY and self._questioned_at is not None:
            limit_s = self._profile.stall_seconds or CLIENT_PATIENCE_S
            if now - self._test_began_at > limit_s:
                self._fail_answer(f"the engine has answered no request for {limit_s:g} s")
        if self.looks_loaded:
            self._pending_fault = None
            self.faults.pop(Fault.LOG, None)
            self.faults.pop(Fault.DEADLINE, None)
        elif not self.loaded and now - self.loading_since > self._profile.loading_seconds:
            late = (
                f"the engine did not load within {self._profile.loading_seconds:g} s "
                f"(LOADING_SECONDS); still waiting for {self.waiting_for}"
            )
            self.faults.setdefault(Fault.DEADLINE, self._with_cause(late, -math.inf))
        self._on(Event.FAULT if self.faults else Event.CLEARED)
        if self.looks_loaded and self.phase is Phase.LOADING:
            self.loaded = self._was_loaded = self.clients_can_write = True
            self._causes.forget()
            self._on(Event.LOADED)
        self._on(Event.SCORE_WANTED if self.score_wanted else Event.SCORE_KNOWN)

    def _on(self, event: Event) -> None:
        self.phase = TRANSITIONS.get((self.phase, event), self.phase)

    def _saw_bad_news(self, line: Line, now: float) -> None:
        names_cause = self._causes.hear(line, now)
        if line.mark is Mark.CERTAIN:
            self._certainly_dead, self.clients_can_write = True, False
        if self.clients_can_write:
            if line.mark is Mark.FATAL:
                self._suspect(now).fatal = line
                self._question(now)
            return
        if line.mark is not Mark.EXCEPTION:
            self._pending_fault = self._pending_fault or _PendingFault(line, now + _CAUSE_AWAITED_S)
            if line.mark is not Mark.ERROR:
                self._begin_loading(now)
                self.ready_line_seen = False
        if self._pending_fault and names_cause:
            self._pending_fault.due_at = now

    def _question(self, now: float) -> None:
        can_ask = self._profile.benchmark_route and not self._profile.health.route
        # A test request that succeeds may cause such a line too, and must not lead to the next.
        if can_ask and self._questioned_at is None and now - self._answered_at > _LOG_LAG_S:
            self._questioned_at = now

    def _drop_question(self) -> None:
        self._questioned_at, self._test_began_at = None, math.inf
        self.faults.pop(Fault.ANSWER, None)

    def _fail_answer(self, error: str) -> None:
        assert self._questioned_at is not None
        since = self._questioned_at - _DYING_S
        self.faults.setdefault(Fault.ANSWER, self._with_cause(error, since))

    def _suspect(self, now: float) -> _Suspicion:
        suspicion = self._suspicion = self._suspicion or _Suspicion(now)
        suspicion.until, suspicion.ready_again = now + _SUSPICION_S, False
        return suspicion

    def _confirm(self, suspicion: _Suspicion, now: float, *, gone: bool) -> None:
        """The engine agrees with its log. `gone`: so does its port, and the run is over."""
        if suspicion.fatal and self.loaded and not gone:
            self._fail_health(now)
        # One that has started again would answer that it loads. Silence is a frozen engine's.
        restarts = suspicion.restarted and not (suspicion.ready_again or self._probe.timed_out)
        if gone or restarts:
            self._was_loaded &= not suspicion.restarted
            self._begin_loading(now)
        if gone:
            self.clients_can_write, self._suspicion = False, None
            self.ready_line_seen = suspicion.ready_again
            if suspicion.fatal:
                self._pending_fault = _PendingFault(suspicion.fatal, now)

    def _fail_health(self, now: float) -> None:
        if Fault.HEALTH not in self.faults:
            failing = f"the engine fails its probes: {self._probe.detail}"
            self.faults[Fault.HEALTH], self._failed_at = (
                self._with_cause(failing, self._recently(now)),
                now,
            )

    def _raise_log_fault(self, now: float) -> None:
        if self._pending_fault:
            convicting = f"the model log says: {self._pending_fault.line.text}"
            self.faults.setdefault(
                Fault.LOG, self._causes.summary(self._recently(now)) or convicting
            )
            self._pending_fault = None

    def _recently(self, now: float) -> float:
        return max(now - _RECENT_S, self._well_at - _DYING_S)

    def _with_cause(self, error: str, since: float) -> str:
        return "; ".join(filter(None, (error, self._causes.summary(since))))

    def _begin_loading(self, now: float) -> None:
        if self.loaded or self._probe.answer is Answer.PASSED:
            self._probe = Probe(Answer.FAILED, "it has stopped")
        if self.loaded or not self.clients_can_write:
            self.loading_since = now
        self.loaded, self._went_down = False, True
        self.faults.pop(Fault.BENCHMARK, None)
        self._on(Event.RESTARTED)
