"""The headers that a client may have sent with its upload. Pure."""

import re
from collections.abc import Mapping

from workergate.runtime.reply_headers import NOT_PASSED

_MOST_BYTES = 8192  # all of them together, which is also S3's limit
_NAME = re.compile(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+")
_VALUE = re.compile(r"[ -~]*")
# These say where the request goes or where it ends, which only the worker may decide.
_RESERVED = NOT_PASSED - {"date"} | {"host", "content-length", "expect"}


def read_headers(given: Mapping[str, str]) -> dict[str, str]:
    """Return the headers with their names in lower case, or raise ValueError."""
    if sum(len(name) + len(value) for name, value in given.items()) > _MOST_BYTES:
        raise ValueError(f"longer than {_MOST_BYTES} characters in all")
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
