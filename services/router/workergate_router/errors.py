"""The router renders each error in the shape that its client understands."""

from typing import Any

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError, retry_after
from workergate.runtime.http_server import json_response

RETRY_SOON = retry_after(1)
INSUFFICIENT_QUOTA = "insufficient_quota"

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


def status_of(error: HttpError) -> int:
    """Return the error's status. A malformed request gets OpenAI's 400, not the worker's 422."""
    return 400 if error.cause is Cause.MALFORMED else error.status


def speaks_anthropic(request: web.BaseRequest) -> bool:
    return request.path.startswith("/v1/messages") or "anthropic-version" in request.headers


def render_error(error: HttpError, context: RequestContext) -> web.Response:
    return json_response(error_json(error, context.request), status_of(error), error.headers)


def error_json(error: HttpError, request: web.BaseRequest) -> dict[str, Any]:
    """Return the error's JSON. An engine's error that has the right shape is left as it is."""
    is_anthropic = speaks_anthropic(request)
    if error.original and is_anthropic == (error.original.get("type") == "error"):
        return error.original
    if is_anthropic:
        return error.details | {"type": "error", "error": _anthropic_error(error)}
    is_openai = f"{request.path}/".startswith("/v1/")
    return error.details | {"error": _openai_error(error) if is_openai else str(error)}


def _anthropic_error(error: HttpError) -> dict[str, Any]:
    usual = "api_error" if error.status >= 500 else "invalid_request_error"
    shaped = {"type": _ANTHROPIC_TYPES.get(error.status, usual), "message": str(error)}
    # Anthropic has no type of its own for a spent budget.
    return shaped | {"code": error.code} if error.code == INSUFFICIENT_QUOTA else shaped


def _openai_error(error: HttpError) -> dict[str, Any]:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if error.status == 429 else usual
    if error.code == INSUFFICIENT_QUOTA:
        kind = INSUFFICIENT_QUOTA
    code = error.code or _OPENAI_CODES.get(error.status)
    if error.cause and error.status == 503:  # the router itself has no room, whatever its workers
        code = error.cause.label
    return {"message": str(error), "type": kind, "param": None, "code": code}


def bad_json(error: Exception) -> HttpError:
    return HttpError(400, f"the body is not the JSON object expected: {error}")
