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
                    problem = 'a payload must be an object, such as {"prompt": "Hello"}'
                    raise json.JSONDecodeError(problem, text, item.start)
                payloads.append(item)
    except json.JSONDecodeError as error:
        raise SetupError(
            f"{name}, line {error.lineno}, column {error.colno}: {error.msg}"
        ) from None
    if not payloads:
        raise SetupError(f'{name} holds no payload; write one, such as {{"prompt": "Hello"}}')
    return payloads


def only_payload_in(text: str, name: str) -> str:
    """Return the payload as it is written."""
    first, *others = payloads_in(text, name)
    if others:
        line = text.count("\n", 0, others[0].start) + 1
        raise SetupError(f"{name}, line {line}: a second payload begins; a job takes only one")
    return text[first.start : first.end]


def _values(text: str, place: int, end: int, between: re.Pattern[str]) -> Iterator[Written]:
    while (gap := between.match(text, place)) and (start := gap.end()) < end:
        try:
            value, place = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            problem, at = getattr(error, "msg", error), getattr(error, "pos", start)
            raise json.JSONDecodeError(f"not valid JSON ({problem})", text, at) from None
        yield Written(value, start, place)
