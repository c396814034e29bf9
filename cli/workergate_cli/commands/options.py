"""These option types read a value in the same way as the settings do."""

from collections.abc import Callable
from typing import Any

import click

from workergate.settings import variables as var


def _option_type(name: str, reader: Callable[[str], Any]) -> Callable[[object], Any]:
    def read(value: object) -> Any:
        try:
            return reader(str(value).strip())
        except ValueError as advice:
            raise click.BadParameter(f"{value!r}; use {advice}") from None

    read.__name__ = name  # click shows this name in --help.
    return read


POSITIVE = _option_type("number", var.positive)
NOT_NEGATIVE = _option_type("number", var.not_negative)
ROUTE = _option_type("path", var.route)
