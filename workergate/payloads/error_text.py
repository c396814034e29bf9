"""The sentence inside an error reply, whichever way a worker or its engine wrapped it."""

import msgspec

_MOST_CHARS = 1000


def error_text(body: bytes) -> tuple[str, dict[str, object] | None]:
    """The message, and the whole reply if it has OpenAI's or Anthropic's shape."""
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
