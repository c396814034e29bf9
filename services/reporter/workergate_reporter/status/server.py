"""/status, /metrics, /history, the probes and the live page, on STATUS_PORT."""

from collections.abc import Callable
from pathlib import Path

from aiohttp import web

from workergate.bus.status import Status
from workergate.runtime.http_server import json_response, server_log
from workergate.runtime.sockets import listening_sockets
from workergate.settings import Settings
from workergate_reporter.status.prometheus import render_metrics
from workergate_reporter.status.stats import Stats

_PAGE = Path(__file__).with_name("page.html")
_SELF_CONTAINED = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


async def start_status_server(
    settings: Settings, current: Callable[[], Status], stats: Stats
) -> web.AppRunner:
    async def page(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE, headers={"Content-Security-Policy": _SELF_CONTAINED})

    async def status(_: web.Request) -> web.Response:
        return json_response(current())

    async def ready(_: web.Request) -> web.Response:
        now = current()
        said = {"ready": now.ready, "state": now.state, "waiting_for": now.waiting_for}
        return json_response(said, 200 if now.ready else 503)

    async def live(_: web.Request) -> web.Response:
        """Whatever the engine's state: a restart would only begin its loading again."""
        return json_response({"live": True})

    async def history(_: web.Request) -> web.Response:
        return json_response(list(stats.history))

    async def metrics(_: web.Request) -> web.Response:
        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=render_metrics(current(), stats), headers=headers)

    app = web.Application()
    handlers = {"/": page, "/status": status, "/history": history, "/metrics": metrics}
    handlers |= {"/ready": ready, "/live": live}
    app.add_routes([web.get(path, handler) for path, handler in handlers.items()])
    runner = web.AppRunner(app, access_log=None, logger=server_log(), shutdown_timeout=0.1)
    await runner.setup()
    for listening in listening_sockets("STATUS_PORT", settings.status_host, settings.status_port):
        await web.SockSite(runner, listening).start()
    return runner
