"""These helpers are shared by our aiohttp servers."""

import logging
from collections.abc import Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from workergate.payloads.payload import encode_json


def is_bad_http(error: object) -> bool:
    """Return whether an error is about a malformed request.

    Such errors are not logged, because aiohttp would quote the request, which may hold a key.
    """
    return isinstance(error, HttpProcessingError | web.RequestPayloadError)


def server_log() -> logging.Logger:
    logger = logging.getLogger("aiohttp.server")
    logger.addFilter(lambda record: not (record.exc_info and is_bad_http(record.exc_info[1])))
    return logger


def json_response(
    body: object, status: int = 200, headers: Mapping[str, str] | None = None
) -> web.Response:
    return web.Response(
        body=encode_json(body), status=status, headers=headers, content_type="application/json"
    )
