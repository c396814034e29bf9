"""This module reads a client's JSON in bounded memory.

Its functions raise ValueError or RecursionError for bad input.

Decoded JSON can take far more than its own size: one emoji makes Python store four bytes for every
character of a string, and tiny values grow over twentyfold. So large JSON is split into views of
the client's bytes, and a long string is decoded in pieces.

Python's `json` also writes NaN, Infinity and half an emoji, which engines accept and msgspec does
not; those take a slower path, tried only after the fast one has failed.
"""

import codecs
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import msgspec

MAX_FIELDS = 10_000
MAX_NAMES_BYTES = 1_000_000  # This limits the names of all an object's fields together.
MAX_VALUES = 2_000_000
SMALL_BYTES = 500_000  # JSON below this size is safe to decode, whatever it holds.
PIECE_BYTES = 2**16

Json = msgspec.Raw | bytes | bytearray | memoryview

_decode = msgspec.json.Decoder().decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_skip = msgspec.json.Decoder(msgspec.Raw).decode
# Each mask is as long as the text that it hides, and is valid both in a string and as a value.
_MASKS = {
    b"NaN": b"[ ]",
    b"-Infinity": b"[       ]",
    b"Infinity": b"[      ]",
    rb"\ud": rb"\u0",
    rb"\uD": rb"\u0",
}
_SPACE = b" \t\r\n"
_SPACES = re.compile(rb"[ \t\r\n]*")
_ERROR_OFFSET = re.compile(r"(.*) \(byte (\d+)\)")
_ESCAPE_BYTES = len(rb"\u0000")


class NonFinite(float):
    """This type marks a client's NaN or Infinity, because msgspec writes plain ones as null."""


def split_object(raw: Json) -> dict[str, msgspec.Raw]:
    """Return a JSON object's fields as views of `raw`, which is scanned once."""
    try:
        return _decode_fields(raw) if len(raw) < SMALL_BYTES else dict(_fields(raw, raw))
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        listed = list(_fields(raw, _masked(raw)))
    if len(fields := dict(listed)) < len(listed):
        raise ValueError("it repeats a field")
    return fields


def split_array(raw: Json, most: int) -> list[msgspec.Raw]:
    """Return an array's first `most` items as views of `raw`, which must begin with `[`."""
    try:
        if len(raw) < PIECE_BYTES:
            return _decode_items(raw)[:most]
        return list(itertools.islice(_members(raw, raw, 0, b",", b"]"), most))
    except msgspec.DecodeError:
        return list(itertools.islice(_members(raw, _masked(raw), 0, b",", b"]"), most))


def _fields(raw: Json, scanned: Json) -> Iterator[tuple[str, msgspec.Raw]]:
    """Yield an object's fields, within the limits on their number and the size of their names.

    Unlike msgspec's own splitting, this checks a name's size before it decodes the name.
    """
    scan = memoryview(scanned)
    start, names_bytes = _after_space(scan, 0), 0
    if _byte(scan, start) != b"{":
        _decode_fields(scan)  # This raises an error that says what is there instead.
    members = _members(raw, scan, start, b":,", b"}")
    for count, (name, value) in enumerate(zip(members, members, strict=True), 1):
        names_bytes += len(name)
        if count > MAX_FIELDS:
            raise ValueError(f"it has more than {MAX_FIELDS:,} fields")
        if names_bytes > MAX_NAMES_BYTES:
            raise ValueError(f"the names of its fields take more than {MAX_NAMES_BYTES:,} bytes")
        yield decode_value(name), value


def _members(
    raw: Json, scanned: Json, opening: int, separators: bytes, closing: bytes
) -> Iterator[msgspec.Raw]:
    """Yield an array's items, or an object's names and values in turn.

    They are found in `scanned`, which may be a masked copy, and cut from `raw`.
    """
    view, scan = memoryview(raw), memoryview(scanned)
    start = end = _after_space(scan, opening + 1)
    for separator in itertools.cycle(separators if _byte(scan, end) != closing else ()):
        is_name = separator == ord(":")
        if is_name and _byte(scan, start) != b'"':
            raise _malformed("object keys must be strings", start)
        end = _after_value(scan, start)
        size = len(_skip(scan[start:end])) if scan[end - 1] in _SPACE else end - start
        yield msgspec.Raw(view[start : start + size])
        if not is_name and _byte(scan, end) == closing:
            break
        if scan[end] != separator:
            raise _malformed(f"expected '{separator:c}'", end)
        start = _after_space(scan, end + 1)
    if (rest := _after_space(scan, end + 1)) < len(scan):
        raise _malformed("trailing characters", rest)


