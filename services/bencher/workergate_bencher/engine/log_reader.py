"""Finding marked lines in the model log: in bounded pieces, in order, and never twice.

Nothing is held between reads but a cursor, which stands at the start of the first unread line.
"""

import enum
import os
import re
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

PIECE_BYTES = 256 * 1024
_SHOWN_BYTES = 400  # of a line, on each side of its marker
_CHECKED_BYTES = 256
_COLOUR_CODE = re.compile(rb"\x1b\[[0-?]*[ -/]*[@-~]")
_EXCEPTION_MARKERS = ("Error: ", "Exception: ")
# A traceback's last line, after whatever the logger puts before each line.
_EXCEPTION = re.compile(rb"(|.*?[])] )[\w.]*(?:Error|Exception): ")
# These say where an exception was raised, but not what it was.
TRACEBACK_FRAME = re.compile(r'Traceback \(most recent call last\)|File ".*", line \d')
_WARNING = re.compile(rb"\bWARN(ING)?\b")


class Mark(enum.Enum):
    """In order of precedence: `BACKENDS_READY_TIMEOUT` holds a ready marker, yet is an error."""

    START = enum.auto()
    CERTAIN = enum.auto()
    FATAL = enum.auto()
    ERROR = enum.auto()
    READY = enum.auto()
    INFO = enum.auto()
    EXCEPTION = enum.auto()  # found in every log, and only ever a cause


class Line(Struct, frozen=True):
    mark: Mark
    text: str


class Cursor(Struct, frozen=True):
    inode: int = 0
    offset: int = 0
    # Of the file's first bytes and those before the offset. It shows a truncation even when the
    # file has grown back, and a new file that was given the old one's inode.
    checksum: int = 0


Markers = Mapping[Mark, Sequence[str]]


def find_lines(piece: bytes, markers: Markers) -> list[Line]:
    """Searches the piece as a whole: nearly every line has no marker, and logs reach gigabytes."""
    text = (_COLOUR_CODE.sub(b"", piece) if b"\x1b" in piece else piece).replace(b"\r", b"\n")
    found: dict[int, Line] = {}
    for mark in Mark:
        wanted = _EXCEPTION_MARKERS if mark is Mark.EXCEPTION else markers.get(mark, ())
        for marker in (marker.encode() for marker in wanted if marker):
            end = 0
            while (at := text.find(marker, end)) >= 0:
                start, end = text.rfind(b"\n", 0, at) + 1, _line_end(text, at + 1)
                if start not in found and (line := _marked_line(mark, text, start, at, end)):
                    found[start] = line
    return [found[start] for start in sorted(found)]


def _line_end(text: bytes, start: int) -> int:
    return text.find(b"\n", start) % (len(text) + 1)  # the text's end if there is none


def _marked_line(mark: Mark, text: bytes, start: int, at: int, end: int) -> Line | None:
    start = max(start, at - _SHOWN_BYTES)
    shown = text[start : min(end, at + _SHOWN_BYTES)]
    exception = _EXCEPTION.match(shown)
    in_traceback = exception or TRACEBACK_FRAME.search(shown.decode(errors="replace"))
    if in_traceback and _WARNING.search(text, start, at):
        return None  # the engine itself says that it goes on
    if exception:
        # Its message may go on in the next line, as pydantic's does.
        indent = exception[1] + b"  "
        if text.startswith(indent, end + 1):
            rest = text[end + 1 + len(indent) : _line_end(text, end + 1)]
            shown += b": " + rest[:_SHOWN_BYTES]
    elif mark is Mark.EXCEPTION:
        return None
    return Line(mark, shown.decode(errors="replace").strip())


class LogReader:
    def __init__(
        self, path: Path, markers: Markers, cursor: Cursor, piece_bytes: int = PIECE_BYTES
    ) -> None:
        self.path = path
        self.cursor = cursor
        self._markers = markers
        self._piece_bytes = piece_bytes
        self._descriptor: int | None = None
        self._unfinished = b""

    def read(self) -> list[Line] | None:
        """The marked lines of the next piece, or None at the log's end. Raises OSError."""
        if self._descriptor is None:
            self._descriptor = os.open(self.path, os.O_RDONLY | os.O_NONBLOCK)
        descriptor = self._descriptor
        if self._cursor_at(descriptor, self.cursor.offset) != self.cursor:
            self.cursor = self._cursor_at(descriptor, 0)
        piece = os.pread(descriptor, self._piece_bytes, self.cursor.offset)
        length, lines = self._take(piece)
        if length:
            self.cursor = self._cursor_at(descriptor, self.cursor.offset + length)
            return lines
        if self.path.stat().st_ino == self.cursor.inode:
            return None
        self.close()  # rotated, and only now is the old file read to its end
        return find_lines(piece, self._markers)

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            self._descriptor = None

    def _take(self, piece: bytes) -> tuple[int, list[Line]]:
        """How many of the piece's bytes are dealt with, and their marked lines."""
        before, self._unfinished = self._unfinished, b""
        if length := max(piece.rfind(b"\n"), piece.rfind(b"\r")) + 1:
            return length, find_lines(piece[:length], self._markers)
        lines = find_lines(piece, self._markers)
        if len(piece) == self._piece_bytes:
            # An endless line. Step back, so that a marker across the cut is whole next time.
            return len(piece) - (0 if lines else len(piece) // 8), lines
        if lines and piece == before:  # its writer has left it without a line end
            return len(piece), lines
        self._unfinished = piece
        return 0, []

    @staticmethod
    def _cursor_at(descriptor: int, offset: int) -> Cursor:
        length = min(offset, _CHECKED_BYTES)
        checked = os.pread(descriptor, length, 0) + os.pread(descriptor, length, offset - length)
        return Cursor(os.fstat(descriptor).st_ino, offset, zlib.crc32(checked))
