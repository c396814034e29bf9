"""This module chooses which of a client's query parameters and headers go on to the engine.

Only known headers do: a client's credentials must not reach an engine, and an engine may trust
headers that a reverse proxy would set. The tracing headers are handled in `tracing`.
"""

import string
from urllib.parse import quote, unquote_plus

from aiohttp import web

from workergate.http.errors import Cause, HttpError

# These headers choose the format or the features of an answer.
_USUAL_HEADERS = ("Accept", "Accept-Language", "Anthropic-Beta", "Anthropic-Version", "Openai-Beta")


def with_query(target: str, request: web.BaseRequest) -> str:
    """Add the client's query to `target`, except its API key and what `target` already sets."""
    if "?" not in request.raw_path:
        return target
    path, _, own = target.partition("?")
    fixed = own.split("&") if own else []
    left_out = {"api_key", *map(_name_of, fixed)}
    client_pairs = request.raw_path.partition("#")[0].partition("?")[2].split("&")
    query = "&".join(
        fixed + [pair for pair in client_pairs if pair and _name_of(pair) not in left_out]
    )
    escaped = quote(query, string.punctuation, errors="surrogateescape")
    return f"{path}?{escaped}" if query else path


def refuse_query(submission: web.BaseRequest) -> None:
    """Raise HttpError if a job's submission has a query, since only its payload is stored."""
    if with_query("", submission):
        raise HttpError(Cause.UNSUPPORTED, "a job takes no query string; use its payload")


def _name_of(pair: str) -> str:
    return unquote_plus(pair.partition("=")[0]).strip().lower()


def header_lines(request: web.BaseRequest, more_names: tuple[str, ...]) -> bytes:
    """Encode the client's headers that are forwarded: the usual ones, and `more_names`."""
    headers, lines = request.headers, ""
    for name in {*_USUAL_HEADERS, *more_names} if more_names else _USUAL_HEADERS:
        if name in headers:
            lines += f"{name}: {', '.join(headers.getall(name))}\r\n"
    return lines.encode(errors="surrogateescape")
