"""This module encodes a Form as the body of a multipart/form-data request."""

import re
import uuid
from urllib.parse import quote

from workergate.hooks import File, Form
from workergate.runtime.files import Pieces

_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


def encode_form(form: Form) -> tuple[Pieces, str]:
    """Return the body and its content type. The body is in pieces, so that no file is copied."""
    boundary = uuid.uuid4().hex
    pieces: list[bytes] = []
    for name, value in form.fields:
        headers, content = _part(name, value)
        head = f"--{boundary}\r\n{headers}\r\n\r\n".encode(errors="replace")
        pieces += head, content, b"\r\n"
    return (*pieces, f"--{boundary}--\r\n".encode()), f"multipart/form-data; boundary={boundary}"


def _part(name: str, value: object) -> tuple[str, bytes]:
    """Return a part's headers and content."""
    headers = f"Content-Disposition: form-data; name={_quoted(name)}"
    if isinstance(value, str | bytes):
        return headers, value.encode(errors="replace") if isinstance(value, str) else value
    if not isinstance(value, File) or not isinstance(value.content, bytes | bytearray | memoryview):
        raise TypeError(f"its field {name} must be a str or a File")
    headers += f"; filename={_quoted(value.name)}"
    if value.content_type:
        headers += f"\r\nContent-Type: {_CONTROL.sub(' ', value.content_type)}"
    return headers, bytes(value.content)


def _quoted(name: str) -> str:
    """Escape a quote with a backslash. Browsers write %22, but few servers turn that back."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", name)
    return '"' + _CONTROL.sub(lambda found: quote(found[0]), escaped) + '"'
