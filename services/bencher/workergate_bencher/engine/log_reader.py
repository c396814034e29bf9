"""This module finds the marked lines of the model log, in order and each only once.

It reads the log in chunks of bounded size. Between reads it keeps a cursor, which points at the
start of the first unread line.
"""

import enum
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

CHUNK_BYTES = 256 * 1024
_SHOWN_BYTES = 400  # This much of a line is kept on each side of its marker.
_CHECKED_BYTES = 256
_COLOUR_CODE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_EXCEPTION_MARKERS = ("Error: ", "Exception: ")
# This matches a traceback's last line, after any prefix that the logger adds.
_EXCEPTION = re.compile(rb"(|.*?[])] )[\w.]*(?:Error|Exception): ")
# These lines say where an exception was raised, but not what it was.
TRACEBACK_FRAME = re.compile(r'Traceback \(most recent call last\)|File ".*", line \d')
_WARNING = re.compile(rb"\bWARN(ING)?\b")


class LogMarker(enum.Enum):
    """These are the kinds of marker that a log line can hold, in order of precedence.

    For example, `BACKENDS_READY_TIMEOUT` contains a ready marker, but is an error.
    """

    START = enum.auto()
    CERTAIN = enum.auto()
    FATAL = enum.auto()
    ERROR = enum.auto()
    READY = enum.auto()
    INFO = enum.auto()
    # Exceptions appear in every log, so they only explain a failure and never cause one.
    EXCEPTION = enum.auto()


class LogLine(Struct, frozen=True):
    marker: LogMarker
    text: str


class Cursor(Struct, frozen=True):
    inode: int = 0
    offset: int = 0
    # The checksum covers the file's first bytes and the bytes before the offset. It reveals a
    # truncation even if the file has grown back, and a new file that reuses the old inode.
    checksum: int = 0


Markers = Mapping[LogMarker, Sequence[str]]


def find_lines(chunk: bytes, markers: Markers) -> list[LogLine]:
    """Return the marked lines of a chunk of the log.

    The chunk is searched as a whole, because few lines have a marker and logs reach gigabytes.
    """
    text = (_COLOUR_CODE.sub(b"", chunk) if b"\x1b" in chunk else chunk).replace(b"\r", b"\n")
    found: dict[int, LogLine] = {}
    for marker in LogMarker:
        wanted = _EXCEPTION_MARKERS if marker is LogMarker.EXCEPTION else markers.get(marker, ())
        for needle in (needle.encode() for needle in wanted if needle):
            end = 0
            while (at := text.find(needle, end)) >= 0:
                start, end = text.rfind(b"\n", 0, at) + 1, _line_end(text, at + 1)
                if start not in found and (line := _marked_line(marker, text, start, at, end)):
                    found[start] = line
    return [found[start] for start in sorted(found)]


def _line_end(text: bytes, start: int) -> int:
    # If no newline is found, the -1 becomes the text's length.
    return text.find(b"\n", start) % (len(text) + 1)


def _marked_line(marker: LogMarker, text: bytes, start: int, at: int, end: int) -> LogLine | None:
    start = max(start, at - _SHOWN_BYTES)
    shown = text[start : min(end, at + _SHOWN_BYTES)]
    exception = _EXCEPTION.match(shown)
    in_traceback = exception or TRACEBACK_FRAME.search(shown.decode(errors="replace"))
    if in_traceback and _WARNING.search(text, start, at):
        return None  # The engine logged the exception as a warning, so it keeps running.
    if exception:
        # The exception's message may continue on the next line, as pydantic's does.
        indent = exception[1] + b"  "
        if text.startswith(indent, end + 1):
            rest = text[end + 1 + len(indent) : _line_end(text, end + 1)]
            shown += b": " + rest[:_SHOWN_BYTES]
    elif marker is LogMarker.EXCEPTION:
        return None
    return LogLine(marker, shown.decode(errors="replace").strip())


class LogReader:
    def __init__(
        self, path: Path, markers: Markers, cursor: Cursor, chunk_bytes: int = CHUNK_BYTES
    ) -> None:
        self.path = path
        self.cursor = cursor
        self._markers = markers
        self._chunk_bytes = chunk_bytes
        self._descriptor: int | None = None
        self._unfinished = b""

    def read(self) -> list[LogLine] | None:
        """Return the next chunk's marked lines, or None at the log's end. May raise OSError."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        descriptor = self._descriptor
        if self._cursor_at(descriptor, self.cursor.offset) != self.cursor:
            self.cursor = self._cursor_at(descriptor, 0)
        chunk = os.pread(descriptor, self._chunk_bytes, self.cursor.offset)
        length, lines = self._consume(chunk)
        if length:
            self.cursor = self._cursor_at(descriptor, self.cursor.offset + length)
            return lines
        if self.path.stat().st_ino == self.cursor.inode:
            return None
        self.close()  # The log was rotated, and the old file has been read to its end.
        return find_lines(chunk, self._markers)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _consume(self, chunk: bytes) -> tuple[int, list[LogLine]]:
        """Return how many of the chunk's bytes were consumed, and the marked lines in them."""
        before, self._unfinished = self._unfinished, b""
        if length := max(chunk.rfind(b"\n"), chunk.rfind(b"\r")) + 1:
            return length, find_lines(chunk[:length], self._markers)
        lines = find_lines(chunk, self._markers)
        if len(chunk) == self._chunk_bytes:
            # The line is longer than a chunk. Step back, so that a marker that spans the cut is
            # whole in the next read.
            return len(chunk) - (0 if lines else len(chunk) // 8), lines
        if lines and chunk == before:  # The writer has left this line without a newline.
            return len(chunk), lines
        self._unfinished = chunk
        return 0, []

    @staticmethod
    def _cursor_at(descriptor: int, offset: int) -> Cursor:
        length = min(offset, _CHECKED_BYTES)
        checked = os.pread(descriptor, length, 0) + os.pread(descriptor, length, offset - length)
        return Cursor(os.fstat(descriptor).st_ino, offset, zlib.crc32(checked))
