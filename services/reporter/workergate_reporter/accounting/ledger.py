"""The accounts, folded from the proxy's events. Pure: no I/O, and the time is passed in.

Two things always hold. A request is settled once, however often its events arrive. And load leaves
the counters only when a report that carried it has been acknowledged.
"""

import math

from msgspec import Struct, field

from workergate.bus.events import Batch, Closed, Kind, Opened, Outcome

# An engine refuses within this time. Until then a request is not reported as new load, because a
# report cannot be taken back, and a refused request may have asked for any amount.
TRIAL_S = 1.0

# Load that was overestimated is taken off later reports, but not off traffic that comes much later.
CREDIT_LASTS_S = 30

_NOT_DEMAND = (Outcome.CANCELLED, Outcome.CALLER_ERROR)


class Flow(Struct):
    """Workload that has moved over some time."""

    admitted: float = 0.0
    cancelled: float = 0.0  # admitted, and then found not to be work
    rejected: float = 0.0
    served: float = 0.0

    @property
    def new_load(self) -> float:
        return max(self.admitted - self.cancelled, 0.0)

    def plus(self, other: "Flow") -> "Flow":
        return Flow(
            self.admitted + other.admitted,
            self.cancelled + other.cancelled,
            self.rejected + other.rejected,
            self.served + other.served,
        )


class Boot(Struct):
    began_at: float = 0.0
    loadtime: float = 0.0
    loadtime_acknowledged: bool = False
    received: int = 0


class Ledger(Struct):
    """Stored as a MessagePack map: add fields only with a default."""

    last_entry: tuple[int, int] = (0, 0)  # epoch and sequence
    open: dict[int, Opened] = {}
    given_up: set[int] = set()  # closed for a silent proxy, whose own end may still come
    fresh: Flow = field(default_factory=Flow)
    unacknowledged: Flow = field(default_factory=Flow)
    boot: Boot = field(default_factory=Boot)
    # Was or will be reported as load, and then was not needed; by the second when that was seen.
    credits: dict[int, float] = {}
    demand: float = 0.0  # all that the reports have been given

    @property
    def working(self) -> list[Opened]:
        """A session stands for the requests inside it."""
        return [entry for entry in self.open.values() if entry.kind is not Kind.IN_SESSION]

    @property
    def load(self) -> float:
        return math.fsum(entry.workload for entry in self.working)

    def apply(self, entry_id: tuple[int, int], batch: Batch, now: float) -> list[Closed]:
        """Returns what this batch settles."""
        if entry_id[0] == self.last_entry[0] and entry_id <= self.last_entry:
            return []
        self.last_entry = entry_id
        settled = [end for end in batch.closed if self._close(end, now)]
        if batch.complete:
            alive = {entry.id for entry in batch.opened}
            self.given_up &= alive
            dead = [entry for entry in self.open.values() if entry.id not in alive]
            settled += [self._close_for_proxy(entry, Outcome.ERROR, now) for entry in dead]
        for entry in batch.opened:
            if known := self.open.get(entry.id):
                self._correct(known.workload, entry.workload, now)
                self.open[entry.id] = entry
            elif entry.id not in self.given_up:
                self.open[entry.id] = entry
                self._receive(entry, rejected=False)
        return settled

    def give_up(self, outcome: Outcome, now: float) -> list[Closed]:
        """Settle what is open, because the proxy no longer can. Jobs wait for the next proxy."""
        lost = [entry for entry in self.open.values() if entry.kind is not Kind.JOB]
        settled = [self._close_for_proxy(entry, outcome, now) for entry in lost]
        self.given_up.update(end.id for end in settled)
        return settled

    def begin_report(self, now: float) -> Flow:
        """All that is not acknowledged yet. What comes later waits for the next report."""
        young = (entry for entry in self.open.values() if 0 <= now - entry.entered_at < TRIAL_S)
        held = min(math.fsum(entry.workload for entry in young), self.fresh.admitted)
        self.fresh.admitted -= held
        self._repay(now)
        self.demand += self.fresh.new_load + self.fresh.rejected
        self.unacknowledged, self.fresh = self.unacknowledged.plus(self.fresh), Flow(admitted=held)
        return self.unacknowledged

    def acknowledge_report(self) -> None:
        self.unacknowledged = Flow()

    def _close_for_proxy(self, entry: Opened, outcome: Outcome, now: float) -> Closed:
        end = entry.closed(outcome, 0.0, 0.0, now)
        self._close(end, now)
        return end

    def _close(self, end: Closed, now: float) -> bool:
        if end.id in self.given_up:
            self.given_up.remove(end.id)
            return False
        rejected = end.outcome is Outcome.REJECTED
        if (known := self.open.pop(end.id, None)) is None:
            self._receive(end, rejected=rejected)
        elif rejected:  # after it had been admitted
            self.fresh.cancelled += known.workload
            self.fresh.rejected += known.workload
            return True
        workload = end.actual_cost.workload if end.actual_cost else end.workload
        self._correct((known or end).workload, workload, now)
        if end.outcome is Outcome.SERVED:
            self.fresh.served += workload
        elif end.outcome in _NOT_DEMAND and not end.actual_cost:
            self.fresh.cancelled += workload
        return True

    def _correct(self, booked: float, workload: float, now: float) -> None:
        if workload > booked:
            self.fresh.admitted += workload - booked
        elif workload < booked:
            self.credits[int(now)] = self.credits.get(int(now), 0) + booked - workload

    def _repay(self, now: float) -> None:
        credits, self.credits = self.credits, {}
        for second, credit in credits.items():
            if abs(now - second) <= CREDIT_LASTS_S:
                repaid = min(credit, self.fresh.new_load)
                self.fresh.admitted -= repaid
                if credit > repaid:
                    self.credits[second] = credit - repaid

    def _receive(self, entry: Opened, *, rejected: bool) -> None:
        if rejected:
            self.fresh.rejected += entry.workload
        else:
            self.fresh.admitted += entry.workload
        # Ids count up from their proxy's start in nanoseconds, whatever the clock has done since.
        of_this_boot = max(entry.entered_at, entry.id / 1e9) >= self.boot.began_at
        if entry.kind is not Kind.IN_SESSION and of_this_boot:
            self.boot.received += 1
