"""This module lays out a table as plain lines. It never cuts or wraps a cell."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len

from workergate.runtime.logs import printable


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numbers: range = range(0)) -> str:
    """Return the table. The columns in `numbers` are aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(column: int, cell: str) -> str:
        padding = " " * (widths[column] - cell_len(cell))
        return padding + cell if column in numbers else cell + padding

    return "\n".join("  ".join(map(padded, range(len(row)), row)).rstrip() for row in cells)
