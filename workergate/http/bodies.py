"""This module reads request bodies, within limits on their size, their total and their time.

A body is counted as its bytes arrive, not when its length is announced, so that a client cannot
reserve memory without sending anything.
"""

import asyncio
import time
import zlib
from collections.abc import Iterator

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from workergate.http.errors import Cause, HttpError, malformed
from workergate.settings import MB, HttpLimits

_DECOMPRESSED_PIECE_BYTES = 2**18
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


class _Deadline:
    """This fails a read that takes longer than `allowed_s` plus a second for each MB received."""

    def __init__(self, content: StreamReader, allowed_s: float) -> None:
        self._content = content
        self._ends_at = time.monotonic() + allowed_s
        self._check()

    def _check(self) -> None:
        left_s = self._ends_at + self._content.total_bytes / MB - time.monotonic()
        self.timer = asyncio.get_running_loop().call_later(max(left_s, 0.01), self._check)
        if left_s <= 0:
            self._content.set_exception(HttpError(Cause.SLOW_BODY, "the body arrived too slowly"))


class _Decompressor:
    """This decompresses in small pieces, so that each is counted before the next is made."""

    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            message = f"Content-Encoding is {encoding!r:.30}; use gzip, deflate or none"
            raise HttpError(Cause.UNKNOWN_ENCODING, message)
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)

    def decompress(self, compressed: bytes) -> Iterator[bytes]:
        while piece := self._stream.decompress(compressed, _DECOMPRESSED_PIECE_BYTES):
            compressed = self._stream.unconsumed_tail
            yield piece
        if self._stream.unused_data:
            raise zlib.error

    def finish(self) -> None:
        if not self._stream.eof:
            raise zlib.error


class BodyBudget:
    """The budget counts the memory that all request bodies hold, and knows its limits.

    A body counts as `unverified` from its first byte until `Reservation.keep`, and then as `kept`.
    """

    def __init__(
        self,
        limits: HttpLimits,
        *,
        limit_name: str = "MAX_BODY_MB",
        authenticates_first: bool = False,
    ) -> None:
        """Set `authenticates_first` if callers are authenticated before their bodies are read.

        MAX_UNVERIFIED_MB then does not apply.
        """
        self.limit_name = limit_name
        self.max_body = int(limits.max_body_mb * MB)
        self.max_total = int(limits.max_buffered_mb * MB)
        self.max_unverified = (
            self.max_total if authenticates_first else int(limits.max_unverified_mb * MB)
        )
        # This leaves enough to read one more body, so that it can be authenticated and its refusal
        # accounted.
        self.max_kept = self.max_total - self.max_body
        self.body_s = limits.body_seconds
        self.unverified = 0
        self.kept = 0

    def reserve(self) -> "Reservation":
        return Reservation(self)


class Reservation:
    """This is one request's share of the budget, which is released when its `with` block ends."""

    __slots__ = ("_budget", "_kept", "body_bytes")

    def __init__(self, budget: BodyBudget) -> None:
        self.body_bytes = 0  # counted as unverified, until `keep`
        self._kept = 0
        self._budget = budget

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self._budget.unverified -= self.body_bytes
        self._budget.kept -= self._kept
        self.body_bytes = self._kept = 0

    async def read(self, request: web.BaseRequest) -> bytes | bytearray:
        """Read and decompress the whole body, or raise HttpError if it exceeds a limit."""
        encoding = request.headers.get("Content-Encoding")
        try:
            if encoding is None and request.content.is_eof():
                whole = request.content.read_nowait()
                self._count(len(whole))
                return whole
            return await self._read_as_it_arrives(request, (encoding or "").strip().lower())
        except (web.RequestPayloadError, HttpProcessingError):
            raise malformed({"body": "the transfer encoding is broken"}) from None
        except zlib.error:
            raise malformed({"body": "it does not match its Content-Encoding"}) from None

    def grow(self, size: int) -> bool:
        """Reserve `size` more bytes for copies made while decoding. Return whether they fit."""
        budget = self._budget
        fits = not budget.kept or budget.unverified + budget.kept + size <= budget.max_total
        if fits:
            self._kept += size
            budget.kept += size
        return fits

    def keep(self, size: int) -> bool:
        """Replace the reservation with `size` bytes of a verified body. Return whether they fit."""
        self.__exit__()
        budget = self._budget
        fits = not budget.kept or budget.kept + size <= budget.max_kept
        if fits:
            self._kept = size
            budget.kept += size
        return fits

    async def _read_as_it_arrives(self, request: web.BaseRequest, encoding: str) -> bytearray:
        self._check_size(request.content_length or 0)
        decompressor = None if encoding in ("", "identity") else _Decompressor(encoding)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, deadline = bytearray(), _Deadline(request.content, self._budget.body_s)
        try:
            # The other iterators copy chunks to join them.
            async for chunk, _ in request.content.iter_chunks():
                self._check_size(request.content.total_bytes)
                for piece in decompressor.decompress(chunk) if decompressor else (chunk,):
                    self._count(len(piece))
                    body += piece
                    if decompressor:
                        await asyncio.sleep(0)  # a small chunk may take long to decompress
            if decompressor:
                decompressor.finish()
        except BaseException:
            body.clear()  # the traceback keeps this frame alive
            raise
        finally:
            deadline.timer.cancel()
        return body

    def _count(self, size: int) -> None:
        budget = self._budget
        self._check_size(self.body_bytes + size)
        unverified = budget.unverified + size
        if unverified > budget.max_unverified or unverified + budget.kept > budget.max_total:
            raise out_of_buffer()
        budget.unverified = unverified
        self.body_bytes += size

    def _check_size(self, size: int) -> None:
        budget = self._budget
        if size > budget.max_body:
            message = f"the body is larger than {budget.limit_name} ({budget.max_body / MB:g})"
            raise HttpError(Cause.TOO_LARGE, message)


def out_of_buffer() -> HttpError:
    return HttpError(Cause.OUT_OF_BUFFER, "too many large bodies are in memory")
