"""The payloads in a user's file: one JSON object, an array of them, or one after another."""

import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from workergate.errors import SetupError
from workergate.payloads.bounded_json import NonFinite

_DECODER = json.JSONDecoder(parse_constant=NonFinite)
_BETWEEN_VALUES = re.compile(r"\s*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_LAST_COMMA = re.compile(r",\s*[]}]")


class Written(NamedTuple):
    value: Any
    start: int
    end: int


def payloads_in(text: str, name: str) -> list[Written]:
    """Return at least one payload. Raises SetupError, which names the file and the line."""
    payloads = []
    try:
        for found in _values(text, 0, len(text), _BETWEEN_VALUES):
            is_array = isinstance(found.value, list)
            items = _values(text, found.start + 1, found.end - 1, _BETWEEN_ITEMS)
            for item in items if is_array else [found]:
                if not isinstance(item.value, dict):
                    problem = "a payload must be a JSON object, in curly brackets"
                    raise json.JSONDecodeError(problem, text, item.start)
                payloads.append(item)
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{name}, line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    if not payloads:
        raise SetupError(f"{name} holds no payload; write one as a JSON object")
    return payloads


def only_payload_in(text: str, name: str) -> str:
    """Return the payload as it is written."""
    first, *others = payloads_in(text, name)
    if others:
        line = text.count("\n", 0, others[0].start) + 1
        raise SetupError(f"{name}, line {line}: a second payload begins; keep only one")
    return text[first.start : first.end]


def _values(text: str, place: int, end: int, between: re.Pattern[str]) -> Iterator[Written]:
    while (gap := between.match(text, place)) and (start := gap.end()) < end:
        try:
            value, place = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            at = getattr(error, "pos", start)
            problem = _habit_at(text, at) or getattr(error, "msg", str(error))
            raise json.JSONDecodeError(f"not valid JSON ({problem})", text, at) from None
        yield Written(value, start, place)


def _habit_at(text: str, place: int) -> str | None:
    """Name what other formats allow. Python's own message only says what it expected."""
    if text.startswith(("//", "/*", "#", "```"), place):
        return "remove the comment or code fence"
    # Some versions of Python point at the comma, and others at the bracket.
    if _LAST_COMMA.match(text, len(text[: place + 1].rstrip("]}").rstrip()) - 1):
        return "remove the comma before the closing bracket"
    return None
