"""What our aiohttp servers share."""

import logging
from collections.abc import Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from workergate.payloads.payload import encode_json


def is_bad_http(error: object) -> bool:
    """aiohttp would log these with the request's bytes, and clients put keys in those."""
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
