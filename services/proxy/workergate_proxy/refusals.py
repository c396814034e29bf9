"""Turning the proxy's refusals into replies, and counting them."""

import collections
import logging

from aiohttp import web

from workergate.http.errors import ENDS_THE_CONNECTION, HttpError
from workergate.runtime.http_server import json_response
from workergate.runtime.logs import LogLimiter

log = logging.getLogger(__name__)


class Refusals:
    def __init__(self) -> None:
        self.counts: collections.Counter[str] = collections.Counter()
        self._log_limiter = LogLimiter(log)

    def answer(self, refusal: HttpError, request_idx: int | None) -> web.Response:
        # Its traceback holds the request's body, in a cycle that only the collector would free.
        refusal.__traceback__ = None
        cause = refusal.cause
        self.counts[cause.label] += 1
        # A field's problem may quote the payload, which is not for the log.
        logged = f"malformed {', '.join(refusal.fields)}" if refusal.fields else str(refusal)
        self._log_limiter.warn(cause.label, f"answered {cause.status}: {logged}", request_idx)
        body = {"error": str(refusal), "cause": cause.label}
        fields = {"fields": refusal.fields} if refusal.fields else {}
        response = json_response({**body, **fields, **refusal.further_keys}, cause.status)
        if cause.status in (429, 503):
            response.headers["Retry-After"] = str(refusal.retry_after_s)
        if cause in ENDS_THE_CONNECTION:
            response.force_close()
        return response
