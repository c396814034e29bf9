"""The sentence inside an error reply, whichever way a worker or its engine wrapped it."""

import msgspec

_MOST_CHARS = 1000


def error_text(body: bytes) -> tuple[str, bool]:
    """The message, and whether the reply has OpenAI's shape."""
    try:
        document = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        document = None
    match document:
        case {"error": {"message": str(text)}}:
            return text[:_MOST_CHARS], True
        case {"error": str(text)} | {"message": str(text)}:
            return text[:_MOST_CHARS], False
    return body[:_MOST_CHARS].decode(errors="replace").strip() or "no message", False
