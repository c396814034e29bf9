"""This module reads and writes server-sent events, whose data is a JSON object or `[DONE]`."""

import re
from typing import Any

import msgspec

from workergate.payloads.reply_errors import END_OF_EVENTS

Event = dict[str, Any]

DONE: Event = {"type": "[DONE]"}

# Each match begins with the same byte, which makes the search several times quicker.
_END = re.compile(rb"\n(?:\n|(?<=\r\n)\r\n)")
# Some builds of llama.cpp send a failure in a field `error`, in place of `data`.
_FIELD = re.compile(rb"^(data|error):(.*)", re.MULTILINE)
_decode = msgspec.json.Decoder(Event).decode


def length_of_whole_events(text: bytes | bytearray, start: int) -> int:
    """Return where the last whole event ends, or 0. No event ends before `start`."""
    return max((end.end() for end in _END.finditer(text, max(start - 3, 0))), default=0)


def split_events(text: bytes) -> list[bytes]:
    """Split whole events, and keep each one's ending."""
    ends = [end.end() for end in _END.finditer(text)]
    return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def decode_event(text: bytes) -> Event | None:
    """Return an event's data, or None for a comment. Raise ValueError if it is not an object."""
    if not (fields := _FIELD.findall(text)):
        return None
    data = b"\n".join(value for _, value in fields).strip()
    if data == b"[DONE]":
        return DONE
    event = _decode(data)
    return {"error": event} if fields[0][0] == b"error" else event


def encode_event(event: Event) -> bytes:
    """Encode an event. Messages and Responses repeat its type as its name."""
    if event is DONE:
        return END_OF_EVENTS
    name = b"event: %b\n" % event["type"].encode() if "type" in event else b""
    return b"%bdata: %b\n\n" % (name, msgspec.json.encode(event))
