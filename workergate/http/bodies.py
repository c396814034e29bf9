"""Reading request bodies within the limits on their size, their sum and their time."""

import asyncio
import time
import zlib
from collections.abc import Iterator

from aiohttp import StreamReader, web
from aiohttp.http import HttpProcessingError

from workergate.http.errors import Cause, HttpError, malformed
from workergate.settings import MB, HttpLimits

_UNPACKED_PIECE_BYTES = 2**18
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS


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
            self._content.set_exception(HttpError(Cause.SLOW_BODY, "the body arrived too slowly"))


class _Unpacker:
    """In small pieces, so that each is counted before the next is made."""

    def __init__(self, encoding: str) -> None:
        if encoding not in ("gzip", "x-gzip", "deflate"):
            message = f"Content-Encoding is {encoding!r:.30}; use gzip, deflate or none"
            raise HttpError(Cause.UNKNOWN_ENCODING, message)
        self._stream = zlib.decompressobj(_GZIP_OR_ZLIB)

    def unpack(self, packed: bytes) -> Iterator[bytes]:
        while piece := self._stream.decompress(packed, _UNPACKED_PIECE_BYTES):
            packed = self._stream.unconsumed_tail
            yield piece
        if self._stream.unused_data:
            raise zlib.error

    def finish(self) -> None:
        if not self._stream.eof:
            raise zlib.error


class BodyBudget:
    """The limits, and the bytes that all requests hold."""

    def __init__(
        self,
        limits: HttpLimits,
        *,
        limit_name: str = "MAX_BODY_MB",
        authenticates_first: bool = False,
    ) -> None:
        """With `authenticates_first`, no body is a stranger's, so MAX_UNVERIFIED_MB is not used."""
        self.limit_name = limit_name
        self.max_body = int(limits.max_body_mb * MB)
        self.max_total = int(limits.max_buffered_mb * MB)
        self.max_unverified = (
            self.max_total if authenticates_first else int(limits.max_unverified_mb * MB)
        )
        # Room is left to read one more body, so that its refusal can be verified and accounted.
        self.max_kept = self.max_total - self.max_body
        self.body_s = limits.body_seconds
        self.unverified = 0
        self.kept = 0

    def reserve(self) -> "Reservation":
        return Reservation(self)


class Reservation:
    """The memory of one request, given back when its `with` block ends."""

    __slots__ = ("_all", "_kept", "body_bytes")

    def __init__(self, bodies: BodyBudget) -> None:
        self.body_bytes = 0  # counted as unverified, until `keep`
        self._kept = 0
        self._all = bodies

    def __enter__(self) -> "Reservation":
        return self

    def __exit__(self, *_: object) -> None:
        self._all.unverified -= self.body_bytes
        self._all.kept -= self._kept
        self.body_bytes = self._kept = 0

    async def read(self, request: web.BaseRequest) -> bytes | bytearray:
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
        """Room for the copies made while a verified body is decoded. False if there is none."""
        bodies = self._all
        fits = not bodies.kept or bodies.unverified + bodies.kept + size <= bodies.max_total
        if fits:
            self._kept += size
            bodies.kept += size
        return fits

    def keep(self, size: int) -> bool:
        """From here on the request holds `size` bytes in all. False if there is no room."""
        self.__exit__()
        bodies = self._all
        fits = not bodies.kept or bodies.kept + size <= bodies.max_kept
        if fits:
            self._kept = size
            bodies.kept += size
        return fits

    async def _read_as_it_arrives(self, request: web.BaseRequest, encoding: str) -> bytearray:
        self._check_size(request.content_length or 0)
        unpacker = None if encoding in ("", "identity") else _Unpacker(encoding)
        if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body, deadline = bytearray(), _Deadline(request.content, self._all.body_s)
        try:
            async for chunk, _ in request.content.iter_chunks():  # the others join pieces
                self._check_size(request.content.total_bytes)
                for piece in unpacker.unpack(chunk) if unpacker else (chunk,):
                    self._count(len(piece))
                    body += piece
                    if unpacker:
                        await asyncio.sleep(0)  # a small chunk may unpack for a long time
            if unpacker:
                unpacker.finish()
        except BaseException:
            body.clear()  # the traceback keeps this frame alive
            raise
        finally:
            deadline.timer.cancel()
        return body

    def _count(self, size: int) -> None:
        bodies = self._all
        self._check_size(self.body_bytes + size)
        unverified = bodies.unverified + size
        if unverified > bodies.max_unverified or unverified + bodies.kept > bodies.max_total:
            raise out_of_buffer()
        bodies.unverified = unverified
        self.body_bytes += size

    def _check_size(self, size: int) -> None:
        bodies = self._all
        if size > bodies.max_body:
            message = f"the body is larger than {bodies.limit_name} ({bodies.max_body / MB:g})"
            raise HttpError(Cause.TOO_LARGE, message)


def out_of_buffer() -> HttpError:
    return HttpError(Cause.OUT_OF_BUFFER, "too many large bodies are in memory")