def _after_value(scan: memoryview, start: int) -> int:
    """Return the offset of the comma, colon or bracket that follows the value at `start`.

    msgspec cannot decode a prefix of its input. But its "trailing characters" error gives the
    offset just after the first extra byte.
    """
    try:
        _skip(scan[start:])
    except msgspec.DecodeError as error:
        if (found := _ERROR_OFFSET.fullmatch(str(error))) is None:
            raise
        problem, offset = found[1], start + int(found[2])
        if problem.endswith("trailing characters"):
            return offset - 1
        raise msgspec.DecodeError(f"{problem} (byte {offset})") from None
    raise msgspec.DecodeError("Input data was truncated")


def _after_space(scan: memoryview, start: int) -> int:
    found = _SPACES.match(scan, start)
    assert found
    return found.end()


def _byte(scan: memoryview, offset: int) -> bytes:
    return bytes(scan[offset : offset + 1])


def _malformed(problem: str, offset: int) -> msgspec.DecodeError:
    return msgspec.DecodeError(f"JSON is malformed: {problem} (byte {offset})")


def _masked(raw: Json) -> bytearray:
    """Return a copy that msgspec accepts, with every value at its original offset."""
    masked, overlap = bytearray(raw), max(map(len, _MASKS))
    for start in range(0, len(masked), PIECE_BYTES):
        piece = masked[start : start + PIECE_BYTES + overlap]
        for literal, mask in _MASKS.items():
            if literal[-1] in piece:  # Searching for one byte is many times faster.
                piece = piece.replace(literal, mask)
        masked[start : start + len(piece)] = piece
    return masked


def decode_value(raw: Json) -> Any:
    """Decode a whole JSON value. A caller must first check the size of a client's value."""
    is_large_container = len(raw) > MAX_VALUES and memoryview(raw)[0] in b"[{"
    if is_large_container and sum(map(bytes(raw).count, (b",", b"[", b"{"))) > MAX_VALUES:
        raise ValueError(f"it holds more than {MAX_VALUES:,} values")
    try:
        return _decode(raw)
    except msgspec.ValidationError:
        raise
    except msgspec.DecodeError:
        return json.loads(str(memoryview(raw), "utf-8"), parse_constant=NonFinite)


def text_pieces(raw: Json) -> Iterator[str]:
    """Yield the text of a JSON string, decoding no more than PIECE_BYTES of it at a time."""
    rest = memoryview(raw)[1:-1]
    while len(rest) > PIECE_BYTES:
        piece = _without_cut_end(bytes(rest[:PIECE_BYTES]))
        text, size = decode_value(b'"%b"' % piece), len(piece)
        # The second half of the surrogate pair is in the next piece.
        if "\ud800" <= text[-1] <= "\udbff":
            text, size = text[:-1], size - _ESCAPE_BYTES
        yield text
        rest = rest[size:]
    yield decode_value(b'"%b"' % bytes(rest))


def _without_cut_end(piece: bytes) -> bytes:
    """Drop an escape or a character that the end of the piece may have cut in two."""
    if (last := piece.rfind(b"\\", -_ESCAPE_BYTES)) >= 0:
        backslashes = last + 1 - len(piece[:last].rstrip(b"\\"))
        return piece[: last if backslashes % 2 else last + 1]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="ignore")
    decoder.decode(piece[-3:])
    return piece[: len(piece) - len(decoder.getstate()[0])]


def is_deeper_than(value: Any, levels: int) -> bool:
    """Return whether a decoded value is nested more than `levels` deep.

    Use it on a value that will be stored and then encoded again where less stack is left.
    """
    if not isinstance(value, dict | list):
        return False
    items = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(is_deeper_than(item, levels - 1) for item in items)
