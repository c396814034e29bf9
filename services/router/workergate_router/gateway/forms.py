"""A multipart form becomes the JSON payload that workers take, with each file as a `data:` URL.

The parts stay views of the body and are written in pieces, so the JSON is the only copy. aiohttp's
reader would copy the body, and cannot tell where in it a part lies.
"""

import asyncio
import base64
import codecs
import re
from collections.abc import Iterator
from typing import NamedTuple

from aiohttp.helpers import parse_mimetype
from aiohttp.http import HeadersParser, HttpProcessingError

from workergate.http.disposition import disposition_parameters
from workergate.http.errors import HttpError
from workergate.payloads.data_urls import write_head
from workergate.payloads.payload import encode_json

# The JSON's size over the form's. Base64 adds a third, and escapes double quotes and line ends.
# Only control characters, which take six bytes each, can go beyond this.
MOST_GROWTH = 2

_GROWTH_MARGIN_BYTES = 2**20
_MOST_PARTS = 1000
_LONGEST_BOUNDARY_CHARS = 70
_LONGEST_HEADERS_BYTES = 8192
_PIECE_BYTES = 3 * 2**16  # base64 of a multiple of three has no padding
_AFTER_BOUNDARY = re.compile(rb"(--)|[ \t]{0,100}\r?\n")
_END_OF_HEADERS = re.compile(rb"\r?\n\r?\n")


class _Part(NamedTuple):
    name: str
    url_head: str  # empty unless the part is a file
    content: memoryview


async def form_as_json(content_type: str, body: bytes | bytearray) -> bytearray:
    fields: dict[str, list[_Part]] = {}
    payload = bytearray()
    try:
        for count, part in enumerate(_parts(content_type, body), 1):
            if count > _MOST_PARTS:
                raise HttpError(400, f"the form has over {_MOST_PARTS} parts; send fewer")
            fields.setdefault(part.name, []).append(part)
            await asyncio.sleep(0)  # all is here already, so nothing else would let streams go on
        for piece in _object(fields):
            payload += piece
            if len(payload) > MOST_GROWTH * len(body) + _GROWTH_MARGIN_BYTES:
                advice = "send binary data as a file, with a filename"
                raise HttpError(400, f"the form's text is full of control characters; {advice}")
            await asyncio.sleep(0)
    except (ValueError, HttpProcessingError):
        raise HttpError(400, "the body is not the multipart form that it claims to be") from None
    return payload


def _parts(content_type: str, body: bytes | bytearray) -> Iterator[_Part]:
    """Yield the form's parts. Raise ValueError or HttpProcessingError if it is broken."""
    boundary = parse_mimetype(content_type).parameters.get("boundary", "")
    if not 0 < len(boundary) <= _LONGEST_BOUNDARY_CHARS:
        raise ValueError
    first, delimiter = f"--{boundary}".encode(), f"\r\n--{boundary}".encode()
    place = len(first) + (0 if body.startswith(first) else body.index(b"\n" + first) + 1)
    while (line_end := _AFTER_BOUNDARY.match(body, place)) and not line_end[1]:
        start = line_end.end()
        if (gap := _END_OF_HEADERS.search(body, start, start + _LONGEST_HEADERS_BYTES)) is None:
            raise ValueError
        end = body.index(delimiter, gap.end() - 2)  # an empty part may lack its own line end
        yield _part(bytes(body[start : gap.start()]), memoryview(body)[gap.end() : end])
        place = end + len(delimiter)
    if line_end is None:
        raise ValueError


def _part(header_lines: bytes, content: memoryview) -> _Part:
    headers, _ = HeadersParser().parse_headers([*re.split(rb"\r?\n", header_lines), b""])
    parameters = disposition_parameters(headers.get("Content-Disposition", ""))
    if not (name := parameters.get("name")):
        raise ValueError
    if (filename := parameters.get("filename")) is None:
        return _Part(name, "", content)
    # Workers expect the files of `image[]` in `image`, so only the head keeps the brackets.
    field = name if name.endswith("[]") else ""
    head = write_head(headers.get("Content-Type", ""), filename, field)
    return _Part(name.removesuffix("[]"), head, content)


def _object(fields: dict[str, list[_Part]]) -> Iterator[bytes]:
    yield b"{"
    for number, (name, parts) in enumerate(fields.items()):
        is_list = len(parts) > 1 or name.endswith("[]")
        yield b"," * bool(number) + encode_json(name) + b":" + b"[" * is_list
        for index, part in enumerate(parts):
            yield b"," * bool(index) + b'"' + part.url_head.encode()
            yield from _content(part)
            yield b'"'
        yield b"]" * is_list
    yield b"}"


def _content(part: _Part) -> Iterator[bytes]:
    """Yield the inside of the part's JSON string. Raises ValueError if a text is not UTF-8."""
    starts = range(0, len(part.content), _PIECE_BYTES)
    pieces = (bytes(part.content[start : start + _PIECE_BYTES]) for start in starts)
    if part.url_head:
        return map(base64.b64encode, pieces)
    return (encode_json(text)[1:-1] for text in codecs.iterdecode(pieces, "utf-8"))
