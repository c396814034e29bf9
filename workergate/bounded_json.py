"""Decoding a client's JSON in bounded memory.

Millions of tiny values take over twenty times their size as Python objects, so they are counted
first. Both functions raise ValueError or RecursionError.
"""

import itertools
from typing import Any

import msgspec

MAX_FIELDS = 10_000
MAX_VALUES = 2_000_000

_SMALL_BYTES = 500_000
_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode


class _Name(str):
    """Unknown to msgspec, which therefore calls us for each one."""


def split_object(raw: msgspec.Raw | memoryview) -> dict[str, msgspec.Raw]:
    """The fields, as views of `raw`. One scan."""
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


def decode_value(raw: msgspec.Raw) -> Any:
    is_large_container = len(raw) > MAX_VALUES and memoryview(raw)[0] in b"[{"
    if is_large_container and sum(map(bytes(raw).count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ValueError(f"it holds more than {MAX_VALUES:,} values")
    return _decode(raw)
