"""This module tells from its content whether a reply with neither a length nor chunks is whole.

Such a reply ends when its connection closes, which is also what a crash looks like. The checks read
the reply piece by piece, keep only a few kilobytes of it, and do no I/O.
"""

import re
from typing import Protocol

_KEPT_BYTES = 4096
# OpenAI's completions and Responses, and Anthropic's Messages, each end with an event of their own.
_HAS_A_LAST_EVENT = re.compile(
    rb'"(finish_reason|chat\.completion\.chunk|text_completion|response\.created|message_start)"'
)
_LAST_EVENT = re.compile(
    rb'\ndata: ?(\[DONE\]|\{\s*"error")'
    rb'|"type": ?"(response\.(completed|failed|incomplete)|message_stop|error)"'
)
_CHOICE = re.compile(rb'"choices": ?\[\s*\{')
_FINISH_REASON = re.compile(rb'"finish_reason": ?"')


class EndCheck(Protocol):
    def read(self, piece: bytes) -> None: ...

    @property
    def is_whole(self) -> bool: ...


def end_check(content_type: str) -> EndCheck | None:
    """Return a check for this content type, or None if the content does not show where it ends."""
    kind = content_type.partition(";")[0].strip()
    if kind == "text/event-stream":
        return _Events()
    return _Json() if kind.endswith(("json", "jsonl")) else None


class _Json:
    """JSON, or JSON Lines, is whole once every string and bracket is closed."""

    def __init__(self) -> None:
        self._has_begun = self._in_string = False
        self._depth = 0
        self._escape = b""  # This holds a backslash that ended the previous piece.

    def read(self, piece: bytes) -> None:
        text = (self._escape + piece).replace(b"\\\\", b"").replace(b'\\"', b"")
        self._escape = b"\\" if text.endswith(b"\\") else b""
        parts = text.split(b'"')
        outside = b"".join(parts[self._in_string :: 2])
        self._depth += sum(map(outside.count, b"[{")) - sum(map(outside.count, b"]}"))
        self._in_string ^= len(parts) % 2 == 0
        self._has_begun |= bool(piece.strip())

    @property
    def is_whole(self) -> bool:
        return self._has_begun and not (self._depth or self._in_string)


class _Events:
    """An event stream is whole if it ends with a complete line.

    A stream of a known API must also have that API's final event.
    """

    def __init__(self) -> None:
        self._head, self._tail = b"", b"\n"
        self._has_data = self._has_last_event = False

    def read(self, piece: bytes) -> None:
        self._head += piece[: _KEPT_BYTES - len(self._head)]
        text = self._tail + piece
        self._has_data |= b"data:" in text
        self._has_last_event |= bool(_LAST_EVENT.search(text))
        self._tail = text[-_KEPT_BYTES:]

    @property
    def is_whole(self) -> bool:
        if not (self._has_data and self._tail.endswith((b"\n", b"\r", b"[DONE]"))):
            return False
        # Some servers send no [DONE]. A finish reason in their last choice ends the stream.
        lines = reversed(self._tail.splitlines())
        last = next(
            (line for line in lines if _CHOICE.search(line) or _FINISH_REASON.search(line)), b""
        )
        has_finished = _FINISH_REASON.search(last)
        return bool(
            self._has_last_event or has_finished or not _HAS_A_LAST_EVENT.search(self._head)
        )
