"""A loopback HTTP server for stand-ins, which a test can stop and start on the same port."""

from aiohttp import web

from tests.support.waiting import HOST, free_port


class StandInServer:
    def __init__(self):
        self.port = free_port()
        self.url = f"http://{HOST}:{self.port}"
        self._runner = None

    def routes(self):
        raise NotImplementedError

    async def start(self, host=HOST):
        app = web.Application(client_max_size=2**30)
        app.add_routes(self.routes())
        self._runner = web.AppRunner(
            app, handler_cancellation=True, shutdown_timeout=0.05, access_log=None
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, host, self.port, backlog=4096).start()

    async def stop_listening(self):
        for site in self._runner.sites:
            await site.stop()

    async def stop(self):
        if self._runner:
            runner, self._runner = self._runner, None
            await runner.cleanup()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *_):
        await self.stop()
