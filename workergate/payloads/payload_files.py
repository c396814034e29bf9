"""This module reads the payloads in a user's file: one JSON object, an array, or JSON Lines."""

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


class PayloadSpan(NamedTuple):
    value: Any
    start: int
    end: int


def payloads_in(text: str, name: str) -> list[PayloadSpan]:
    """Return the file's payloads. Raise SetupError if it has none, or if its JSON is invalid."""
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
    """Return the text of the file's only payload. Raise SetupError if there are several."""
    first, *others = payloads_in(text, name)
    if others:
        line = text.count("\n", 0, others[0].start) + 1
        raise SetupError(f"{name}, line {line}: a second payload begins; keep only one")
    return text[first.start : first.end]


def _values(text: str, offset: int, end: int, between: re.Pattern[str]) -> Iterator[PayloadSpan]:
    while (gap := between.match(text, offset)) and (start := gap.end()) < end:
        try:
            value, offset = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            at = getattr(error, "pos", start)
            problem = _advice_at(text, at) or getattr(error, "msg", str(error))
            raise json.JSONDecodeError(f"not valid JSON ({problem})", text, at) from None
        yield PayloadSpan(value, start, offset)


def _advice_at(text: str, offset: int) -> str | None:
    """Return advice for a common mistake at this offset, such as a comment or a trailing comma.

    Python's own message says only what it expected.
    """
    if text.startswith(("//", "/*", "#", "```"), offset):
        return "remove the comment or code fence"
    # Some versions of Python point at the comma, and others at the bracket.
    if _LAST_COMMA.match(text, len(text[: offset + 1].rstrip("]}").rstrip()) - 1):
        return "remove the comma before the closing bracket"
    return None
