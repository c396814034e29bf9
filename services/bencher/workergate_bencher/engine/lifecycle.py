"""This state machine moves the engine between its phases.

It does no I/O, and the caller passes in the time. The engine is failed for as long as any fault is
present, and each kind of fault clears in its own way.

Engines log what clients send them, including line breaks, so a client can forge a log line. From
the moment that clients can reach an engine until its port is seen closed, a line is therefore only
evidence, which a probe must confirm. An open port proves little, so an engine without a health
route must also answer a test request.
"""

import enum
import math
from dataclasses import dataclass

from workergate.bus.signals import Phase
from workergate.profiles.schema import Profile
from workergate.vast.patience import CLIENT_PATIENCE_S
from workergate_bencher.engine.causes import FailureCauses
from workergate_bencher.engine.log_reader import LogLine, LogMarker
from workergate_bencher.engine.probe import Probe, ProbeStatus

FAILED_PROBES_ALLOWED = 2
_EVIDENCE_TTL_S = 10
_WORK_OUTWEIGHS_S = 1.25  # a little more than the time between the proxy's heartbeats
_RECENT_S = 30
_RECOVERY_S = 5  # An engine that is healthy this long after a log line has recovered from it.
# A traceback's last line may come a moment after the line that marks the failure.
_CAUSE_WAIT_S = 1
_LOG_LAG_S = 1  # the longest time between the writing of a line and its reading


class Fault(enum.Enum):
    FILE = enum.auto()
    LOG = enum.auto()
    DEADLINE = enum.auto()
    HEALTH = enum.auto()
    TEST_REQUEST = enum.auto()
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
class _LogEvidence:
    """This is what the log claims about an engine that clients can reach, until a probe agrees."""

    until: float
    fatal: LogLine | None = None
    restarted: bool = False
    ready_again: bool = False


@dataclass
class _PendingFault:
    line: LogLine
    due_at: float


