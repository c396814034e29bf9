"""Reading a request with care, and refusing it in the shape that its sender understands."""

import hmac
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from workergate.runtime.http_server import json_response
from workergate.settings import MB

T = TypeVar("T")


_OPENAI_CODES = {
    401: "invalid_api_key",
    404: "not_found",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    502: "worker_failed",
    503: "no_worker_available",
}


class RefusalError(Exception):
    """Becomes an error reply. The message goes to the caller, and must not hold a key."""

    def __init__(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers

    def reply(self, path: str) -> web.Response:
        error: Any = str(self)
        if path.startswith("/v1/"):
            kind = "server_error" if self.status >= 500 else "invalid_request_error"
            error = {
                "message": str(self),
                "type": "rate_limit_error" if self.status == 429 else kind,
                "param": None,
                "code": _OPENAI_CODES.get(self.status),
            }
        return json_response({"error": error}, self.status, self.headers)


def bearer(request: web.Request) -> str:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else ""


def matches(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.strip().encode(errors="replace"), secret.encode())


def require_key(request: web.Request, key: str, key_in_body: str = "") -> None:
    given = bearer(request) or key_in_body or request.query.get("api_key", "")
    if not matches(given, key):
        problem = "wrong" if given else "missing"
        raise RefusalError(
            401,
            f"the API key is {problem}; send the one that `workergate key` prints, "
            "as `Authorization: Bearer KEY`",
        )


async def read_body(request: web.Request, limit_mb: float) -> bytes:
    limit = limit_mb * MB
    pieces: list[bytes] = []
    size = 0
    try:
        while max(size, request.content_length or 0) <= limit:
            if request.content.at_eof():
                return b"".join(pieces)
            pieces.append(await request.content.readany())
            size += len(pieces[-1])
    except (web.RequestPayloadError, HttpProcessingError):
        raise RefusalError(400, "the body does not match its encoding headers") from None
    raise RefusalError(413, f"the body is over the limit of {limit_mb:g} MB")


def decode_body(body: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(body, type=shape, strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RefusalError(400, f"the body is not the JSON object expected: {error}") from None
