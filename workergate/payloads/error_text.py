"""This module finds the message in an error reply from a worker or an engine."""

import msgspec

_MOST_CHARS = 1000


def error_text(body: bytes) -> tuple[str, dict[str, object] | None]:
    """Return the error's message, and the decoded reply if it has OpenAI's or Anthropic's shape."""
    try:
        document = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"error": {"message": str(text)}}:
            return text[:_MOST_CHARS], document
        case {"error": str(text)} | {"message": str(text)}:
            return text[:_MOST_CHARS], None
    return body[:_MOST_CHARS].decode(errors="replace").strip() or "no message", None
