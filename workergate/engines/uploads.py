"""This module handles files in a JSON payload: base64 uploads, and URLs for the engine to fetch.

Any value may be as large as the body, so none is decoded whole.
"""

import base64
import io
import itertools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import PurePath

import msgspec

from workergate.hooks import File, Form, Payload, PayloadError, Value
from workergate.payloads.data_urls import DataUrlHead, read_head

MIB = 1024 * 1024
MAX_FILE_BYTES = 25 * MIB
MAX_REQUEST_BYTES = 64 * MIB
MAX_FILES_PER_FIELD = 16
MAX_VALUES = 1000  # This limits the values in a form or a list.

# Engines choose a decoder by extension or by content type, so a file gets both. A file of unknown
# type gets its table's first extension, and one of a known type gets the first extension of that
# type.
AUDIO = {
    "wav": "audio/wav",
    "flac": "audio/flac",
    **dict.fromkeys(("ogg", "oga", "opus"), "audio/ogg"),
    **dict.fromkeys(("webm", "weba"), "audio/webm"),
    **dict.fromkeys(("m4a", "mp4"), "audio/mp4"),
    **dict.fromkeys(("mp3", "mpeg", "mpga"), "audio/mpeg"),
    "aac": "audio/aac",
    "amr": "audio/amr",
}
IMAGE = {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg", "webp": "image/webp"}
VIDEO = {"mp4": "video/mp4", "mov": "video/quicktime", "webm": "video/webm"}

_EXTENSIONS = {
    **{kind: suffix for types in (AUDIO, IMAGE, VIDEO) for suffix, kind in reversed(types.items())},
    **dict.fromkeys(("audio/wave", "audio/vnd.wave"), "wav"),
}
# Clients send these for a file whose type they do not know.
_NO_TYPE = re.compile(r"$|\w+/octet-stream|text/plain|application/x-www-form|multipart/")
_FETCHABLE = re.compile(r"https?://|data:", re.I)
# A `str` can take four times the memory of its bytes. So once a form holds this much text, only
# short values are decoded.
_DECODED_TEXT_BYTES, _SHORT_TEXT_BYTES = MIB, 1024


class Upload(msgspec.Struct, frozen=True):
    """This describes a payload field that holds files."""

    name_field: str
    types: Mapping[str, str]
    most_files: int = 1


def listed(value: Value) -> list[Value]:
    """Return a list's items. Null is an empty list, and any other value one item."""
    if len(items := value.items(MAX_VALUES + 1)) > MAX_VALUES:
        raise PayloadError(f"{value.name:.100} holds more than {MAX_VALUES} values; send fewer")
    return items


def check_request_size(payload: Payload) -> None:
    if sum(map(len, payload.fields.values())) * 3 // 4 > MAX_REQUEST_BYTES:
        raise PayloadError(f"the uploads exceed {MAX_REQUEST_BYTES // MIB} MiB in all; send less")


def check_references(values: Iterable[Value], field: str) -> None:
    """Refuse references that are too many, too large, or not http, https or data: URLs.

    An engine would also open a path or a file: URL, and so give away this machine's files.
    """
    given = [value for value in values if not value.is_empty]
    _check_count(given, field, MAX_FILES_PER_FIELD)
    for value in given:
        pieces = value.pieces()
        if not _FETCHABLE.match(start := next(pieces, "")):
            raise PayloadError(f"{field} must be an http, https or data: URL")
        chars = len(start) - start.find(",") - 3 + sum(map(len, pieces))
        _check_size(chars * 3 // 4, field)


def as_form(
    payload: Payload, uploads: Mapping[str, Upload], json_lists: Container[str] = ()
) -> Form:
    """Return the payload as a form. Uploads become files, lists repeat, and nulls are dropped.

    A list in one of the fields `json_lists` stays one value, which the engine reads as JSON.
    """
    check_request_size(payload)
    name_fields = {upload.name_field for upload in uploads.values()}
    fields: list[tuple[str, str | bytes | File]] = []
    text_bytes = 0
    for field in payload:
        if field in uploads:
            fields += [(field, file) for file in _files(payload, field, uploads[field])]
        elif field not in name_fields and (values := listed(payload.value(field))):
            if field in json_lists:
                values = [payload.value(field)]
            if len(fields) + len(values) > MAX_VALUES:
                raise PayloadError(f"the form would hold more than {MAX_VALUES} values; send fewer")
            for text in (_as_text(value) for value in values if not value.is_null):
                text_bytes += len(text)
                is_long = text_bytes > _DECODED_TEXT_BYTES and len(text) > _SHORT_TEXT_BYTES
                fields.append((field, text if is_long else text.decode(errors="replace")))
    return Form(fields)


def encode_upload(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _as_text(value: Value) -> bytes:
    if not value.is_text:
        return bytes(value.raw)
    text = io.BytesIO()
    text.writelines(piece.encode(errors="replace") for piece in value.pieces())
    return text.getvalue()


def _files(payload: Payload, field: str, upload: Upload) -> Iterator[File]:
    values = listed(payload.value(field))
    _check_count(values, field, upload.most_files)
    names = [name.short() for name in payload.value(upload.name_field).items(len(values))]
    for value, name in itertools.zip_longest(values, names):
        pieces = value.pieces()
        head, start = read_head(next(pieces, ""))
        content = _decode(itertools.chain([start], pieces), field)
        yield _file(content, str(name or ""), head, field, upload)


def _file(content: bytes, given_name: str, head: DataUrlHead, field: str, upload: Upload) -> File:
    """Return an upload as a file. A missing type or extension is derived from the other."""
    name = re.split(r"[/\\]", (given_name or head.name).strip())[-1]
    name = re.sub(r"[^\w.-]", "_", name[-128:], flags=re.A).lstrip(".")
    declared = "" if _NO_TYPE.match(head.content_type) else head.content_type
    suffix = PurePath(name).suffix[1:].lower()
    if suffix in upload.types:
        return File(name, content, declared or upload.types[suffix])
    if implied := _extension_for(declared, upload):
        return File(f"{name.removesuffix(f'.{implied}') or field}.{implied}", content, declared)
    if suffix or (given_name and name):
        extensions = ", ".join(f".{extension}" for extension in upload.types)
        advice = "unless the upload declares its content type"
        raise PayloadError(f"{upload.name_field} must end in one of {extensions}, {advice}")
    suffix, usual_type = next(iter(upload.types.items()))
    return File(f"{field}.{suffix}", content, declared or usual_type)


def _extension_for(content_type: str, upload: Upload) -> str | None:
    """Return the extension for a content type, or None if the field does not accept that type.

    A field that accepts audio accepts any audio/… type, and likewise for images and video. The
    extension is always one of the field's own, because with `.m3u8` a decoder would open other
    files.
    """
    essence = content_type.partition(";")[0]
    medium, _, subtype = essence.partition("/")
    extension = _EXTENSIONS.get(essence) or re.sub(r"^x-|\W", "", subtype)
    if extension in upload.types:
        return extension
    alike = (suffix for suffix, known in upload.types.items() if known.startswith(f"{medium}/"))
    return None if medium == "application" else next(alike, None)


def _decode(pieces: Iterable[str], field: str) -> bytes:
    content, rest = io.BytesIO(), ""
    try:
        for piece in pieces:
            text = rest + "".join(piece.split())  # The `base64` command wraps its lines.
            # Hold back the last four characters, because only the file's end may have padding.
            cut = max(len(text) - 1, 0) // 4 * 4
            text, rest = text[:cut], text[cut:]
            if text.endswith("="):
                raise _not_a_file(field)
            content.write(msgspec.convert(text, bytes))  # This is four times as fast as `base64`.
            _check_size(content.tell(), field)
        content.write(msgspec.convert(rest, bytes))
    except (msgspec.ValidationError, UnicodeError):
        raise _not_a_file(field) from None
    if not content.tell():
        raise _not_a_file(field)
    _check_size(content.tell(), field)
    return content.getvalue()


def _not_a_file(field: str) -> PayloadError:
    return PayloadError(f"{field} must be a file's content, as base64 or a base64 data: URL")


def _check_count(values: list[Value], field: str, most: int) -> None:
    if len(values) > most:
        raise PayloadError(f"{field} holds {len(values)} files; send at most {most}")


def _check_size(size_bytes: int, field: str) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise PayloadError(f"{field} is larger than {MAX_FILE_BYTES // MIB} MiB; send less")
