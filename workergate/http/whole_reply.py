"""This module encodes a whole reply, so that it can be written in one call.

aiohttp's own response class takes a tenth of a small request's CPU time.
"""

import email.utils
import functools
import time
from collections.abc import Mapping
from http.client import responses as reasons

from aiohttp import HttpVersion11, web
from aiohttp.http import SERVER_SOFTWARE

from workergate.runtime.reply_headers import Headers

_WITHOUT_BODY = (204, 304)


class SentReply:
    """A handler returns this stand-in for a response, to leave aiohttp nothing more to send."""

    __slots__ = ("keep_alive", "status")
    prepared = True

    def __init__(self, status: int, keep_alive: bool) -> None:
        self.status = status
        self.keep_alive = keep_alive

    def force_close(self) -> None:
        self.keep_alive = False

    async def prepare(self, request: web.BaseRequest) -> None: ...

    async def write_eof(self) -> None: ...


def encode_reply(
    request: web.BaseRequest,
    status: int,
    headers: Headers,
    own_headers: Mapping[str, str],
    body: bytes,
) -> tuple[bytes, bytes]:
    """Return a reply's head and body. No header may contain a line break.

    The headers in `own_headers` replace those of the same name in `headers`.
    """
    replaced = (
        ("content-length", *map(str.lower, own_headers)) if own_headers else ("content-length",)
    )
    head = _first_lines(status, request.version, request.keep_alive, int(time.time()))
    for name, value in headers:
        if name.lower() not in replaced:
            head += f"{name}: {value}\r\n"
    for name in own_headers:
        head += f"{name}: {own_headers[name]}\r\n"
    if status in _WITHOUT_BODY:
        return f"{head}\r\n".encode(), b""
    return f"{head}Content-Length: {len(body)}\r\n\r\n".encode(), body


@functools.lru_cache(maxsize=8)
def _first_lines(status: int, version: tuple[int, int], keep_alive: bool, second: int) -> str:
    lines = [
        f"HTTP/{version[0]}.{version[1]} {int(status)} {reasons.get(status, '')}",
        f"Date: {email.utils.formatdate(second, usegmt=True)}",
        f"Server: {SERVER_SOFTWARE}",
    ]
    if keep_alive != (version >= HttpVersion11):
        lines.append(f"Connection: {'keep-alive' if keep_alive else 'close'}")
    return "\r\n".join([*lines, ""])
