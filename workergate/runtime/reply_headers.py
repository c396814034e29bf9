"""This module decides which headers may be forwarded. Of a reply's, all but hop-by-hop ones are."""

import re
from collections.abc import Iterable

Headers = list[tuple[str, str]]

# The server that passes a reply on writes a Date and a Server of its own.
HOP_BY_HOP = frozenset(
    {
        *("connection", "keep-alive", "proxy-authenticate", "proxy-connection", "te", "trailer"),
        *("transfer-encoding", "upgrade", "alt-svc", "date", "server"),
    }
)
_OWN_HEADERS = re.compile(
    r"(Proxy-)?Authorization|(X-)?Api-Key|Cookie|Host|Expect|Content-.*|Accept-Encoding"
    r"|X-Request-Id|Trace(parent|state)|X-Workergate-.*"
)


def may_be_forwarded(name: str) -> bool:
    """Return whether a route may ask for a client's header. It never gets a credential."""
    return not (_OWN_HEADERS.fullmatch(name.title()) or name.lower() in HOP_BY_HOP)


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
