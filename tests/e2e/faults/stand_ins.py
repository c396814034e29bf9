"""The stand-in engine and control plane as containers, with routes for a test to steer them."""

import asyncio
import sys

from aiohttp import web

from tests.support.control_plane import StandInControlPlane, make_ticket
from tests.support.engine import READY_LINE, StandInEngine
from tests.support.server import StandInServer

EVERYWHERE = "0.0.0.0"


class Engine(StandInEngine):
    def routes(self):
        async def release(request):
            self.release(request.match_info["name"])
            return web.json_response({})

        async def state(_):
            return web.json_response({"open": self.open, "prompts": self.prompts()})

        return [web.post("/release/{name}", release), web.get("/state", state), *super().routes()]


class Records(StandInServer):
    def __init__(self, control_plane):
        super().__init__()
        self._plane = control_plane

    def routes(self):
        plane = self._plane

        async def records(request):
            return web.json_response(
                {name: getattr(plane, name)[int(had) :] for name, had in request.query.items()}
            )

        async def ticket(request):
            return web.json_response(make_ticket(request.query["url"], 0))

        async def switch(request):
            await plane.stop()
            if request.match_info["state"] == "up":
                await plane.start(EVERYWHERE)
            return web.json_response({})

        return [
            web.get("/records", records),
            web.get("/ticket", ticket),
            web.post("/{state:up|down}", switch),
        ]


async def main(role):
    if role == "engine":
        servers = {18000: Engine(slots=16, token_s=0.01)}
    else:
        plane = StandInControlPlane()
        servers = {8000: plane, 8001: Records(plane)}
    for port, server in servers.items():
        server.port = port
        await server.start(EVERYWHERE)
    print(READY_LINE, flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1]))
