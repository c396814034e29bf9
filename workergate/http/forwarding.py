"""Which of a client's query and headers go on to the engine, beside those in `trace`.

Only known headers do: a client's credentials must not reach an engine, and an engine may trust
headers that a reverse proxy would set.
"""

import string
from urllib.parse import quote, unquote_plus

from aiohttp import web

from workergate.http.errors import Cause, HttpError

# They choose the form or the features of an answer.
_USUAL_HEADERS = ("Accept", "Accept-Language", "Anthropic-Beta", "Anthropic-Version", "Openai-Beta")


def with_query(target: str, request: web.BaseRequest) -> str:
    """Add the client's query, without its API key and what `target` has set already."""
    if "?" not in request.raw_path:
        return target
    path, _, own = target.partition("?")
    fixed = own.split("&") if own else []
    left_out = {"api_key", *map(_name_of, fixed)}
    given = request.raw_path.partition("#")[0].partition("?")[2].split("&")
    query = "&".join(fixed + [pair for pair in given if pair and _name_of(pair) not in left_out])
    escaped = quote(query, string.punctuation, errors="surrogateescape")
    return f"{path}?{escaped}" if query else path


def refuse_query(submission: web.BaseRequest) -> None:
    """A job keeps only its payload, and would run with the engine's defaults."""
    if with_query("", submission):
        raise HttpError(Cause.UNSUPPORTED, "a job takes no query string; use its payload")


def _name_of(pair: str) -> str:
    return unquote_plus(pair.partition("=")[0]).strip().lower()


def header_lines(request: web.BaseRequest, more_names: tuple[str, ...]) -> bytes:
    headers, lines = request.headers, ""
    for name in {*_USUAL_HEADERS, *more_names} if more_names else _USUAL_HEADERS:
        if name in headers:
            lines += f"{name}: {', '.join(headers.getall(name))}\r\n"
    return lines.encode(errors="surrogateescape")
