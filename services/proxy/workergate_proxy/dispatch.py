"""Which handler a request goes to, and the small routes that need no ticket."""

import hmac
import logging
from collections.abc import Mapping
from typing import cast

from aiohttp import web

from workergate.settings import Settings
from workergate_proxy.listener import ClientConnection, Handler
from workergate_proxy.refusals import Cause, Refusal, Refusals, json_response

log = logging.getLogger(__name__)

RouteTable = Mapping[tuple[str, str], Handler]  # by method and path


def dispatcher(table: RouteTable, refusals: Refusals) -> Handler:
    async def dispatch(request: web.BaseRequest) -> web.StreamResponse:
        connection = cast(ClientConnection, request.protocol)
        connection.begin_request()
        try:
            if connection.surplus:
                raise Refusal(Cause.TOO_MANY_CONNECTIONS, "the worker has too many connections")
            # Most requests name their route exactly, which spares parsing the URL.
            handler = table.get((request.method, request.raw_path)) or _find(table, request)
            return await handler(request)
        except Refusal as refusal:
            return refusals.answer(refusal, connection.request_idx)
        finally:
            connection.end_request()

    return dispatch


def _find(table: RouteTable, request: web.BaseRequest) -> Handler:
    path = request.path
    if handler := table.get((request.method, path)):
        return handler
    if methods := [method for method, known in table if known == path]:
        raise Refusal(Cause.WRONG_METHOD, f"{path} takes {' or '.join(methods)}")
    served = ", ".join(sorted({known for _, known in table}))
    raise Refusal(Cause.UNKNOWN_ROUTE, f"no such route; this worker serves {served}")


async def ping(_: web.BaseRequest) -> web.Response:
    return web.Response(text="pong")


async def flag_update(settings: Settings, request: web.BaseRequest) -> web.Response:
    """Vast's start script fetches new code on its next run if it finds this file."""
    offered = request.headers.get("Authorization", "").removeprefix("Bearer ")
    token = settings.master_token
    if not token or not offered.isascii() or not hmac.compare_digest(offered, token):
        raise Refusal(Cause.BAD_TOKEN, "unauthorized")
    try:
        settings.force_update_file.touch()
    except OSError as error:
        message = f"cannot write {settings.force_update_file}: {error.strerror}"
        raise Refusal(Cause.CANNOT_WRITE, message) from None
    log.info("an update was asked for; it happens at the next start")
    return json_response({"ok": True})
