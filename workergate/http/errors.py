"""The errors with which the proxy and the router answer a request themselves."""

import enum
import math
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from aiohttp import web

# OpenAI's and Anthropic's clients repeat a request that ends in 5xx unless they are told not to.
DO_NOT_REPEAT = {"X-Should-Retry": "false"}

_MAX_RETRY_AFTER_S = 3600


class Cause(enum.Enum):
    """A named reason for an error. Its value is its label in logs and metrics, and its status."""

    UNKNOWN_ROUTE = "unknown_route", 404
    WRONG_METHOD = "wrong_method", 405
    SLOW_BODY = "slow_body", 408
    TOO_LARGE = "too_large", 413
    UNKNOWN_ENCODING = "unknown_encoding", 415
    WEBSOCKET = "websocket", 426
    MALFORMED = "malformed", 422
    BAD_TICKET = "bad_ticket", 401
    BAD_TOKEN = "bad_token", 401
    NO_SUCH_SESSION = "no_such_session", 400
    SESSION_GONE = "session_gone", 410
    NO_SUCH_JOB = "no_such_job", 404
    NO_SUCH_RESPONSE = "no_such_response", 404
    NO_SUCH_MODEL = "wrong_model", 404
    UNSUPPORTED = "unsupported", 400
    NO_RESULT = "no_result", 409
    KEY_IN_USE = "key_in_use", 409
    CANNOT_STORE = "cannot_store", 503
    NOT_READY = "not_ready", 503
    WRONG_MODEL = "wrong_model", 503
    DRAINING = "draining", 503
    OUT_OF_BUFFER = "out_of_buffer", 503
    BACKLOG_FULL = "books_full", 503  # too many ended requests wait to be reported
    TOO_MANY_CONNECTIONS = "too_many_connections", 503
    QUEUE_TIME = "queue_time", 429
    LATENCY_TARGET = "latency_target", 429
    ENGINE_QUEUE = "engine_queue", 429
    KV_CACHE = "kv_cache", 429
    TEAM_QUEUE_FULL = "team_queue_full", 429
    NO_SPARE_TIME = "no_spare_time", 429
    GAVE_WAY = "gave_way", 429  # a spare request was stopped for a live one
    FORGERIES = "forgeries", 429
    TOO_MANY_SESSIONS = "too_many_sessions", 429
    TOO_MANY_JOBS = "too_many_jobs", 429
    INTERNAL_ERROR = "internal_error", 500
    CANNOT_WRITE = "cannot_write", 500
    CALLBACK_FAILED = "callback_failed", 500
    ENGINE_CALL_FAILED = "engine_unreachable", 502
    ENGINE_NOT_LISTENING = "engine_unreachable", 503  # the engine has not seen the request

    def __init__(self, label: str, status: int) -> None:
        self.label = label
        self.status = status


class HttpError(Exception):
    """Raise this to answer a request with an error. Each service renders it in its API's shape.

    The message goes to the client, so it must not hold a key.
    """

    def __init__(
        self,
        reason: Cause | int,
        message: str,
        headers: Mapping[str, str] | None = None,
        *,
        code: str | None = None,
        fields: dict[str, str] | None = None,
    ) -> None:
        """`reason` is a named cause, or a bare status."""
        super().__init__(message)
        self.cause = reason if isinstance(reason, Cause) else None
        self.status = reason.status if isinstance(reason, Cause) else reason
        if headers is None and self.cause and self.status in (429, 503):
            headers = retry_after(1)
        self.headers = headers
        self.code = code  # in place of the status's usual `code` in OpenAI's shape
        self.fields = fields  # what is wrong with each malformed field
        self.details: dict[str, Any] = {}  # further keys for the reply's JSON
        self.original: dict[str, Any] | None = None  # the JSON, if the error is another server's
        self.delay: Callable[[], Awaitable[None]] | None = None  # awaited before the reply is sent


def retry_after(seconds: float) -> dict[str, str]:
    """Return the header that tells a client how long to wait before it tries again."""
    return {"Retry-After": str(max(1, math.ceil(min(seconds, _MAX_RETRY_AFTER_S))))}


def malformed(fields: dict[str, str]) -> HttpError:
    message = "; ".join(f"{name}: {problem}" for name, problem in fields.items())
    return HttpError(Cause.MALFORMED, message, fields=fields)


def refuse_websocket(request: web.BaseRequest) -> None:
    """Answer a WebSocket with 426, the one status that makes its client fall back to HTTP."""
    if request.headers.get("Upgrade", "").strip().lower() == "websocket":
        raise HttpError(Cause.WEBSOCKET, "WebSockets are not served; send the request over HTTP")
