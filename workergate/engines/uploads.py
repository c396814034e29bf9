"""This module checks the uploads of the built-in routes, and the URLs that an engine would fetch.

Unlike a route's `files`, these get names and types that an engine's decoders are safe with.
"""

import base64
import itertools
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import PurePath

import msgspec

from workergate.hooks import File, Form, Payload, PayloadError, Value
from workergate.payloads.data_urls import DataUrlHead
from workergate.profiles import forms
from workergate.profiles.forms import listed as listed

MIB = 1024 * 1024
MAX_FILE_BYTES = 25 * MIB
MAX_REQUEST_BYTES = 64 * MIB
MAX_FILES_PER_FIELD = 16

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


class Upload(msgspec.Struct, frozen=True):
    """This describes a payload field that holds files."""

    name_field: str
    types: Mapping[str, str]
    most_files: int = 1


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
    """Return the payload as a form, without the fields that only name its uploads."""
    check_request_size(payload)
    readers: dict[str, forms.FileReader] = dict.fromkeys(
        uploads, lambda field: _files(payload, field.name, uploads[field.name])
    )
    readers |= {upload.name_field: lambda _: () for upload in uploads.values()}
    return forms.as_form(payload, readers, json_lists)


def encode_upload(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _files(payload: Payload, field: str, upload: Upload) -> Iterator[tuple[str, File]]:
    values = listed(payload.value(field))
    _check_count(values, field, upload.most_files)
    names = [name.short() for name in payload.value(upload.name_field).items(len(values))]
    for value, name in itertools.zip_longest(values, names):
        head, content = forms.decode_file(value)
        if not content:
            raise PayloadError(f"{field} must be a file's content, as base64 or a base64 data: URL")
        _check_size(len(content), field)
        yield field, _file(content, str(name or ""), head, field, upload)


def _file(content: bytes, given_name: str, head: DataUrlHead, field: str, upload: Upload) -> File:
    """Return an upload as a file. A missing type or extension is derived from the other."""
    name = re.split(r"[/\\]", (given_name or head.name or "").strip())[-1]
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


def _check_count(values: list[Value], field: str, most: int) -> None:
    if len(values) > most:
        raise PayloadError(f"{field} holds {len(values)} files; send at most {most}")


def _check_size(size_bytes: int, field: str) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise PayloadError(f"{field} is larger than {MAX_FILE_BYTES // MIB} MiB; send less")