class Lifecycle:
    """This class tracks the engine's phase. Call the `on_*` methods, and then `update_phase`."""

    def __init__(self, profile: Profile, now: float) -> None:
        self.phase = Phase.LOADING
        self.faults: dict[Fault, str] = {}
        self.score_wanted = False
        self.ready_line_seen = False
        self.loaded = False  # This run of the engine has loaded, even if it has failed since.
        self.clients_can_write = False  # Clients' text may have reached this run's log.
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
        self._causes = FailureCauses()
        self._evidence: _LogEvidence | None = None
        self._pending_fault: _PendingFault | None = None
        # This is when a fatal line appeared, if no request has succeeded since.
        self._test_required_at: float | None = None
        self._test_began_at = math.inf
        self._test_passed_at = -math.inf
        self._probe = Probe(ProbeStatus.FAILED, "not probed yet")
        # The count restarts when a probe passes or the engine is seen to work.
        self._failed_probes = 0
        self._healthy_at = now
        self._worked_at = self._failed_at = -math.inf
        self._went_down = False
        # The engine has loaded, and nothing shows that it has been restarted since.
        self._was_loaded = False
        # This stays true until the engine shows that it has restarted.
        self._certainly_dead = False
        self.loading_since = now

    @property
    def error(self) -> str:
        return next((self.faults[fault] for fault in Fault if fault in self.faults), "")

    @property
    def looks_loaded(self) -> bool:
        passed = self._probe.status is ProbeStatus.PASSED and not self._certainly_dead
        if self.file_awaited:
            return False
        return passed and (self.ready_line_seen or not self._needs_ready_line)

    @property
    def measurable(self) -> bool:
        return self.loaded and self.faults.keys() <= {Fault.BENCHMARK}

    @property
    def has_served(self) -> bool:
        """Return whether the failing run had loaded, even if that run has died since."""
        return (self.loaded or self._was_loaded) and not self.file_awaited

    @property
    def needs_test_request(self) -> bool:
        """Return whether only a test request can show that the engine works."""
        unproven = self._test_required_at is not None or Fault.STALL in self.faults
        return unproven and self.faults.keys() <= {Fault.TEST_REQUEST, Fault.STALL, Fault.BENCHMARK}

    @property
    def needs_probe(self) -> bool:
        """Return whether the engine should be probed at once, ahead of the usual interval."""
        return self._evidence is not None or self._probe.status is ProbeStatus.REFUSED

    @property
    def waiting_for(self) -> str:
        """Describe what the engine has yet to do. This is empty if it is ready or benchmarking."""
        if self.file_awaited:
            return self.file_awaited
        if Fault.LOG in self.faults:
            return "the engine to restart and load"
        if self.phase in (Phase.READY, Phase.BENCHMARKING):
            return ""
        if self._probe.status is not ProbeStatus.PASSED:
            return f"the engine to {'recover' if self.loaded else 'load'}: {self._probe.detail}"
        if not self.looks_loaded:
            return self._ready_signs
        return "the engine to answer a request" if self.needs_test_request else ""

    def on_log_line(self, line: LogLine, now: float) -> None:
        if line.marker is LogMarker.READY:
            self.ready_line_seen, self._certainly_dead = True, False
            if self._evidence:
                self._evidence.ready_again = True
        elif line.marker is LogMarker.START and not self.clients_can_write:
            # An existing log fault stays, so a crash loop shows as one steady error.
            self._raise_log_fault(now)
            self._causes.clear()
            self._begin_loading(now)
            self.ready_line_seen = self._was_loaded = False
        elif line.marker is LogMarker.START:
            self._extend_evidence(now).restarted = True
        elif line.marker is not LogMarker.INFO:
            self._on_error_line(line, now)

    def on_file_state(self, waiting_for: str, error: str) -> None:
        """Record the state of a hosted worker.py. Until it is up, the engine is not loaded."""
        self.file_awaited = waiting_for
        if error:
            self.faults[Fault.FILE] = error
        else:
            self.faults.pop(Fault.FILE, None)
        if waiting_for:
            self._went_down, self._was_loaded = True, False
            self._transition(Event.RESTARTED)

    def on_progress(self, at: float) -> None:
        """Record that the engine made progress, which outweighs a slow or wrong health route.

        Progress is reply bytes, or a change in the engine's counters.
        """
        if at > self._worked_at and self._probe.status is not ProbeStatus.REFUSED:
            self._worked_at, self._healthy_at = at, max(at, self._healthy_at)
            self._failed_probes = 0
            if self._test_required_at is not None and at > self._test_required_at:
                self._clear_test()
            if Fault.HEALTH in self.faults and at > self._failed_at:
                del self.faults[Fault.HEALTH]
                self._probe = Probe(ProbeStatus.PASSED)

    def on_test_start(self, now: float) -> None:
        """Time the test request from now, because it may have waited behind a long job."""
        self._test_began_at = min(now, self._test_began_at)

    def on_test_result(self, failure: str, now: float) -> None:
        """Record how one of the bencher's own requests ended. `failure` is empty on success."""
        if not failure:
            self._test_passed_at = now
            self._clear_test()
            self.faults.pop(Fault.STALL, None)
        elif self._test_required_at is not None:
            self._fail_test(f"the engine fails a test request: {failure}")

    def on_probe(self, probe: Probe, now: float) -> None:
        self._probe = probe
        if probe.status is ProbeStatus.PASSED:
            self._failed_probes, self._healthy_at = 0, now
            self.faults.pop(Fault.HEALTH, None)
            # This is a new run of the engine, even if its log does not say so.
            if self._went_down:
                self._went_down = False
                self._clear_test()
                self.faults.pop(Fault.STALL, None)
            if self._evidence and now > self._evidence.until:
                self._evidence = None
            return
        refused = probe.status is ProbeStatus.REFUSED
        # The engine has stopped together with its hosted file.
        if refused and self.loaded and self.file_awaited:
            self._begin_loading(now)
            self.ready_line_seen = self.clients_can_write = False
        self._went_down |= refused
        self._certainly_dead &= not refused
        self._failed_probes += 1
        if not refused and now - self._worked_at < _WORK_OUTWEIGHS_S:
            return
        paused = not refused and now - self._healthy_at < self._profile.health.pause_seconds
        if self._evidence and not (paused and probe.timed_out):
            self._confirm(self._evidence, now, gone=refused)
        if self.loaded and self._failed_probes > FAILED_PROBES_ALLOWED and not paused:
            self._fail_health(now)

    def update_phase(self, now: float) -> None:
        if self._pending_fault and now >= self._pending_fault.due_at:
            self._raise_log_fault(now)
        if self.phase is Phase.READY and self._test_required_at is not None:
            limit_s = self._profile.stall_seconds or CLIENT_PATIENCE_S
            if now - self._test_began_at > limit_s:
                self._fail_test(f"the engine has answered no request for {limit_s:g} s")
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
        self._transition(Event.FAULT if self.faults else Event.CLEARED)
        if self.looks_loaded and self.phase is Phase.LOADING:
            self.loaded = self._was_loaded = self.clients_can_write = True
            self._causes.clear()
            self._transition(Event.LOADED)
        self._transition(Event.SCORE_WANTED if self.score_wanted else Event.SCORE_KNOWN)

    def _transition(self, event: Event) -> None:
        self.phase = TRANSITIONS.get((self.phase, event), self.phase)

    def _on_error_line(self, line: LogLine, now: float) -> None:
        names_cause = self._causes.record(line, now)
        if line.marker is LogMarker.CERTAIN:
            self._certainly_dead, self.clients_can_write = True, False
        if self.clients_can_write:
            if line.marker is LogMarker.FATAL:
                self._extend_evidence(now).fatal = line
                self._require_test(now)
            return
        if line.marker is not LogMarker.EXCEPTION:
            self._pending_fault = self._pending_fault or _PendingFault(line, now + _CAUSE_WAIT_S)
            if line.marker is not LogMarker.ERROR:
                self._begin_loading(now)
                self.ready_line_seen = False
        if self._pending_fault and names_cause:
            self._pending_fault.due_at = now

    def _require_test(self, now: float) -> None:
        can_test = self._profile.benchmark_route and not self._profile.health.route
        # A successful test request may log a fatal line too, which must not trigger another test.
        if can_test and self._test_required_at is None and now - self._test_passed_at > _LOG_LAG_S:
            self._test_required_at = now

    def _clear_test(self) -> None:
        self._test_required_at, self._test_began_at = None, math.inf
        self.faults.pop(Fault.TEST_REQUEST, None)

    def _fail_test(self, error: str) -> None:
        assert self._test_required_at is not None
        since = self._test_required_at - _RECOVERY_S
        self.faults.setdefault(Fault.TEST_REQUEST, self._with_cause(error, since))

    def _extend_evidence(self, now: float) -> _LogEvidence:
        evidence = self._evidence = self._evidence or _LogEvidence(now)
        evidence.until, evidence.ready_again = now + _EVIDENCE_TTL_S, False
        return evidence

    def _confirm(self, evidence: _LogEvidence, now: float, *, gone: bool) -> None:
        """Act on the log's evidence, which a failed probe has confirmed.

        `gone` means that the engine's port is closed, so its run is over.
        """
        if evidence.fatal and self.loaded and not gone:
            self._fail_health(now)
        # A restarted engine would answer that it is loading. A timeout means that it is frozen.
        restarts = evidence.restarted and not (evidence.ready_again or self._probe.timed_out)
        if gone or restarts:
            self._was_loaded &= not evidence.restarted
            self._begin_loading(now)
        if gone:
            self.clients_can_write, self._evidence = False, None
            self.ready_line_seen = evidence.ready_again
            if evidence.fatal:
                self._pending_fault = _PendingFault(evidence.fatal, now)

    def _fail_health(self, now: float) -> None:
        if Fault.HEALTH not in self.faults:
            failing = f"the engine fails its probes: {self._probe.detail}"
            self.faults[Fault.HEALTH], self._failed_at = (
                self._with_cause(failing, self._causes_since(now)),
                now,
            )

    def _raise_log_fault(self, now: float) -> None:
        if self._pending_fault:
            quoted = f"the model log says: {self._pending_fault.line.text}"
            self.faults.setdefault(
                Fault.LOG, self._causes.summary(self._causes_since(now)) or quoted
            )
            self._pending_fault = None

    def _causes_since(self, now: float) -> float:
        return max(now - _RECENT_S, self._healthy_at - _RECOVERY_S)

    def _with_cause(self, error: str, since: float) -> str:
        return "; ".join(filter(None, (error, self._causes.summary(since))))

    def _begin_loading(self, now: float) -> None:
        if self.loaded or self._probe.status is ProbeStatus.PASSED:
            self._probe = Probe(ProbeStatus.FAILED, "it has stopped")
        if self.loaded or not self.clients_can_write:
            self.loading_since = now
        self.loaded, self._went_down = False, True
        self.faults.pop(Fault.BENCHMARK, None)
        self._transition(Event.RESTARTED)
