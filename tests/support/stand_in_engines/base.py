import asyncio
import json

from aiohttp import web

from tests.support.server import StandInServer

JOB_S = 0.01


def refusal(message, kind=web.HTTPBadRequest):
    return kind(text=json.dumps({"error": message}), content_type="application/json")


def require(payload, *fields):
    if missing := [field for field in fields if not payload.get(field)]:
        raise refusal(f"field required: {', '.join(missing)}")


async def send_events(request, events):
    stream = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await stream.prepare(request)
    for event in events:
        data = event if isinstance(event, str) else json.dumps(event)
        await stream.write(f"data: {data}\n\n".encode())
    return stream


class Engine(StandInServer):
    ready_line = ""
    metrics_route = "/metrics"
    metrics = ()  # waiting, running, and so on; they read 7, 8, 9 and 10

    def __init__(self):
        super().__init__()
        self.received = []  # (path, payload or form)

    async def accept(self, request, *required):
        payload = await request.json()
        self.received.append((request.path, payload))
        require(payload, *required)
        await asyncio.sleep(JOB_S)
        return payload

    def routes(self):
        return [web.get("/health", self.health), web.get(self.metrics_route, self.metrics_page)]

    async def health(self, _):
        return web.json_response({"status": "ok"})

    async def metrics_page(self, _):
        if not self.metrics:
            raise web.HTTPNotFound
        return web.Response(text="".join(f"{name} {n}\n" for n, name in enumerate(self.metrics, 7)))
