"""Every way in which a request is answered in the engine's place."""

import enum
import math
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

_MAX_RETRY_AFTER_S = 3600


class Cause(enum.Enum):
    """The value is the label in logs and metrics, and the status."""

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
    BACKLOG_FULL = "books_full", 503
    TOO_MANY_CONNECTIONS = "too_many_connections", 503
    QUEUE_TIME = "queue_time", 429
    LATENCY_TARGET = "latency_target", 429
    ENGINE_QUEUE = "engine_queue", 429
    KV_CACHE = "kv_cache", 429
    FORGERIES = "forgeries", 429
    TOO_MANY_SESSIONS = "too_many_sessions", 429
    TOO_MANY_JOBS = "too_many_jobs", 429
    CANNOT_WRITE = "cannot_write", 500
    CALLBACK_FAILED = "callback_failed", 500
    ENGINE_UNREACHABLE = "engine_unreachable", 502
    ENGINE_NOT_LISTENING = "engine_unreachable", 503  # so it has not seen the request

    def __init__(self, label: str, status: int) -> None:
        self.label = label
        self.status = status


ENDS_THE_CONNECTION = (Cause.DRAINING, Cause.TOO_MANY_CONNECTIONS, Cause.SLOW_BODY, Cause.WEBSOCKET)


class HttpError(Exception):
    def __init__(
        self,
        cause: Cause,
        message: str,
        *,
        fields: dict[str, str] | None = None,
        retry_after_s: int = 1,
    ) -> None:
        super().__init__(message)
        self.cause = cause
        self.fields = fields
        self.retry_after_s = retry_after_s
        self.further_keys: dict[str, Any] = {}  # of the reply's JSON
        self.hold: Callable[[], Awaitable[None]] | None = None  # awaited before it is sent


def malformed(fields: dict[str, str]) -> HttpError:
    message = "; ".join(f"{name}: {problem}" for name, problem in fields.items())
    return HttpError(Cause.MALFORMED, message, fields=fields)


def refuse_websocket(request: web.BaseRequest) -> None:
    """Clients that try a WebSocket first turn to HTTP on 426, and try again on any other status."""
    if request.headers.get("Upgrade", "").strip().lower() == "websocket":
        raise HttpError(Cause.WEBSOCKET, "WebSockets are not served; send the request over HTTP")


def busy(cause: Cause, message: str, until_room_s: float) -> HttpError:
    retry_after_s = max(1, math.ceil(min(until_room_s, _MAX_RETRY_AFTER_S)))
    return HttpError(cause, message, retry_after_s=retry_after_s)
