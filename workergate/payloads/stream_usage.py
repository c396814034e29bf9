"""Most engines state a stream's counts only on request. So we ask, and hide the answer.

A client that did not ask may fail on the usage event, which has no `choices`.
"""

import contextlib
import re
from collections.abc import Callable, Mapping

import msgspec

from workergate.payloads.bounded_json import Json, split_object

_TRUE, _NULL = msgspec.Raw(b"true"), msgspec.Raw(b"null")
_OBJECT_START = re.compile(rb"\s*\{")
# Inside a JSON string the quotes would be escaped, so no generated text matches.
_has_usage = re.compile(rb'"usage"\s*:\s*\{').search
_DATA_LINE = re.compile(rb"^data:(.*)\n(?:\r?\n)?", re.MULTILINE)
_is_empty = re.compile(rb"null|\[\s*\]").fullmatch
_LONGEST_HELD_BYTES = 65_536


def asking_for_usage(
    body: Json, fields: Mapping[str, msgspec.Raw]
) -> tuple[bytes | memoryview, ...] | None:
    """Return a payload's body in pieces with `include_usage` set, or None if it needs no change."""
    if fields.get("stream") != _TRUE:
        return None
    if (given := fields.get("stream_options")) is None:
        start = _OBJECT_START.match(body)
        assert start
        return b'{"stream_options":{"include_usage":true},', memoryview(body)[start.end() :]
    try:
        options = {} if given == _NULL else split_object(given)
    except (ValueError, RecursionError):  # the engine will refuse it
        return None
    if options.get("include_usage") == _TRUE:
        return None
    changed = {**fields, "stream_options": options | {"include_usage": _TRUE}}
    return (msgspec.json.encode(changed),)


class UsageFilter:
    """The filter passes a stream on by whole lines, without its usage."""

    __slots__ = ("_held", "_write")

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._held = b""  # the start of a line

    def write(self, piece: bytes) -> None:
        if self._held or piece[-1:] != b"\n":
            piece = self._held + piece
            end = piece.rfind(b"\n") + 1
            if len(piece) - end > _LONGEST_HELD_BYTES:  # a usage event is much shorter
                end = len(piece)
            piece, self._held = piece[:end], piece[end:]
        if _has_usage(piece):
            piece = _DATA_LINE.sub(_without_usage, piece)
        if piece:
            self._write(piece)

    def flush(self) -> None:
        if self._held:
            self._write(self._held)


def _without_usage(line: re.Match[bytes]) -> bytes:
    if _has_usage(line[1]):
        with contextlib.suppress(ValueError, RecursionError):
            fields = split_object(line[1])
            if fields.pop("usage", None) is None:
                return line[0]
            if "error" not in fields and _is_empty(fields.get("choices", _NULL)):
                return b""
            return b"data: " + msgspec.json.encode(fields) + line.string[line.end(1) : line.end()]
    return line[0]
