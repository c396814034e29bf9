"""Tracking follows an admitted request through the meter, and closes its entry in the accounts."""

import logging
import time
from collections.abc import Callable

from workergate.bus.events import Closed, Opened, Outcome
from workergate.payloads.reply_stats import ReplyStats
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.backends.exchange import ExchangeResult
from workergate_proxy.metering.billing import OpenBill
from workergate_proxy.metering.meter import Meter
from workergate_proxy.metering.request_cost import RequestCost

log = logging.getLogger(__name__)


class TrackedRequest:
    """Use this as a context manager, and set `result` before the block ends.

    Without a result, the request is settled as an error.
    """

    __slots__ = (
        *("_admitted_at", "_entry", "_meter", "_path", "_release_slot", "_started_at"),
        *("_tracker", "bill", "cost", "result"),
    )

    def __init__(
        self,
        tracker: "Tracker",
        path: str,
        entry: Opened,
        cost: RequestCost | None,
        admitted_at: float,
    ) -> None:
        self.cost = cost  # the estimate; None if the worker has no measured costs
        self.bill: OpenBill | None = None  # set before `start`, if the worker bills the request
        self.result: ExchangeResult | None = None
        self._tracker = tracker
        self._meter = tracker.meter
        self._path = path
        self._entry = entry
        self._admitted_at = admitted_at
        self._started_at = 0.0
        self._release_slot: Callable[[], None] | None = None

    def __enter__(self) -> "TrackedRequest":
        return self

    def __exit__(self, *_: object) -> None:
        self.settle(self.result or ExchangeResult(Outcome.ERROR))

    @property
    def reply_stats(self) -> ReplyStats | None:
        """Return where the reply's tokens are counted, if the meter or a bill needs them."""
        return self.bill.reply_stats if self.bill else self.cost

    def meter(self, cost: RequestCost | None) -> None:
        """Meter a request that was tracked without its cost."""
        self.cost = cost
        if cost:
            self._meter.open(cost, self._entry, time.monotonic())

    def start(self, release_slot: Callable[[], None]) -> None:
        """Record that the request goes to the engine. `stop` will call `release_slot`."""
        self._started_at, self._release_slot = time.monotonic(), release_slot
        if self.cost:
            self._meter.start(self.cost, self._started_at)
        if self.bill:
            self.bill.start()

    def stop(self) -> None:
        """Record that the request no longer occupies the engine, or no longer waits for it."""
        if self.cost:
            self._meter.stop(self.cost, time.monotonic())
        if release_slot := self._release_slot:
            self._release_slot = None
            if self.bill:
                self.bill.stop(time.monotonic() - self._started_at)
            release_slot()

    def settle(self, result: ExchangeResult) -> None:
        """Close the request's entry. Its actual work is added when the outbox takes the batch."""
        entry, now = self._entry, time.monotonic()
        # The accounts hold epoch times, but durations must not change when the clock is set.
        epoch = entry.entered_at - self._admitted_at
        closed = self._tracker.journal.close(
            entry,
            result.outcome,
            self._started_at and max(epoch + self._started_at, entry.entered_at),
            result.first_byte_at and epoch + result.first_byte_at,
            epoch + now,
        )
        if self.cost:
            self._tracker.awaiting_actual_work.append((closed, self.cost, result, now))
        if self.bill:
            self._tracker.awaiting_bill.append((closed, self.bill, result))
        if self._tracker.logs_each:
            about = {"request_idx": entry.request_idx}
            log.debug("%s ended: %s", self._path, result.outcome.name.lower(), extra=about)


class Tracker:
    def __init__(self, meter: Meter, journal: Journal) -> None:
        self.meter = meter
        self.journal = journal
        self.awaiting_actual_work: list[tuple[Closed, RequestCost, ExchangeResult, float]] = []
        self.awaiting_bill: list[tuple[Closed, OpenBill, ExchangeResult]] = []
        self.logs_each = log.isEnabledFor(logging.DEBUG)
        journal.before_batch = self._add_actual_work

    def track(
        self, path: str, entry: Opened, cost: RequestCost | None, admitted_at: float | None = None
    ) -> TrackedRequest:
        """Begin to track a request. `admitted_at` is for a job, which was admitted earlier."""
        now = time.monotonic()
        if cost:
            self.meter.open(cost, entry, now)
        return TrackedRequest(self, path, entry, cost, now if admitted_at is None else admitted_at)

    def _add_actual_work(self) -> None:
        """Add the actual work to the ended requests' events. A batch is cheaper than one by one."""
        ended, self.awaiting_actual_work = self.awaiting_actual_work, []
        for closed, cost, result, ended_at in ended:
            closed.actual_work = self.meter.actual_work(cost, result, ended_at)
        billed, self.awaiting_bill = self.awaiting_bill, []
        for closed, bill, result in billed:
            closed.bill = bill.close(result)
