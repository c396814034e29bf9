"""What a hook is given and what it may return. Built-in engines and users' own use the same.

parse(payload, settings)            -> the payload itself, another mapping, or a Form
workload(payload, settings)         -> a number; from here on, `payload` is what parse returned
response(reply, payload, settings)  -> a Reply
cancel(payload, settings)           -> an EngineCall or None; or it yields calls and is sent Replies
benchmark payload(sample, settings) -> a mapping, as a client would send it
vary(payload, settings)             -> a benchmark payload given as data, with more placeholders
delivered(body, payload, settings)  -> the workload that a benchmark reply really holds, or None
ready check(body, settings)         -> whether the engine has loaded

A hook refuses a request by raising PayloadError, whose message goes to the caller.
"""

import json
import random
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from workergate.bounded_json import NonFinite, decode_value, split_object
from workergate.errors import PayloadError
from workergate.settings import Settings
from workergate.words import WORDS

__all__ = ["EngineCall", "File", "Form", "Payload", "PayloadError", "Reply", "Sample", "Settings"]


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


class File(msgspec.Struct, frozen=True):
    name: str
    content: bytes
    content_type: str = "application/octet-stream"


class Form(msgspec.Struct, frozen=True):
    """Sent to the engine as multipart/form-data. A name may repeat."""

    fields: list[tuple[str, str | File]]

    def get(self, name: str) -> str | File | None:
        """The first value of that name."""
        return next((value for key, value in self.fields if key == name), None)


class Reply(msgspec.Struct, frozen=True):
    status: int
    body: bytes
    content_type: str = "application/json"


class EngineCall(msgspec.Struct, frozen=True):
    """A request to a path on the engine."""

    path: str
    json: Any = None
    method: str = "POST"


class Sample(msgspec.Struct, frozen=True):
    """What to build one benchmark payload from."""

    rng: random.Random
    scale: float = 1.0  # below 1, a shorter request for a slow engine
    stream: bool = True
    dry_run: bool = False  # made only to check the profile at the start; it is not sent

    def scaled(self, size: int, least: int = 1) -> int:
        return max(least, round(size * self.scale))

    def words(self, count: int) -> str:
        """Common English words in a new order."""
        return " ".join(self.rng.choices(WORDS, k=count))
