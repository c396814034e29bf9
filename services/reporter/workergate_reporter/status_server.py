"""/status, /metrics, /history and the live page, on STATUS_PORT."""

from collections.abc import Callable
from pathlib import Path

import msgspec
from aiohttp import web

from workergate.http_server import server_log
from workergate.settings import Settings
from workergate.sockets import listening_sockets
from workergate.status import Status
from workergate_reporter.stats import Stats

_PAGE = Path(__file__).with_name("status_page.html")
_SELF_CONTAINED = (
    "default-src 'none'; connect-src 'self'; img-src data:; "
    "script-src 'unsafe-inline'; style-src 'unsafe-inline'"
)


def _json(body: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), content_type="application/json")


async def start_status_server(
    settings: Settings, current: Callable[[], Status], stats: Stats
) -> web.AppRunner:
    async def page(_: web.Request) -> web.FileResponse:
        return web.FileResponse(_PAGE, headers={"Content-Security-Policy": _SELF_CONTAINED})

    async def status(_: web.Request) -> web.Response:
        return _json(current())

    async def history(_: web.Request) -> web.Response:
        return _json(list(stats.history))

    async def metrics(_: web.Request) -> web.Response:
        from workergate_reporter.prometheus import render_metrics  # most workers are never scraped

        headers = {"Content-Type": "text/plain; version=0.0.4; charset=utf-8"}
        return web.Response(body=render_metrics(current(), stats), headers=headers)

    app = web.Application()
    handlers = {"/": page, "/status": status, "/history": history, "/metrics": metrics}
    app.add_routes([web.get(path, handler) for path, handler in handlers.items()])
    runner = web.AppRunner(app, access_log=None, logger=server_log(), shutdown_timeout=0.1)
    await runner.setup()
    for listening in listening_sockets("STATUS_PORT", settings.status_host, settings.status_port):
        await web.SockSite(runner, listening).start()
    return runner
