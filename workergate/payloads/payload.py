"""A request's JSON object, decoded one field at a time, and writing it again."""

import json
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from workergate.errors import PayloadError
from workergate.payloads.bounded_json import NonFinite, decode_value, split_object

# Not strict, because engines take "100" for 100.
_decode_number = msgspec.json.Decoder(float, strict=False).decode


class Payload(Mapping[str, Any]):
    """A request's JSON object, read-only. A field is decoded only when it is asked for."""

    __slots__ = ("_raw", "fields")

    def __init__(self, raw: msgspec.Raw | memoryview, name: str = "the payload") -> None:
        self._raw: msgspec.Raw | memoryview | None = raw
        try:
            self.fields = split_object(raw)
        except msgspec.ValidationError:
            raise PayloadError(f"{name} must be a JSON object") from None
        except (ValueError, RecursionError) as error:
            raise PayloadError(f"{name} cannot be read: {error}") from None

    @property
    def raw(self) -> msgspec.Raw | memoryview:
        """The object as JSON: the client's own bytes, unless a field was changed."""
        if self._raw is None:
            self._raw = memoryview(encode_json(self.fields))
        return self._raw

    def with_fields(self, **changes: Any) -> "Payload":
        """A copy with these fields set. The others are neither decoded nor encoded again."""
        changed = object.__new__(Payload)
        changed._raw = None
        changed.fields = self.fields | {k: msgspec.Raw(encode_json(v)) for k, v in changes.items()}
        return changed

    def __getitem__(self, name: str) -> Any:
        try:
            return decode_value(self.fields[name])
        except (ValueError, RecursionError) as error:
            raise PayloadError(f"{name} cannot be read: {error}") from None

    def __contains__(self, name: object) -> bool:
        return name in self.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)


def first_number(payload: Payload, paths: Iterable[str]) -> float | None:
    """In the first of these fields (dotted paths) that holds one. -1, for no limit, is skipped."""
    for path in paths:
        number = _number_at(payload, path)
        if number is not None and number >= 0:
            return number
    return None


def _number_at(payload: Payload, path: str) -> float | None:
    name, _, rest = path.partition(".")
    if (raw := payload.fields.get(name)) is None:
        return None
    try:
        return _number_at(Payload(raw), rest) if rest else _decode_number(raw)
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
    except UnicodeEncodeError:  # half an emoji, which only an escape can carry
        return json.dumps(value, default=_for_python_json).encode()
