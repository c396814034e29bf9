"""Finding the failure inside a reply whose status is 200: a stream cannot take its status back."""

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

_ERROR_EVENT = re.compile(rb"^(event: ?error\r?$|error: ?\{)", re.M)


class _Verdict(msgspec.Struct, gc=False):
    """The fields in which engines and wrappers report a failure. All others are skipped."""

    error: Any = None
    status: Any = None
    type: Any = None

    @property
    def failed(self) -> bool:
        has_error = bool(self.error) and isinstance(self.error, str | dict)
        return has_error or self.status == "failed" or self.type == "response.failed"


_decode = msgspec.json.Decoder(_Verdict).decode


def may_hold_errors(content_type: str) -> bool:
    """In any other kind of reply, such as plain text, the words may be the model's own."""
    return "json" in content_type or content_type.startswith("text/event-stream")


def holds_error(pieces: Iterable[bytes]) -> bool:
    """`pieces` are a whole reply, or the last of a stream of events or lines."""
    text = b"".join(pieces)
    if b"error" not in text and b"failed" not in text:
        return False
    with suppress(ValueError, RecursionError):
        return _decode(text).failed
    for line in text.splitlines():
        with suppress(ValueError, RecursionError):
            if _decode(line.removeprefix(b"data:")).failed:
                return True
    return bool(_ERROR_EVENT.search(text))
