import csv

from workergate.vast.usage import UsageRow
from workergate_cli.teams.usage import as_csv, as_table

ROWS = [
    UsageRow("2026-01-30", "red", "a", 1, 1000, 200, 30, 1.25),
    UsageRow("2026-01-31", "blue", "b\x1b[2J", 4, 50, 0, 6, 7.0),
    UsageRow("2026-01-31", "red", "a", 2, 3000, 400, 50, 2.25),
]


def cells(table):
    return [line.split() for line in table.splitlines()[3:]]


def test_the_table_adds_up_the_days_unless_it_is_daily():
    totals = as_table(ROWS, daily=False)

    assert totals.startswith("2026-01-30 to 2026-01-31 (UTC)")
    assert cells(totals) == [
        ["blue", r"b\x1b[2J", "4", "50", "0", "6", "7.0"],
        ["red", "a", "3", "4,000", "600", "80", "3.5"],
        ["Total", "7", "4,050", "600", "86", "10.5"],
    ]
    assert [row[:2] for row in cells(as_table(ROWS, daily=True))] == [
        *([row.day, row.key] for row in ROWS),
        ["Total", "7"],
    ]


def test_csv_has_exact_numbers_and_no_formula():
    row = UsageRow("2026-01-31", "red", '=SUM(1,"2")', 1, 2**53 + 1, 3, 4, 1.2345e-05)

    assert list(csv.DictReader(as_csv([row]).splitlines())) == [
        {
            "day": "2026-01-31",
            "key": "red",
            "model": "'" + row.model,
            "requests": "1",
            "input_tokens": "9007199254740993",
            "cached_tokens": "3",
            "output_tokens": "4",
            "engine_seconds": "0.000012345",
            "served_by": "own",
        }
    ]
