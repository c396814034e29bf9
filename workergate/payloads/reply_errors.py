"""Finding the failure inside a reply whose status is 200: a stream cannot take its status back."""

import re
from collections.abc import Iterable
from contextlib import suppress

from workergate.payloads.bounded_json import decode_value, split_object

END_OF_EVENTS = b"data: [DONE]\n\n"

_ERROR_EVENT = re.compile(rb"^(event: ?error\r?$|error: ?\{)", re.M)


def _reports_failure(document: bytes) -> bool:
    """By the fields in which engines and wrappers do. Raises ValueError if it is no object."""
    fields = split_object(document)
    error, status, kind = (
        decode_value(fields.get(name, b"null")) for name in ("error", "status", "type")
    )
    has_error = bool(error) and isinstance(error, str | dict)
    return has_error or status == "failed" or kind == "response.failed"


def may_hold_errors(content_type: str) -> bool:
    """In any other kind of reply, such as plain text, the words may be the model's own."""
    return "json" in content_type or content_type.startswith("text/event-stream")


def holds_error(pieces: Iterable[bytes]) -> bool:
    """`pieces` are a whole reply, or the last of a stream of events or lines."""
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


def event_mark(content_type: str) -> bytes:
    """What each event of a stream holds once. Counting it is far cheaper than parsing."""
    if content_type.startswith("text/event-stream"):
        return b"data:"
    return b"\n" if content_type.startswith("application/x-ndjson") else b""
