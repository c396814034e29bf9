"""This module decides which of a reply's headers are forwarded: all but the hop-by-hop ones."""

from collections.abc import Iterable

Headers = list[tuple[str, str]]

# The server that passes a reply on writes a Date and a Server of its own.
HOP_BY_HOP = frozenset(
    {
        *("connection", "keep-alive", "proxy-authenticate", "proxy-connection", "te", "trailer"),
        *("transfer-encoding", "upgrade", "alt-svc", "date", "server"),
    }
)


def end_to_end(headers: Iterable[tuple[str, str]], connection: str) -> Headers:
    """Return the end-to-end headers.

    `connection` is the value of the Connection header, which may name more hop-by-hop headers.
    """
    left_out = HOP_BY_HOP | {name.strip() for name in connection.lower().split(",")}
    return [pair for pair in headers if pair[0].lower() not in left_out]


def without_length(headers: Headers) -> Headers:
    """Return the headers for a stream whose events are changed on their way."""
    return [pair for pair in headers if pair[0].lower() != "content-length"]


def describes_the_body(name: str) -> bool:
    """Return whether a header becomes wrong when the body is rewritten."""
    return name.lower() in ("content-encoding", "content-length", "content-type", "digest", "etag")
