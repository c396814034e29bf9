"""This module decodes a request's JSON object one field at a time, and encodes it again."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from workergate.errors import PayloadError
from workergate.payloads.bounded_json import (
    SMALL_BYTES,
    NonFinite,
    decode_value,
    split_array,
    split_object,
    text_pieces,
)

_SHORT_BYTES = 65_536
_NULL = msgspec.Raw(b"null")
_EMPTY_TEXT = msgspec.Raw(b'""')
# The decoder is not strict, because engines accept "100" for 100.
_decode_number = msgspec.json.Decoder(float, strict=False).decode


class Payload(Mapping[str, Any]):
    """A payload is a request's JSON object. It is read-only, and decodes fields on demand."""

    __slots__ = ("_raw", "fields")

    def __init__(self, raw: msgspec.Raw | memoryview, name: str = "the payload") -> None:
        self._raw: msgspec.Raw | memoryview | None = raw
        try:
            self.fields = split_object(raw)
        except msgspec.ValidationError:
            raise PayloadError(f"{name} must be a JSON object") from None
        except (ValueError, RecursionError) as error:
            raise _unreadable(name, error) from None

    @property
    def raw(self) -> msgspec.Raw | memoryview:
        """Return the object as JSON. These are the client's bytes unless a field was changed."""
        if self._raw is None:
            self._raw = memoryview(encode_json(self.fields))
        return self._raw

    def with_fields(self, **changes: Any) -> "Payload":
        """Return a copy with these fields set, without decoding or encoding the others."""
        encoded = {
            name: value if isinstance(value, msgspec.Raw) else msgspec.Raw(encode_json(value))
            for name, value in changes.items()
        }
        changed = object.__new__(Payload)
        changed._raw, changed.fields = None, self.fields | encoded
        if sum(map(len, encoded.values())) > SMALL_BYTES:
            # Split the new JSON again, so that a large change is not in memory twice.
            return Payload(changed.raw)
        return changed

    def value(self, name: str) -> "Value":
        """Return a field without decoding it. A missing one is null."""
        return Value(name, self.fields.get(name, _NULL))

    def __getitem__(self, name: str) -> Any:
        try:
            return decode_value(self.fields[name])
        except (ValueError, RecursionError) as error:
            raise _unreadable(name, error) from None

    def __contains__(self, name: object) -> bool:
        return name in self.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)


class Value(msgspec.Struct, frozen=True):
    """This wraps a client's JSON value. Its methods take little memory, however large it is."""

    name: str  # Error messages use this name.
    raw: msgspec.Raw

    @property
    def is_null(self) -> bool:
        return self.raw == _NULL

    @property
    def is_empty(self) -> bool:
        """Return whether the value is null or an empty string."""
        return self.raw in (_NULL, _EMPTY_TEXT)

    @property
    def is_text(self) -> bool:
        return memoryview(self.raw)[0] == ord('"')

    @property
    def is_list(self) -> bool:
        return memoryview(self.raw)[0] == ord("[")

    @property
    def is_object(self) -> bool:
        return memoryview(self.raw)[0] == ord("{")

    def short(self) -> Any:
        """Decode a small value, such as a number or a name. Raise PayloadError if it is long."""
        if len(self.raw) > _SHORT_BYTES:
            raise PayloadError(f"{self.name:.100} is longer than {_SHORT_BYTES:,} bytes")
        try:
            return decode_value(self.raw)
        except (ValueError, RecursionError) as error:
            raise _unreadable(self.name, error) from None

    def pieces(self) -> Iterator[str]:
        """Yield a string's text in pieces. Any other value yields nothing."""
        try:
            yield from text_pieces(self.raw) if self.is_text else ()
        except ValueError as error:
            raise _unreadable(self.name, error) from None

    def items(self, most: int) -> list["Value"]:
        """Return a list's first `most` items. Null has none, and any other value is one item."""
        if not self.is_list:
            return [] if self.is_null else [self][:most]
        try:
            return [Value(self.name, raw) for raw in split_array(self.raw, most)]
        except (ValueError, RecursionError) as error:
            raise _unreadable(self.name, error) from None

    def fields(self) -> Payload:
        return Payload(self.raw, self.name)


def _unreadable(name: str, error: Exception) -> PayloadError:
    return PayloadError(f"{name:.100} cannot be read: {error}")


def first_number(fields: Mapping[str, msgspec.Raw], paths: Iterable[str]) -> float | None:
    """Return the first number of 0 or more that is found at one of these dotted paths.

    A negative number is skipped, because engines use -1 for "no limit".
    """
    for path in paths:
        number = _number_at(fields, path)
        if number is not None and number >= 0:
            return number
    return None


def _number_at(fields: Mapping[str, msgspec.Raw], path: str) -> float | None:
    name, _, rest = path.partition(".")
    if (raw := fields.get(name)) is None or (not rest and len(raw) > _SHORT_BYTES):
        return None
    try:
        return _number_at(Payload(raw).fields, rest) if rest else _decode_number(raw)
    except (PayloadError, ValueError):
        return None


def _as_builtin(value: Any) -> Any:
    if isinstance(value, Mapping):
        return value.fields if isinstance(value, Payload) else dict(value)
    if isinstance(value, NonFinite):
        return msgspec.Raw(json.dumps(value))
    raise TypeError(f"JSON cannot hold a {type(value).__name__}")


def _for_python_json(value: Any) -> Any:
    if isinstance(value, msgspec.Raw):
        return decode_value(value)
    return dict(value) if isinstance(value, Mapping) else msgspec.to_builtins(value, enc_hook=_keep)


def _keep(value: Any) -> Any:
    return float(value) if isinstance(value, NonFinite) else _as_builtin(value)


def encode_json(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value, enc_hook=_as_builtin)
    except UnicodeEncodeError:
        # The value holds a lone surrogate, which JSON can carry only as an escape.
        fields = value.fields if isinstance(value, Payload) else value
    if isinstance(fields, dict) and any(
        isinstance(v, msgspec.Raw | Payload) for v in fields.values()
    ):
        return _joined(fields)
    return json.dumps(value, default=_for_python_json).encode()


def _joined(fields: dict[str, Any]) -> bytes:
    """Encode an object without decoding its raw fields, which Python's `json` cannot do."""
    pieces: list[bytes | memoryview] = []
    for name, value in fields.items():
        encoded = memoryview(value) if isinstance(value, msgspec.Raw) else encode_json(value)
        pieces += b"," if pieces else b"{", json.dumps(str(name)).encode(), b":", encoded
    return b"".join((*pieces, b"}"))
