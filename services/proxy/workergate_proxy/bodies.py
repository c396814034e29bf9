"""Reading request bodies within the limits on their size, their sum and their time."""

import asyncio
import time

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from workergate.settings import MB, Settings
from workergate_proxy.refusals import Cause, Refusal, malformed


class _Deadline:
    """Fails a read that takes longer than `allowed_s`, plus a second for each megabyte so far."""

    def __init__(self, content: StreamReader, allowed_s: float) -> None:
        self._content = content
        self._ends_at = time.monotonic() + allowed_s
        self._check()

    def _check(self) -> None:
        left_s = self._ends_at + self._content.total_bytes / MB - time.monotonic()
        self.timer = asyncio.get_running_loop().call_later(max(left_s, 0.01), self._check)
        if left_s <= 0:
            self._content.set_exception(Refusal(Cause.SLOW_BODY, "the body arrived too slowly"))


class Bodies:
    """A body is unverified from its first byte until `discard`; `keep` holds it for longer."""

    def __init__(self, settings: Settings) -> None:
        self._max_body = int(settings.max_body_mb * MB)
        self._max_total = int(settings.max_buffered_mb * MB)
        self._max_unverified = int(settings.max_unverified_mb * MB)
        # Room is left to read one more body, so that its refusal can be verified and accounted.
        self._max_kept = self._max_total - self._max_body
        self._body_s = settings.body_seconds
        self._unverified = 0
        self._kept = 0

    async def read(self, request: web.BaseRequest) -> bytes | bytearray:
        """The caller must `discard` it."""
        try:
            if request.content.is_eof():
                whole = request.content.read_nowait()
                self._count(len(whole), len(whole))
                return whole
            return await self._read_as_it_arrives(request)
        except (web.RequestPayloadError, HttpProcessingError):
            raise malformed({"body": "the transfer encoding is broken"}) from None

    def discard(self, size: int) -> None:
        self._unverified -= size

    def keep(self, size: int) -> bool:
        """False if there is no room. Otherwise the caller must `release` it."""
        fits = not self._kept or self._kept + size <= self._max_kept
        if fits:
            self._kept += size
        return fits

    def release(self, size: int) -> None:
        self._kept -= size

    async def _read_as_it_arrives(self, request: web.BaseRequest) -> bytearray:
        self._check_size(request.content_length or 0)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, deadline = bytearray(), _Deadline(request.content, self._body_s)
        try:
            async for piece, _ in request.content.iter_chunks():  # the others join pieces
                self._count(len(piece), len(body) + len(piece))
                body += piece
        except BaseException:
            self.discard(len(body))
            body.clear()  # the traceback keeps this frame alive
            raise
        finally:
            deadline.timer.cancel()
        return body

    def _count(self, size: int, body_size: int) -> None:
        self._check_size(body_size)
        unverified = self._unverified + size
        if unverified > self._max_unverified or unverified + self._kept > self._max_total:
            raise out_of_buffer()
        self._unverified = unverified

    def _check_size(self, size: int) -> None:
        if size > self._max_body:
            message = f"the body is larger than MAX_BODY_MB ({self._max_body / MB:g})"
            raise Refusal(Cause.TOO_LARGE, message)


def out_of_buffer() -> Refusal:
    return Refusal(Cause.OUT_OF_BUFFER, "too many large bodies are in memory")
