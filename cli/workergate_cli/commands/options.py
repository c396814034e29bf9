"""These option types read a value in the same way as the settings do."""

from collections.abc import Callable
from datetime import date, datetime
from typing import Any

import click

from workergate.settings import variables as var


def option_type(name: str, reader: Callable[[str], Any]) -> Callable[[object], Any]:
    def read(value: object) -> Any:
        try:
            return reader(str(value).strip())
        except ValueError as advice:
            raise click.BadParameter(f"{value!r}; use {advice}") from None

    read.__name__ = name  # click shows this name in --help.
    return read


def _day(text: str) -> date:
    try:
        return datetime.strptime(text, "%Y-%m-%d").date()
    except ValueError:
        raise ValueError("a day such as 2026-01-31") from None


DAY = option_type("day", _day)
POSITIVE = option_type("number", var.positive)
NOT_NEGATIVE = option_type("number", var.not_negative)
ROUTE = option_type("path", var.route)
