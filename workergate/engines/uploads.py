"""Files inside a JSON payload: base64 or `data:` uploads, and URLs that the engine will fetch."""

import base64
import re
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any
from urllib.parse import unquote

import msgspec

from workergate.engines.openai import as_list
from workergate.hooks import File, Form, Payload, PayloadError, encode_json

MIB = 1024 * 1024
MAX_FILE_BYTES = 25 * MIB
MAX_REQUEST_BYTES = 64 * MIB
MAX_FILES_PER_FIELD = 16
MAX_VALUES = 1000  # of a form, or of a batch

# Engines choose a decoder by content type. The first extension names a file that has no name.
AUDIO = {
    "wav": "audio/wav",
    "flac": "audio/flac",
    "ogg": "audio/ogg",
    "webm": "audio/webm",
    **dict.fromkeys(("m4a", "mp4"), "audio/mp4"),
    **dict.fromkeys(("mp3", "mpeg", "mpga"), "audio/mpeg"),
}
IMAGE = {"png": "image/png", "jpg": "image/jpeg", "jpeg": "image/jpeg", "webp": "image/webp"}
VIDEO = {"mp4": "video/mp4", "mov": "video/quicktime", "webm": "video/webm"}

_DATA_URI_START = re.compile(r"data:[^,]{0,1024},", re.I)
_NAME_IN_URI = re.compile(r"data:[^,]{0,128};name=([^,;]{0,800}\.\w{1,8});", re.I)
_FETCHABLE = re.compile(r"https?://|data:", re.I)


class Upload(msgspec.Struct, frozen=True):
    """A payload field that holds files."""

    name_field: str
    types: Mapping[str, str]
    most_files: int = 1


def check_request_size(payload: Payload) -> None:
    if sum(map(len, payload.fields.values())) * 3 // 4 > MAX_REQUEST_BYTES:
        raise PayloadError(f"the uploads exceed {MAX_REQUEST_BYTES // MIB} MiB in all; send less")


def check_references(values: Iterable[Any], field: str) -> None:
    """Engines would also open a path or a file: URL, and so hand out this machine's files."""
    given = [value for value in values if value not in (None, "")]
    _check_count(given, field, MAX_FILES_PER_FIELD)
    for value in given:
        if not isinstance(value, str) or not _FETCHABLE.match(value):
            raise PayloadError(f"{field} must be an http, https or data: URL")
        _check_size((len(value) - value.find(",") - 3) * 3 // 4, field)


def as_form(payload: Payload, uploads: Mapping[str, Upload]) -> Form:
    """Uploads become files, a list becomes a repeated field, and null is left out."""
    check_request_size(payload)
    name_fields = {upload.name_field for upload in uploads.values()}
    fields: list[tuple[str, str | File]] = []
    for field in payload:
        if field in uploads:
            fields += [(field, file) for file in _files(payload, field, uploads[field])]
        elif field not in name_fields:
            values = as_list(payload[field])
            if len(fields) + len(values) > MAX_VALUES:
                raise PayloadError(f"the form would hold more than {MAX_VALUES} values; send fewer")
            fields += [(field, _as_text(value)) for value in values if value is not None]
    return Form(fields)


def encode_upload(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else encode_json(value).decode()


def _files(payload: Payload, field: str, upload: Upload) -> list[File]:
    values = as_list(payload[field])
    _check_count(values, field, upload.most_files)
    names = as_list(payload.get(upload.name_field)) + [None] * len(values)
    return [
        _file(_decode(value, field), name or _name_in(value), field, upload)
        for value, name in zip(values, names, strict=False)
    ]


def _name_in(value: str) -> str | None:
    """The gateway puts it there when it turns a form into JSON."""
    return unquote(found[1]) if (found := _NAME_IN_URI.match(value)) else None


def _file(content: bytes, given_name: Any, field: str, upload: Upload) -> File:
    name = re.split(r"[/\\]", str(given_name or "").strip())[-1]
    name = re.sub(r"[^\w.-]", "_", name[-128:], flags=re.A).lstrip(".")
    name = name or f"{field}.{next(iter(upload.types))}"
    content_type = upload.types.get(PurePath(name).suffix[1:].lower())
    if content_type is None:
        extensions = ", ".join(f".{extension}" for extension in upload.types)
        raise PayloadError(f"{upload.name_field} must end in one of {extensions}")
    return File(name, content, content_type)


def _decode(value: Any, field: str) -> bytes:
    advice = PayloadError(f"{field} must be a file's content, as base64 or a base64 data: URL")
    if not isinstance(value, str):
        raise advice
    start = _DATA_URI_START.match(value)
    text = "".join(value[start.end() if start else 0 :].split())  # `base64` wraps its lines
    _check_size(len(text) * 3 // 4 - text[-2:].count("="), field)
    try:
        content = msgspec.convert(text, bytes)  # four times as fast as `base64`, and with no copy
    except ValueError:
        raise advice from None
    if not content:
        raise advice
    return content


def _check_count(values: list[Any], field: str, most: int) -> None:
    if len(values) > most:
        raise PayloadError(f"{field} holds {len(values)} files; send at most {most}")


def _check_size(size_bytes: int, field: str) -> None:
    if size_bytes > MAX_FILE_BYTES:
        raise PayloadError(f"{field} is larger than {MAX_FILE_BYTES // MIB} MiB; send less")
