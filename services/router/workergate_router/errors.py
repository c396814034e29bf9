"""The router refuses a request with an error in the shape that its sender understands."""

from collections.abc import Mapping
from typing import Any

from aiohttp import web

from workergate.http.errors import Cause, HttpError
from workergate.runtime.http_server import json_response

# OpenAI's and Anthropic's clients repeat a request that ends in 5xx unless they are told not to.
DO_NOT_REPEAT = {"X-Should-Retry": "false"}
RETRY_SOON = {"Retry-After": "1"}

_OPENAI_CODES = {
    401: "invalid_api_key",
    404: "not_found",
    413: "request_too_large",
    429: "rate_limit_exceeded",
    502: "worker_failed",
    503: "no_worker_available",
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def speaks_anthropic(request: web.BaseRequest) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


class RefusalError(Exception):
    """This error becomes a reply. Its message goes to the caller, and must not hold a key."""

    def __init__(
        self,
        status: int,
        message: str,
        headers: Mapping[str, str] | None = None,
        *,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.headers = headers
        self.code = code or _OPENAI_CODES.get(status)

    @classmethod
    def of(cls, refusal: HttpError) -> "RefusalError":
        status = 400 if refusal.cause is Cause.MALFORMED else refusal.cause.status
        if status != 503:
            return cls(status, str(refusal))
        wait = {"Retry-After": str(refusal.retry_after_s)}
        return cls(status, str(refusal), wait, code=refusal.cause.label)

    def document(self, request: web.BaseRequest) -> dict[str, Any]:
        ours = self.status >= 500
        if speaks_anthropic(request):
            kind = "api_error" if ours else "invalid_request_error"
            kind = _ANTHROPIC_TYPES.get(self.status, kind)
            return {"type": "error", "error": {"type": kind, "message": str(self)}}
        if not f"{request.path}/".startswith("/v1/"):
            return {"error": str(self)}
        kind = "server_error" if ours else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": None, "code": self.code}}

    def reply(self, request: web.BaseRequest) -> web.Response:
        return json_response(self.document(request), self.status, self.headers)


def bad_json(error: Exception) -> RefusalError:
    return RefusalError(400, f"the body is not the JSON object expected: {error}")
