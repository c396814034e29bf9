"""What a hook is given and what it may return. Built-in engines and users' own use the same.

parse(payload, settings)            -> the payload itself, another mapping, or a Form
workload(payload, settings)         -> a number
response(reply, payload, settings)  -> a Reply
cancel(payload, settings)           -> an EngineCall, or None; `payload` is what parse returned
benchmark payload(sample, settings) -> a mapping, as a client would send it
delivered(body, payload, settings)  -> the workload that a benchmark reply really holds, or None
"""

import random
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode = msgspec.json.Decoder().decode


class Payload(Mapping[str, Any]):
    """A request's JSON object, read-only. A field is decoded only when it is asked for."""

    __slots__ = ("fields", "raw")

    def __init__(self, raw: msgspec.Raw) -> None:
        self.raw = raw
        self.fields = _decode_fields(raw)

    def __getitem__(self, name: str) -> Any:
        return _decode(self.fields[name])

    def __contains__(self, name: object) -> bool:
        return name in self.fields

    def __iter__(self) -> Iterator[str]:
        return iter(self.fields)

    def __len__(self) -> int:
        return len(self.fields)


class File(msgspec.Struct, frozen=True):
    name: str
    content: bytes
    content_type: str = "application/octet-stream"


class Form(msgspec.Struct, frozen=True):
    """Sent to the engine as multipart/form-data. A name may repeat."""

    fields: list[tuple[str, str | File]]


class Reply(msgspec.Struct, frozen=True):
    status: int
    body: bytes
    content_type: str = "application/json"


class EngineCall(msgspec.Struct, frozen=True):
    """A POST to a path on the engine."""

    path: str
    json: Any = None


class Sample(msgspec.Struct, frozen=True):
    """What to build one benchmark payload from."""

    rng: random.Random
    scale: float = 1.0  # below 1, a shorter request for a slow engine
    stream: bool = True
