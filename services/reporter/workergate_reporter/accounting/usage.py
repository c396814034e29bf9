"""These are the running totals of what teams have used, which the router adds to its own."""

from msgspec import Struct

from workergate.bus.events import Bill, Closed
from workergate.vast.extensions import UsageReport
from workergate.vast.usage import UsageRow, day_of

_DAY_S = 86_400


class UsageTotals(Struct):
    """The router adds only a row's growth, so no row may start again under the same `source`.

    The totals are stored with the ledger, so a new field needs a default.
    """

    source: str = ""
    rows: dict[tuple[str, str, str], UsageRow] = {}  # by day, team and model
    first_day: str = ""  # rows of earlier days may have been dropped

    def add(self, event: Closed, bill: Bill) -> None:
        # The first event names the source. A random name would change if the reporter died between
        # reporting that event and saving it, and the router would then count it twice.
        self.source = self.source or f"{event.id:x}-{round(event.completed_at * 1e6):x}"
        key = max(day_of(event.completed_at), self.first_day), bill.team, bill.model
        row = self.rows.get(key) or UsageRow(*key)
        self.rows[key] = UsageRow(  # a report that is on its way keeps the old row
            *key,
            requests=row.requests + 1,
            input_tokens=row.input_tokens + bill.input_tokens,
            cached_tokens=row.cached_tokens + bill.cached_tokens,
            output_tokens=row.output_tokens + bill.output_tokens,
            engine_seconds=row.engine_seconds + bill.engine_seconds,
        )

    def report(self) -> UsageReport | None:
        return UsageReport(self.source, tuple(self.rows.values())) if self.rows else None

    def acknowledge(self, report: UsageReport, now: float) -> None:
        """Drop the rows from before yesterday that a router has now seen in full."""
        yesterday = day_of(now - _DAY_S)
        for row in report.rows:
            if row.day < yesterday and self.rows.get(key := (row.day, row.key, row.model)) == row:
                del self.rows[key]
                self.first_day = max(self.first_day, yesterday)
