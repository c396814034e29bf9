"""This module finds failures in replies with status 200, such as a stream that fails midway."""

import re
from collections.abc import Iterable
from contextlib import suppress

from workergate.payloads.bounded_json import decode_value, split_object

END_OF_EVENTS = b"data: [DONE]\n\n"

_ERROR_EVENT = re.compile(rb"^(event: ?error\r?$|error: ?\{)", re.M)


def _reports_failure(document: bytes) -> bool:
    """Return whether a JSON object reports a failure. Raise ValueError if it is not an object."""
    fields = split_object(document)
    error, status, kind = (
        decode_value(fields.get(name, b"null")) for name in ("error", "status", "type")
    )
    has_error = bool(error) and isinstance(error, str | dict)
    return has_error or status == "failed" or kind == "response.failed"


def may_hold_errors(content_type: str) -> bool:
    """Return whether a reply of this type should be searched for errors.

    In other types, such as plain text, what looks like an error may be the model's own words.
    """
    return "json" in content_type or content_type.startswith("text/event-stream")


def holds_error(pieces: Iterable[bytes]) -> bool:
    """Return whether a whole reply, or the last pieces of a stream, report an error."""
    text = b"".join(pieces)
    if b"error" not in text and b"failed" not in text:
        return False
    with suppress(ValueError, RecursionError):
        return _reports_failure(text)
    for line in text.splitlines():
        with suppress(ValueError, RecursionError):
            if _reports_failure(line.removeprefix(b"data:")):
                return True
    return bool(_ERROR_EVENT.search(text))


def event_delimiter(content_type: str) -> bytes:
    """Return the bytes that occur once in each event, or b"" if the type is not a stream.

    Counting them is far cheaper than parsing the events.
    """
    if content_type.startswith("text/event-stream"):
        return b"data:"
    return b"\n" if content_type.startswith("application/x-ndjson") else b""
