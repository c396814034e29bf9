"""A stand-in for an OpenAI-style engine, with vLLM's health route and metric names.

A payload steers its own reply: `"hold": NAME` keeps it open until `engine.release(NAME)`, and
`"handler": NAME` hands it to `engine.handlers[NAME](request)`.
"""

import asyncio
import collections
import json
from dataclasses import dataclass

from aiohttp import web

from tests.support.server import StandInServer

READY_LINE = "INFO:     Application startup complete."
# A prompt this short only labels a request. It counts no token, so workloads are whole numbers.
_LABEL_CHARS = 16


@dataclass
class Call:
    path: str
    headers: dict
    body: bytes
    payload: dict
    client_port: int
    abandoned: bool = False


def sse(event):
    return f"data: {json.dumps(event)}\n\n".encode()


async def start_stream(request):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    return response


class StandInEngine(StandInServer):
    """Runs `slots` requests at once, each at `token_s` seconds a token."""

    def __init__(self, slots=100_000, token_s=0.0, key=None):
        super().__init__()
        self.token_s = token_s
        self.key = key
        self.healthy = True
        self.lacks = set()  # paths that get 404
        self.model = "stand-in"
        self.version = "1.0"
        self.calls = []
        self.handlers = {}
        self.gauges = {}  # replaces or adds to what /metrics would say
        self.open = self.running = self.most_open = self.tokens = self.probes = 0
        self._slots = asyncio.Semaphore(slots)
        self._holds = collections.defaultdict(asyncio.Event)

    def routes(self):
        return [
            web.get("/health", self._health),
            web.get("/metrics", self._metrics),
            web.get("/v1/models", self._models),
            web.get("/version", self._version),
            web.post("/{path:.*}", self._post),
        ]

    def release(self, name):
        self._holds[name].set()

    def prompts(self):
        return [call.payload.get("prompt") for call in self.calls]

    def _check_key(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            raise web.HTTPUnauthorized

    async def _health(self, _):
        self.probes += 1
        return web.Response(status=200 if self.healthy else 503)

    async def _version(self, _):
        return web.json_response({"version": self.version})

    async def _models(self, request):
        self._check_key(request)
        return web.json_response({"object": "list", "data": [{"id": self.model}]})

    async def _metrics(self, request):
        self._check_key(request)
        gauges = {
            "vllm:num_requests_waiting": self.open - self.running,
            "vllm:num_requests_running": self.running,
            "vllm:kv_cache_usage_perc": 0,
            "vllm:generation_tokens_total": self.tokens,
        } | self.gauges
        lines = [f'{name}{{model_name="stand-in"}} {value}\n' for name, value in gauges.items()]
        return web.Response(text="".join(lines))

    async def _post(self, request):
        self._check_key(request)
        if request.path in self.lacks:
            raise web.HTTPNotFound
        port = request.transport.get_extra_info("peername")[1]
        body = await request.read()
        payload = json.loads(body) if body and request.content_type == "application/json" else {}
        call = Call(request.path_qs, request.headers.copy(), body, payload, port)
        self.calls.append(call)
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        try:
            if "handler" in payload:
                return await self.handlers[payload["handler"]](request)
            return await self._generate(request, payload)
        except (asyncio.CancelledError, ConnectionError):
            call.abandoned = True
            raise
        finally:
            self.open -= 1

    async def _generate(self, request, payload):
        tokens = payload.get("max_tokens")
        tokens = tokens if type(tokens) is int and 0 < tokens < 10**6 else 16
        prompt = payload.get("prompt") or payload.get("messages") or payload.get("input")
        read = int(len(str(prompt)) > _LABEL_CHARS)
        usage = {"prompt_tokens": read, "completion_tokens": tokens, "total_tokens": read + tokens}
        choice = {"index": 0, "text": "word ", "delta": {"content": "word "}}
        stream = await start_stream(request) if payload.get("stream") else None
        async with self._slots:
            self.running += 1
            try:
                clock = asyncio.get_running_loop().time
                began, pieces = clock(), min(tokens, 4)
                for piece in range(1, pieces + 1):
                    await asyncio.sleep(began + tokens * self.token_s * piece / pieces - clock())
                    if stream is not None:
                        await stream.write(sse({"choices": [choice]}))
                    if "hold" in payload:
                        await self._holds[payload["hold"]].wait()
                self.tokens += tokens
            finally:
                self.running -= 1
        if stream is None:
            whole = {"index": 0, "text": "word", "message": {"content": "word"}}
            return web.json_response({"choices": [whole], "usage": usage})
        await stream.write_eof(sse({"choices": [], "usage": usage}) + b"data: [DONE]\n\n")
        return stream
