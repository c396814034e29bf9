"""These routes need no ticket."""

import hmac
import logging

from aiohttp import web

from workergate.hooks import EngineCall
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError
from workergate.http.upstream import UpstreamError
from workergate.profiles.manifest import REPOSITORY_STAMP
from workergate.runtime.http_server import json_response
from workergate.settings import Settings
from workergate_proxy.backends.control import EngineControlClient

log = logging.getLogger(__name__)


async def ping(_: RequestContext) -> web.Response:
    return web.Response(text="pong")


async def relay_health(
    engine_control: EngineControlClient, path: str, _: RequestContext
) -> web.Response:
    """Answer with the reply of the engine's own health route."""
    try:
        reply = await engine_control.ask(EngineCall(path, method="GET"))
    except UpstreamError as error:
        raise HttpError(Cause.ENGINE_CALL_FAILED, str(error)) from None
    headers = {"Content-Type": reply.content_type}
    return web.Response(status=reply.status, body=reply.body, headers=headers)


async def flag_update(settings: Settings, context: RequestContext) -> web.Response:
    """Create the file that makes Vast's start script fetch new code on its next run."""
    offered = context.request.headers.get("Authorization", "").removeprefix("Bearer ")
    token = settings.master_token
    if not token or not offered.isascii() or not hmac.compare_digest(offered, token):
        raise HttpError(Cause.BAD_TOKEN, "unauthorized")
    try:
        (settings.state_dir / REPOSITORY_STAMP).unlink(missing_ok=True)
        settings.force_update_file.touch()
    except OSError as error:
        message = f"cannot write {settings.force_update_file}: {error.strerror}"
        raise HttpError(Cause.CANNOT_WRITE, message) from None
    log.info("an update was asked for; it happens at the next start")
    return json_response({"ok": True})
