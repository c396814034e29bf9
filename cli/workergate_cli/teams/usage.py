"""This module renders usage: as totals for people, and as whole, exact rows for a bill."""

import csv
import io
from collections import defaultdict
from collections.abc import Sequence
from decimal import Decimal

from msgspec.structs import astuple

from workergate.vast.usage import OWN, UsageRow
from workergate_cli.teams.table import table

_COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")
_AMOUNTS = ("Requests", "Input tokens", "Of them cached", "Output tokens", "Engine seconds")
_STARTS_A_FORMULA = ("=", "+", "-", "@")


def as_table(rows: Sequence[UsageRow], *, daily: bool) -> str:
    labels: tuple[str, ...] = ("Day", "Team", "Model") if daily else ("Team", "Model")
    if any(row.served_by != OWN for row in rows):
        labels += ("Served by",)
    groups = defaultdict(list)
    for row in rows:
        cells = row.day, row.key, row.model or "-", row.served_by
        groups[cells[0 if daily else 1 :][: len(labels)]].append(row)
    lines = [(*group, *_totals(members)) for group, members in sorted(groups.items())]
    if len(lines) > 1:
        lines.append(("Total", *[""] * (len(labels) - 1), *_totals(rows)))
    headings = (*labels, *_AMOUNTS)
    days = " to ".join(sorted({min(row.day for row in rows), max(row.day for row in rows)}))
    return f"{days} (UTC)\n\n{table(headings, lines, range(len(labels), len(headings)))}"


def as_csv(rows: Sequence[UsageRow]) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(UsageRow.__struct_fields__)
    writer.writerows(map(_csv_cell, astuple(row)) for row in rows)
    return text.getvalue()


def _totals(rows: Sequence[UsageRow]) -> list[str]:
    counts = [f"{sum(getattr(row, name) for row in rows):,}" for name in _COUNTS]
    return [*counts, f"{sum(row.engine_seconds for row in rows):,.1f}"]


def _csv_cell(value: str | float) -> str:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip().startswith(_STARTS_A_FORMULA) else value
    return format(Decimal(repr(value)), "f")  # every digit, and no exponent
