"""This module encodes a Form as the body of a multipart/form-data request."""

import re
import uuid

from workergate.hooks import File, Form
from workergate.runtime.files import Pieces


def encode_form(form: Form) -> tuple[Pieces, str]:
    """Return the body and its content type. The body is in pieces, so that no file is copied."""
    boundary = uuid.uuid4().hex
    pieces: list[bytes] = []
    for name, value in form.fields:
        headers, content = _part(name, value)
        pieces += f"--{boundary}\r\n{headers}".encode(errors="replace"), content, b"\r\n"
    return (*pieces, f"--{boundary}--\r\n".encode()), f"multipart/form-data; boundary={boundary}"


def _part(name: str, value: object) -> tuple[str, bytes]:
    """Return a part's headers and content. urllib3 escapes the names that go into the headers."""
    # The import is late, because most workers never send a form.
    from urllib3.fields import RequestField

    if isinstance(value, str | bytes):
        field = RequestField(name, b"")
        field.make_multipart()
        content = value.encode(errors="replace") if isinstance(value, str) else value
        return field.render_headers(), content
    if not isinstance(value, File) or not isinstance(value.content, bytes | bytearray | memoryview):
        raise TypeError(f"its field {name} must be a str or a File")
    field = RequestField(name, b"", value.name)
    field.make_multipart(content_type=re.sub(r"[\r\n]", " ", value.content_type))
    return field.render_headers(), bytes(value.content)
