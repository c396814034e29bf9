"""A Form as the body of a multipart/form-data request."""

import re

from workergate.hooks import File, Form


def encode_form(form: Form) -> tuple[bytes, str]:
    """The body and its content type. urllib3 keeps a field's or a file's name inside its header."""
    from urllib3 import encode_multipart_formdata  # late: most workers never send a form

    return encode_multipart_formdata([(name, _part(name, value)) for name, value in form.fields])


def _part(name: str, value: object) -> bytes | tuple[str, bytes, str]:
    if isinstance(value, str):
        return value.encode(errors="replace")
    if not isinstance(value, File) or not isinstance(value.content, bytes | bytearray | memoryview):
        raise TypeError(f"its field {name} must be a str or a File")
    return value.name, value.content, re.sub(r"[\r\n]", " ", value.content_type)
