"""The ledger adds up the proxy's events. It does no I/O, and the caller passes in the time.

Two rules always hold. A request is settled once, however often its events arrive. Load leaves the
counters only when the control plane has acknowledged a report that carried it.
"""

import math

from msgspec import Struct, field

from workergate.bus.events import Batch, Closed, Kind, Opened, Outcome
from workergate_reporter.accounting.usage import UsageTotals

# An engine that refuses a request does so within this time. Until then the request is not reported
# as new load, because a report cannot be taken back, and a refused request may have asked for any
# amount of work.
HOLD_BACK_S = 1.0

# Overestimated load becomes a credit that is subtracted from later reports. The credit expires
# after this time, so that it does not hide traffic that comes much later.
CREDIT_LASTS_S = 30

_NOT_DEMAND = (Outcome.CANCELLED, Outcome.CALLER_ERROR)
# The control plane hears of no such request. A session stands in for those within it.
UNREPORTED = (Kind.IN_SESSION, Kind.SPARE)


class LoadCounters(Struct):
    """These counters hold the workload that was admitted, rejected or served over some period."""

    admitted: float = 0.0
    cancelled: float = 0.0  # the part of `admitted` that turned out to need no work
    rejected: float = 0.0
    served: float = 0.0

    @property
    def new_load(self) -> float:
        return max(self.admitted - self.cancelled, 0.0)

    def plus(self, other: "LoadCounters") -> "LoadCounters":
        return LoadCounters(
            self.admitted + other.admitted,
            self.cancelled + other.cancelled,
            self.rejected + other.rejected,
            self.served + other.served,
        )


class Boot(Struct):
    """A boot is one run of the whole worker. It outlasts the restart of a single service."""

    began_at: float = 0.0
    loadtime: float = 0.0
    loadtime_acknowledged: bool = False
    received: int = 0  # the number of requests received during this boot


class Ledger(Struct):
    """The ledger holds the open requests, and the load that is still to be reported.

    It is stored as a MessagePack map, so a new field needs a default.
    """

    last_entry: tuple[int, int] = (0, 0)  # the epoch and sequence of the last applied batch
    open: dict[int, Opened] = {}
    # These requests were closed while the proxy was silent. Its own `Closed` events may still
    # arrive, and must then be ignored.
    given_up: set[int] = set()
    # `fresh` has not been in a report yet. `unacknowledged` was sent, but may not have arrived.
    fresh: LoadCounters = field(default_factory=LoadCounters)
    unacknowledged: LoadCounters = field(default_factory=LoadCounters)
    boot: Boot = field(default_factory=Boot)
    # Credits are overestimated load, keyed by the epoch second in which the error was found.
    credits: dict[int, float] = {}
    demand: float = 0.0  # the total of new and rejected load that has gone into reports
    usage: UsageTotals = field(default_factory=UsageTotals)

    @property
    def working(self) -> list[Opened]:
        """Return the open entries that count as load."""
        return [entry for entry in self.open.values() if entry.kind not in UNREPORTED]

    @property
    def load(self) -> float:
        return math.fsum(entry.workload for entry in self.working)

    def apply(self, entry_id: tuple[int, int], batch: Batch, now: float) -> list[Closed]:
        """Apply a batch of events unless it is a repeat, and return the requests it settles."""
        if entry_id[0] == self.last_entry[0] and entry_id <= self.last_entry:
            return []
        self.last_entry = entry_id
        for event in batch.closed:
            if event.bill:  # even if the request was given up, because that made no bill
                self.usage.add(event, event.bill)
        settled = [event for event in batch.closed if self._close(event, now)]
        if batch.complete:
            alive = {entry.id for entry in batch.opened}
            if batch.lacks_jobs:
                alive.update(entry.id for entry in self.open.values() if entry.kind is Kind.JOB)
            self.given_up &= alive
            dead = [entry for entry in self.open.values() if entry.id not in alive]
            for entry in dead:
                outcome = batch.job_outcomes.get(entry.id, Outcome.ERROR)
                settled.append(self._force_close(entry, outcome, now))
        for entry in batch.opened:
            known = self.open.get(entry.id)
            if not known and entry.id in self.given_up:
                continue
            self.open[entry.id] = entry
            if entry.kind is Kind.SPARE:
                continue
            if known:
                self._correct(known.workload, entry.workload, now)
            else:
                self._receive(entry, rejected=False)
        return settled

    def close_abandoned(self, outcome: Outcome, now: float) -> list[Closed]:
        """Settle the open requests of a proxy that is gone. Jobs stay open for the next proxy."""
        lost = [entry for entry in self.open.values() if entry.kind is not Kind.JOB]
        settled = [self._force_close(entry, outcome, now) for entry in lost]
        self.given_up.update(event.id for event in settled)
        return settled

    def begin_report(self, now: float) -> LoadCounters:
        """Return all unacknowledged load for a report. Later events go into the next report."""
        demand = (entry for entry in self.open.values() if entry.kind is not Kind.SPARE)
        recent = (entry for entry in demand if 0 <= now - entry.entered_at < HOLD_BACK_S)
        held = min(math.fsum(entry.workload for entry in recent), self.fresh.admitted)
        self.fresh.admitted -= held
        self._apply_credits(now)
        self.demand += self.fresh.new_load + self.fresh.rejected
        self.unacknowledged, self.fresh = (
            self.unacknowledged.plus(self.fresh),
            LoadCounters(admitted=held),
        )
        return self.unacknowledged

    def acknowledge_report(self) -> None:
        self.unacknowledged = LoadCounters()

    def _force_close(self, entry: Opened, outcome: Outcome, now: float) -> Closed:
        event = entry.closed(outcome, 0.0, 0.0, now)
        self._close(event, now)
        return event

    def _close(self, event: Closed, now: float) -> bool:
        """Account for a request's end. Return False if the request was already settled."""
        if event.id in self.given_up:
            self.given_up.remove(event.id)
            return False
        known, rejected = self.open.pop(event.id, None), event.outcome is Outcome.REJECTED
        if event.kind is Kind.SPARE:
            return True
        if known is None:
            self._receive(event, rejected=rejected)
        elif rejected:  # It was admitted first and rejected later.
            self.fresh.cancelled += known.workload
            self.fresh.rejected += known.workload
            return True
        workload = event.actual_work.workload if event.actual_work else event.workload
        self._correct((known or event).workload, workload, now)
        if event.outcome is Outcome.SERVED:
            self.fresh.served += workload
        elif event.outcome in _NOT_DEMAND and not event.actual_work:
            self.fresh.cancelled += workload
        return True

    def _correct(self, estimate: float, workload: float, now: float) -> None:
        """Add an underestimate to the new load, or keep an overestimate as a credit."""
        if workload > estimate:
            self.fresh.admitted += workload - estimate
        elif workload < estimate:
            self.credits[int(now)] = self.credits.get(int(now), 0) + estimate - workload

    def _apply_credits(self, now: float) -> None:
        """Subtract the credits from the new load, and drop those that have expired."""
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
        # Ids count up from the proxy's start time in nanoseconds, so an id places a request in this
        # boot even if the clock has been set back since.
        of_this_boot = max(entry.entered_at, entry.id / 1e9) >= self.boot.began_at
        if entry.kind is not Kind.IN_SESSION and of_this_boot:
            self.boot.received += 1
