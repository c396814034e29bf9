"""A multipart form as the JSON payload that workers take: each file becomes a `data:` URL."""

import asyncio
import base64
import warnings
from typing import Any
from urllib.parse import quote

from aiohttp import (
    BadContentDispositionHeader,
    BadContentDispositionParam,
    BodyPartReader,
    MultipartReader,
    StreamReader,
)
from aiohttp.base_protocol import BaseProtocol
from aiohttp.http import HttpProcessingError

from workergate.payloads.payload import encode_json
from workergate_router.inbound import RefusalError

_MOST_PARTS = 1000
_NAME_END_CHARS = 64
_PIECE_BYTES = 2**18

# These would print the client's header, and keep each one for good.
warnings.simplefilter("ignore", BadContentDispositionHeader)
warnings.simplefilter("ignore", BadContentDispositionParam)


async def form_as_json(content_type: str, body: bytes | bytearray) -> bytes:
    loop = asyncio.get_running_loop()
    stream = StreamReader(BaseProtocol(loop), limit=len(body) + 1, loop=loop)
    for start in range(0, len(body), _PIECE_BYTES):
        stream.feed_data(bytes(memoryview(body)[start : start + _PIECE_BYTES]))
    stream.feed_eof()
    fields: dict[str, list[str]] = {}
    try:
        reader = MultipartReader({"Content-Type": content_type}, stream)
        for _ in range(_MOST_PARTS):
            if (part := await reader.next()) is None:
                return encode_json({name: _value(name, values) for name, values in fields.items()})
            name, text = await _read(part)
            fields.setdefault(name, []).append(text)
    except (ValueError, AssertionError, RuntimeError, HttpProcessingError):
        raise RefusalError(400, "the body is not the multipart form that it claims to be") from None
    raise RefusalError(400, f"the form has over {_MOST_PARTS} parts; send fewer")


async def _read(part: object) -> tuple[str, str]:
    if not isinstance(part, BodyPartReader) or not part.name:
        raise ValueError
    content = bytearray()
    while not part.at_eof():
        content += await part.read_chunk(_PIECE_BYTES)
        await asyncio.sleep(0)  # all is here already, so nothing else would let streams go on
    if part.filename is None:
        return part.name, content.decode()
    name = quote(part.filename[-_NAME_END_CHARS:], safe="", errors="replace")
    start = f"data:application/octet-stream;name={name};base64,"
    return part.name.removesuffix("[]"), start + base64.b64encode(content).decode()


def _value(name: str, values: list[str]) -> Any:
    return values if len(values) > 1 or name.endswith("[]") else values[0]
