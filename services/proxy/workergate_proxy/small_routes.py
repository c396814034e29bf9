"""The routes that need no ticket."""

import hmac
import logging

from aiohttp import web

from workergate.hooks import EngineCall
from workergate.http.client import Client
from workergate.http.refusals import Cause, Refusal
from workergate.http.upstream import UpstreamError
from workergate.profiles.manifest import REPOSITORY_STAMP
from workergate.runtime.http_server import json_response
from workergate.settings import Settings
from workergate_proxy.engine.side_calls import SideCalls

log = logging.getLogger(__name__)


async def ping(_: Client) -> web.Response:
    return web.Response(text="pong")


async def relay_health(side_calls: SideCalls, path: str, _: Client) -> web.Response:
    try:
        reply = await side_calls.ask(EngineCall(path, method="GET"))
    except UpstreamError as error:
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
        (settings.state_dir / REPOSITORY_STAMP).unlink(missing_ok=True)
        settings.force_update_file.touch()
    except OSError as error:
        message = f"cannot write {settings.force_update_file}: {error.strerror}"
        raise Refusal(Cause.CANNOT_WRITE, message) from None
    log.info("an update was asked for; it happens at the next start")
    return json_response({"ok": True})
