"""A Form as the body of a multipart/form-data request."""

import os

from workergate.hooks import File, Form

# As browsers do, so that a client's name for a field or a file stays inside its header.
_ESCAPES = str.maketrans({'"': "%22", "\\": "%5C", "\r": "%0D", "\n": "%0A"})


def encode_form(form: Form) -> tuple[tuple[bytes, ...], str]:
    """The body, in pieces so that no file is copied, and its content type."""
    boundary = os.urandom(16).hex()
    pieces = []
    for name, value in form.fields:
        head = f'--{boundary}\r\nContent-Disposition: form-data; name="{name.translate(_ESCAPES)}"'
        if isinstance(value, File):
            head += f'; filename="{value.name.translate(_ESCAPES)}"'
            head += f"\r\nContent-Type: {value.content_type.translate(_ESCAPES)}"
            content = b"".join([value.content])  # no copy of bytes; a TypeError for text
        elif isinstance(value, str):
            content = value.encode(errors="replace")
        else:
            raise TypeError(f"its field {name} must be a str or a File")
        pieces += [f"{head}\r\n\r\n".encode(errors="replace"), content, b"\r\n"]
    pieces.append(f"--{boundary}--\r\n".encode())
    return tuple(pieces), f"multipart/form-data; boundary={boundary}"
