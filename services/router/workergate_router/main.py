"""The router service: a control plane and an OpenAI gateway for the workers of one host."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator

from aiohttp import web
from aiohttp.typedefs import Handler

from workergate.runtime.http_server import server_log
from workergate.runtime.service import stop_requested
from workergate.runtime.sockets import listening_sockets
from workergate.settings import Settings, http_url
from workergate.settings.keys import router_api_key
from workergate_router.control_plane.routes import ControlPlane
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.control_plane.trust import Trust
from workergate_router.fleet import Fleet
from workergate_router.gateway.routes import Gateway, worker_session
from workergate_router.identity import router_master_token
from workergate_router.inbound import RefusalError

log = logging.getLogger(__name__)


async def serve(settings: Settings) -> None:
    stop = stop_requested()
    async with listening(settings, stop):
        log.info("listening on %s", http_url(settings.router_host, settings.router_port))
        await stop.wait()


@contextlib.asynccontextmanager
async def listening(settings: Settings, stopping: asyncio.Event) -> AsyncIterator[None]:
    """Leaving the block waits for open replies, up to DRAIN_SECONDS."""
    api_key, master_token = router_api_key(settings), router_master_token(settings)
    fleet, office = Fleet(), TicketIssuer(settings.state_dir)
    trust = Trust(settings.state_dir, master_token, fleet)
    async with worker_session(settings) as session:
        app = web.Application(middlewares=[_refusals])
        for route in ControlPlane(fleet, office, api_key, master_token).routes() + trust.routes():
            # Vast's paths end in a slash, which people leave out.
            for path in {route.path, route.path.rstrip("/")}:
                app.router.add_route(route.method, path, route.handler)
        app.add_routes(Gateway(settings, api_key, fleet, office, trust, session, stopping).routes())
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            keepalive_timeout=settings.idle_seconds,
            shutdown_timeout=settings.drain_seconds,
            access_log=None,
            logger=server_log(),
        )
        await runner.setup()
        try:
            await _bind(runner, settings)
            yield
        finally:
            await runner.cleanup()


async def _bind(runner: web.AppRunner, settings: Settings) -> None:
    for listening in listening_sockets("ROUTER_PORT", settings.router_host, settings.router_port):
        await web.SockSite(runner, listening, backlog=settings.max_connections).start()


@web.middleware
async def _refusals(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RefusalError as refusal:
        return refusal.reply(request.path)
    except web.HTTPMethodNotAllowed as error:
        allowed = ", ".join(sorted(error.allowed_methods))
        advice = f"use {allowed}, not {request.method}"
        return RefusalError(405, advice, {"Allow": allowed}).reply(request.path)
    except web.HTTPNotFound:
        advice = "Vast's clients call /route/, and OpenAI's need a base URL that ends in /v1"
        return RefusalError(404, f"no route {request.path:.100}; {advice}").reply(request.path)
