"""Decoding a client's JSON in bounded memory. The functions raise ValueError or RecursionError.

Millions of tiny values take over twenty times their size as Python objects, so they are counted
first. Python's `json` also writes NaN, Infinity and half an emoji, which engines accept and msgspec
does not; those take a slower path, tried only after the fast one has failed.
"""

import itertools
import json
import re
from typing import Any

import msgspec

MAX_FIELDS = 10_000
MAX_VALUES = 2_000_000

Json = msgspec.Raw | bytes | bytearray | memoryview

_SMALL_BYTES = 500_000
_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
# Each has the length of what it hides, and is valid both inside a string and as a value.
_MASKS = {
    b"NaN": b"[ ]",
    b"-Infinity": b"[       ]",
    b"Infinity": b"[      ]",
    rb"\ud": rb"\u0",
    rb"\uD": rb"\u0",
}
_NAME = re.compile(rb'\s*[{,]\s*("[^"\\]*(?:\\.[^"\\]*){0,1000}")\s*:\s*')


class NonFinite(float):
    """A client's NaN or Infinity. msgspec would write a plain float of that value as null."""


class _Name(str):
    """Unknown to msgspec, which therefore calls us for each one."""


def split_object(raw: Json) -> dict[str, msgspec.Raw]:
    """The fields, as views of `raw`. One scan."""
    try:
        return _split_strictly(raw)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        masked = bytes(raw)
        for odd, mask in _MASKS.items():
            masked = masked.replace(odd, mask)
    return _unmasked(_split_strictly(masked), masked, memoryview(raw))


def _split_strictly(raw: Json) -> dict[str, msgspec.Raw]:
    if len(raw) < _SMALL_BYTES:
        return _decode_fields(raw)
    seen = itertools.count(1)

    def count(_: type, name: str) -> _Name:
        if next(seen) > MAX_FIELDS:
            raise OverflowError  # msgspec would report a ValueError as a wrong type
        return _Name(name)

    try:
        fields = msgspec.json.decode(raw, type=dict[_Name, msgspec.Raw], dec_hook=count)
    except OverflowError:
        raise ValueError(f"it has more than {MAX_FIELDS:,} fields") from None
    return {str(name): value for name, value in fields.items()}


def _unmasked(
    fields: dict[str, msgspec.Raw], masked: bytes, original: memoryview
) -> dict[str, msgspec.Raw]:
    """The same stretches of the original."""
    found, end = {}, 0
    for value in fields.values():
        name = _NAME.match(masked, end)
        if name is None or not masked.startswith(value, name.end()):
            break
        end = name.end() + len(value)
        spelling = bytes(original[name.start(1) : name.end(1)])
        found[json.loads(spelling)] = msgspec.Raw(original[name.end() : end])
    if len(found) < len(fields) or _NAME.match(masked, end):
        raise ValueError("it repeats a field")
    return found


def decode_value(raw: Json) -> Any:
    is_large_container = len(raw) > MAX_VALUES and memoryview(raw)[0] in b"[{"
    if is_large_container and sum(map(bytes(raw).count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ValueError(f"it holds more than {MAX_VALUES:,} values")
    try:
        return _decode(raw)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return json.loads(bytes(raw), parse_constant=NonFinite)


def is_deeper_than(value: Any, levels: int) -> bool:
    """For a decoded value that will be kept, and encoded again where less stack is left."""
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_deeper_than(item, levels - 1) for item in items)
