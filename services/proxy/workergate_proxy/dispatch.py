"""Which handler a request goes to, and the small routes that need no ticket."""

import hmac
import logging
from collections.abc import Awaitable, Callable, Mapping

from aiohttp import web

from workergate.hooks import EngineCall
from workergate.settings import Settings
from workergate_proxy.client import Client
from workergate_proxy.engine_client import EngineError
from workergate_proxy.listener import RequestHandler
from workergate_proxy.refusals import Cause, Refusal, Refusals, json_response
from workergate_proxy.side_calls import SideCalls

log = logging.getLogger(__name__)

Handler = Callable[[Client], Awaitable[web.StreamResponse]]
RouteTable = Mapping[tuple[str, str], Handler]  # by method and path


def dispatcher(table: RouteTable, refusals: Refusals) -> RequestHandler:
    async def dispatch(request: web.BaseRequest) -> web.StreamResponse:
        client = Client(request)
        connection = client.connection
        connection.begin_request()
        try:
            if connection.surplus:
                raise Refusal(Cause.TOO_MANY_CONNECTIONS, "the worker has too many connections")
            # Most requests name their route exactly, which spares parsing the URL.
            handler = table.get((request.method, request.raw_path)) or _find(table, request)
            return await handler(client)
        except Refusal as refusal:
            return refusals.answer(refusal, client.request_idx)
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


async def ping(_: Client) -> web.Response:
    return web.Response(text="pong")


async def relay_health(side_calls: SideCalls, path: str, _: Client) -> web.Response:
    try:
        reply = await side_calls.ask(EngineCall(path, method="GET"))
    except EngineError as error:
        raise Refusal(Cause.ENGINE_UNREACHABLE, str(error)) from None
    headers = {"Content-Type": reply.content_type}
    return web.Response(status=reply.status, body=reply.body, headers=headers)


async def flag_update(settings: Settings, client: Client) -> web.Response:
    """Vast's start script fetches new code on its next run if it finds this file."""
    offered = client.request.headers.get("Authorization", "").removeprefix("Bearer ")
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
