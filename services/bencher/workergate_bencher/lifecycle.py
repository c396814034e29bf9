"""The engine's phases, and what moves it between them. No I/O, and `now` is passed in.

The engine is failed exactly while a fault stands, and each kind of fault has its own way to clear.
"""

import enum

from workergate.engine_probe import Answer, Probe
from workergate.profile import Profile
from workergate.signals import Phase
from workergate_bencher.log_reader import Line, Mark

FAILED_PROBES_ALLOWED = 2


class Fault(enum.Enum):
    LOG = enum.auto()
    DEADLINE = enum.auto()
    HEALTH = enum.auto()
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


class Lifecycle:
    """Tell it what was seen, then call `settle`."""

    def __init__(self, profile: Profile, now: float) -> None:
        self.phase = Phase.LOADING
        self.faults: dict[Fault, str] = {}
        self.score_wanted = False
        self.ready_line_seen = False
        self.loaded = False  # this run of the engine has been loaded, whatever came after
        self._profile = profile
        self._ready_line = ""
        if profile.model_log and profile.log.ready:
            markers = " or ".join(map(repr, profile.log.ready))
            self._ready_line = f"the line {markers} in {profile.model_log}"
        check = profile.health.ready_check
        signs = (self._ready_line, check and f"{check.route} to show that the engine is ready")
        self._ready_signs = ", or ".join(sign for sign in signs if sign)
        self._needs_ready_line = profile.health.needs_ready_line and bool(self._ready_signs)
        self._probe = Probe(Answer.FAILED, "not probed yet")
        self._failed_probes = 0
        self._went_down = False
        self._loading_since = now

    @property
    def error(self) -> str:
        return next((self.faults[fault] for fault in Fault if fault in self.faults), "")

    @property
    def looks_loaded(self) -> bool:
        passed = self._probe.answer is Answer.PASSED
        return passed and (self.ready_line_seen or not self._needs_ready_line)

    @property
    def waiting_for(self) -> str:
        """What the engine has yet to do. Empty if it is up to the benchmark, or ready."""
        if Fault.LOG in self.faults:
            return self._ready_line or "the engine to restart"
        if self.phase in (Phase.READY, Phase.BENCHMARKING):
            return ""
        if self._probe.answer is not Answer.PASSED:
            return f"the engine to {'recover' if self.loaded else 'load'}: {self._probe.detail}"
        if not self.looks_loaded:
            return self._ready_signs
        return "the engine to answer a request" if Fault.STALL in self.faults else ""

    def saw_line(self, line: Line, now: float) -> None:
        if line.mark is Mark.READY:
            self.ready_line_seen = True
            for fault in (Fault.LOG, Fault.STALL):
                self.faults.pop(fault, None)
        elif line.mark is Mark.START:
            # A standing log fault stays, so that a crash loop is one error and not a flicker.
            self._engine_gone(now)
            self._on(Event.RESTARTED)
        elif line.mark is Mark.FATAL or (line.mark is Mark.ERROR and not self.loaded):
            # The first line names the cause; those after it are its consequences.
            self.faults.setdefault(Fault.LOG, f"the model log says: {line.text}")
            self._went_down = False
            if line.mark is Mark.FATAL:
                self._engine_gone(now)

    def saw_probe(self, probe: Probe) -> None:
        self._probe = probe
        if probe.answer is Answer.PASSED:
            self._failed_probes = 0
            self.faults.pop(Fault.HEALTH, None)
            if self._went_down and self.looks_loaded:
                self._went_down = False
                for fault in (Fault.LOG, Fault.STALL):
                    self.faults.pop(fault, None)
            return
        # Coming back after this is a new run of the engine, even if its log does not say so.
        self._went_down |= probe.answer is Answer.REFUSED or not self._ready_line
        self._failed_probes += 1
        if self.loaded and self._failed_probes > FAILED_PROBES_ALLOWED:
            self.faults.setdefault(Fault.HEALTH, f"the engine fails its probes: {probe.detail}")

    def settle(self, now: float) -> None:
        if self.looks_loaded:
            self.faults.pop(Fault.DEADLINE, None)
        elif not self.loaded and now - self._loading_since > self._profile.loading_seconds:
            self.faults.setdefault(
                Fault.DEADLINE,
                f"the engine did not load within {self._profile.loading_seconds:g} s "
                f"(LOADING_SECONDS); still waiting for {self.waiting_for}",
            )
        self._on(Event.FAULT if self.faults else Event.CLEARED)
        if self.looks_loaded and self.phase is Phase.LOADING:
            self.loaded = True
            self._on(Event.LOADED)
        self._on(Event.SCORE_WANTED if self.score_wanted else Event.SCORE_KNOWN)

    def _on(self, event: Event) -> None:
        self.phase = TRANSITIONS.get((self.phase, event), self.phase)

    def _engine_gone(self, now: float) -> None:
        self.loaded = self.ready_line_seen = False
        self._probe = Probe(Answer.FAILED, "it has stopped")
        self._loading_since = now
        self.faults.pop(Fault.BENCHMARK, None)
