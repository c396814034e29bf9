"""What a hook is given and what it may return. Built-in engines and users' own use the same.

parse(payload, settings)            -> the payload itself, another mapping, or a Form
workload(payload, settings)         -> a number; from here on, `payload` is what parse returned
response(reply, payload, settings)  -> a Reply
cancel(payload, settings)           -> an EngineCall or None; or it yields calls and is sent Replies
progress(payload, settings)         -> it yields calls likewise, and returns a mapping or None
benchmark payload(sample, settings) -> a mapping, as a client would send it
vary(payload, settings)             -> a benchmark payload given as data, with more placeholders
likeness(payload, settings)         -> any text or tuple; jobs with the same take about as long
delivered(body, payload, settings)  -> the workload that a whole reply really holds, or None
ready check(body, settings)         -> whether the engine has loaded

A hook refuses a request by raising PayloadError, whose message goes to the caller.
"""

import random
from collections.abc import Mapping
from typing import Any

import msgspec

from workergate.errors import PayloadError
from workergate.payloads.payload import Payload, Value
from workergate.payloads.payload import encode_json as encode_json
from workergate.payloads.words import WORDS
from workergate.settings import Settings

__all__ = [
    "EngineCall",
    "File",
    "Form",
    "Payload",
    "PayloadError",
    "Reply",
    "Sample",
    "Settings",
    "Value",
]


class File(msgspec.Struct, frozen=True):
    name: str
    content: bytes
    content_type: str = "application/octet-stream"


class Form(msgspec.Struct, frozen=True):
    """A form goes to the engine as multipart/form-data.

    A field's name may repeat, and a `bytes` value is UTF-8 text.
    """

    fields: list[tuple[str, str | bytes | File]]

    def get(self, name: str) -> str | bytes | File | None:
        """Return the first value of the field `name`, or None."""
        return next((value for key, value in self.fields if key == name), None)


def as_payload(parsed: Mapping[str, Any] | Form) -> Payload:
    """Return whatever a parse hook returned as a Payload, with only the `str` values of a form."""
    if isinstance(parsed, Payload):
        return parsed
    if isinstance(parsed, Form):
        parsed = {name: value for name, value in parsed.fields if isinstance(value, str)}
    return Payload(msgspec.Raw(encode_json(parsed)))


class Reply(msgspec.Struct, frozen=True):
    status: int
    body: bytes
    content_type: str = "application/json"


class EngineCall(msgspec.Struct, frozen=True):
    """A cancel or progress hook returns this to have a request sent to the engine."""

    path: str
    json: Any = None
    method: str = "POST"


class Sample(msgspec.Struct, frozen=True):
    """A benchmark hook builds one payload from these options."""

    rng: random.Random
    scale: float = 1.0  # A scale below 1 asks for a shorter request, for a slow engine.
    stream: bool = True
    dry_run: bool = False  # A dry run only checks the profile at startup. Its payload is not sent.

    def scaled(self, size: int, least: int = 1) -> int:
        return max(least, round(size * self.scale))

    def words(self, count: int) -> str:
        """Return `count` common English words, chosen at random."""
        return " ".join(self.rng.choices(WORDS, k=count))
