"""This server answers on STATUS_PORT with /status, /metrics, /history, the probes and a page."""

from collections.abc import Callable
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler

from workergate.bus.status import Status
from workergate.runtime.credentials import bearer, matches
from workergate.runtime.http_server import json_response, server_log
from workergate.runtime.sockets import listening_sockets
from workergate.settings import Settings
from workergate.settings.variables import is_loopback
from workergate_reporter.status.access import is_foreign_host, status_key, without_quoted_text
from workergate_reporter.status.prometheus import render_metrics
from workergate_reporter.status.stats import Stats

_PAGE = Path(__file__).with_name("page.html")
_SELF_CONTAINED = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


@web.middleware
async def _refuse_foreign_names(request: web.Request, handler: Handler) -> web.StreamResponse:
    if is_foreign_host(request.headers.get("Host", "")):
        raise web.HTTPForbidden(text="ask for this page as 127.0.0.1 or localhost\n")
    return await handler(request)


async def start_status_server(
    settings: Settings, current: Callable[[], Status], stats: Stats
) -> web.AppRunner:
    key = status_key(settings)

    async def page(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE, headers={"Content-Security-Policy": _SELF_CONTAINED})

    async def status(request: web.Request) -> web.Response:
        is_operator = matches(bearer(request), key)
        return json_response(current() if is_operator else without_quoted_text(current()))

    async def ready(_: web.Request) -> web.Response:
        now = current()
        body = {"ready": now.ready, "state": now.state, "waiting_for": now.waiting_for}
        return json_response(body, 200 if now.ready else 503)

    async def live(_: web.Request) -> web.Response:
        """Answer 200 in any engine state, because a restart would only begin the loading again."""
        return json_response({"live": True})

    async def history(_: web.Request) -> web.Response:
        return json_response(list(stats.history))

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=render_metrics(current(), stats), headers=headers)

    on_loopback = is_loopback(settings.status_published_host or settings.status_host)
    app = web.Application(middlewares=[_refuse_foreign_names] if on_loopback else [])
    handlers = {"/": page, "/status": status, "/history": history, "/metrics": metrics}
    handlers |= {"/ready": ready, "/live": live}
    app.add_routes([web.get(path, handler) for path, handler in handlers.items()])
    runner = web.AppRunner(app, access_log=None, logger=server_log(), shutdown_timeout=0.1)
    await runner.setup()
    for listening in listening_sockets("STATUS_PORT", settings.status_host, settings.status_port):
        await web.SockSite(runner, listening).start()
    return runner
