"""These rules read a batch's input file, and cut it into the parts from which its lines are run.

A part has two lines of text for each request: its custom_id as JSON, and its payload.
"""

import codecs
import hashlib
from collections.abc import AsyncIterable, AsyncIterator, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from workergate.payloads.bounded_json import decode_value, split_object
from workergate.settings import MB
from workergate_jobs.records import Problem

MOST_LINES = 50_000
LONGEST_LINE_BYTES = 20 * MB  # a line is held in memory three times over

_LONGEST_TEXT_BYTES = 2048
_UTF_16_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
_NOT_UTF_8 = "it is not UTF-8 text; save the file as UTF-8"


class BadLineError(Exception):
    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        self.problem = Problem(code, message, param)


class Request(NamedTuple):
    custom_id: str
    route: str
    model: str | None
    body: Raw


async def split_lines(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytearray]:
    """Yield each line, whatever its end. One that is too long comes cut, but still too long."""
    line, follows_return = bytearray(), False
    async for piece in pieces:
        text = piece.removeprefix(b"\n") if follows_return else piece
        follows_return = piece.endswith(b"\r")
        for stretch in text.splitlines(keepends=True):
            if len(line) <= LONGEST_LINE_BYTES:
                line += stretch.rstrip(b"\r\n")
            if stretch.endswith((b"\r", b"\n")):
                yield line
                line = bytearray()
    yield line


class LineReader:
    def __init__(self) -> None:
        self._line_of: dict[bytes, int] = {}  # by the digest of its custom_id

    def read(self, line: bytearray, number: int) -> Request | None:
        """Return a line's request, or None if it is empty. Raise BadLineError if it is wrong."""
        if line.startswith(codecs.BOM_UTF8):  # also within a file that was joined from several
            del line[: len(codecs.BOM_UTF8)]
        if not line or line.isspace():
            return None
        fields = _fields_of(line)
        custom_id = _text(fields, "custom_id")
        digest = hashlib.blake2s(custom_id.encode(), digest_size=16).digest()
        if (first := self._line_of.setdefault(digest, number)) != number:
            message = f"line {first} has the custom_id {custom_id!r:.100} too"
            raise BadLineError("duplicate_custom_id", message, "custom_id")
        if _text(fields, "method").strip().upper() != "POST":
            raise BadLineError("invalid_method", "`method` must be POST", "method")
        route = "/" + _text(fields, "url").strip().removeprefix("/")
        try:
            payload = split_object(body := _required(fields, "body"))
        except (ValueError, RecursionError):
            raise BadLineError("invalid_type", "`body` must be an object", "body") from None
        if payload.get("stream") == Raw(b"true"):
            message = "a batch's replies are whole; leave out `stream`"
            raise BadLineError("streaming_unsupported", message, "body.stream")
        return Request(custom_id, route, _short_text(payload.get("model")), body)


def _fields_of(line: bytearray) -> dict[str, Raw]:
    if len(line) > LONGEST_LINE_BYTES:
        message = f"it is longer than {LONGEST_LINE_BYTES // MB} MB; give each request a line"
        raise BadLineError("line_too_long", message)
    if line.startswith(_UTF_16_MARKS) or b"\0" in line:
        raise BadLineError("invalid_encoding", _NOT_UTF_8)
    try:
        if not line.isascii():
            line.decode()
        return split_object(line)
    except UnicodeDecodeError:
        raise BadLineError("invalid_encoding", _NOT_UTF_8) from None
    except (ValueError, RecursionError) as error:
        message = f"each line must be one whole JSON object: {error!s:.200}"
        raise BadLineError("invalid_json_line", message) from None


def _required(fields: dict[str, Raw], name: str) -> Raw:
    if name not in fields:
        raise BadLineError("missing_required_parameter", f"it has no `{name}`", name)
    return fields[name]


def _text(fields: dict[str, Raw], name: str) -> str:
    if text := _short_text(_required(fields, name)):
        return text
    message = f"`{name}` must be a string of 1 to {_LONGEST_TEXT_BYTES:,} bytes"
    raise BadLineError("invalid_type", message, name)


def _short_text(raw: Raw | None) -> str | None:
    try:
        value: Any = decode_value(raw) if raw and len(raw) <= _LONGEST_TEXT_BYTES + 2 else None
        return value if isinstance(value, str) and value.encode() else None
    except (ValueError, RecursionError):  # such as half an emoji
        return None


def add_to_part(part: bytearray, request: Request) -> None:
    for piece in (msgspec.json.encode(request.custom_id), b"\n", memoryview(request.body), b"\n"):
        part += piece


def requests_in(part: bytearray) -> Iterator[tuple[str, int, int]]:
    """Yield each request's custom_id, and its payload's offset and size."""
    start = 0
    while start < len(part):
        offset = part.index(b"\n", start) + 1
        custom_id = msgspec.json.decode(part[start:offset], type=str)
        start = part.index(b"\n", offset) + 1
        yield custom_id, offset, start - offset - 1
