"""The proxy renders its errors as JSON, and counts and logs them by cause."""

import collections
import logging

from aiohttp import web

from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError
from workergate.runtime.http_server import json_response
from workergate.runtime.logs import LogLimiter

log = logging.getLogger(__name__)

_ROUTINE = (Cause.NO_SPARE_TIME, Cause.GAVE_WAY)  # A batch's line just waits again.


class ErrorReplies:
    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._log_limiter = LogLimiter(log)

    def render(self, error: HttpError, context: RequestContext) -> web.Response:
        label = error.cause.label if error.cause else error.code or Cause.INTERNAL_ERROR.label
        self.counts[label] += 1
        # A field's problem may quote the payload, which must not go into the log.
        logged = f"malformed {', '.join(error.fields)}" if error.fields else str(error)
        if error.cause not in _ROUTINE:
            self._log_limiter.warn(label, f"answered {error.status}: {logged}", context.request_idx)
        fields = {"fields": error.fields} if error.fields else {}
        body = {"error": str(error), "cause": label, **fields, **error.details}
        return json_response(body, error.status, error.headers)
