"""These pure rules check the headers that a client wants sent with its upload."""

import re
from collections.abc import Mapping

from workergate.runtime.reply_headers import HOP_BY_HOP

_MAX_BYTES = 8192  # This limits all headers together, as S3 does.
_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_VALUE = re.compile(r"[ -~]*")
# These headers route or frame the request, so only the worker may set them.
_RESERVED = HOP_BY_HOP - {"date"} | {"host", "content-length", "expect"}


def read_headers(given: Mapping[str, str]) -> dict[str, str]:
    """Return the headers with their names in lower case, or raise ValueError."""
    if sum(len(name) + len(value) for name, value in given.items()) > _MAX_BYTES:
        raise ValueError(f"longer than {_MAX_BYTES} characters in all")
    headers: dict[str, str] = {}
    for typed, value in given.items():
        if not _NAME.fullmatch(typed.strip()):
            raise ValueError(f"{typed!r:.50} is not a header's name")
        name = typed.strip().lower()
        if name in _RESERVED:
            raise ValueError(f"{name} is set by the worker")
        if name in headers:
            raise ValueError(f"{name:.50} is given twice")
        if not _VALUE.fullmatch(value.strip()):
            raise ValueError(f"the value of {name:.50} must be printable ASCII on one line")
        headers[name] = value.strip()
    return headers
