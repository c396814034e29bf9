import asyncio

from aiohttp import web

from tests.support.stand_in_engines.base import JOB_S, Engine, refusal, require, send_events

_CHUNKS = 4
# A route, and the fields that it cannot do without.
_JSON_ROUTES = {
    "/v1/embeddings": ("input",),
    "/v1/rerank": ("query", "documents"),
    "/v1/score": ("text_1", "text_2"),
    "/v1/chat/completions/batch": ("messages",),
    "/v1/audio/speech": ("input",),
    "/v1/audio/speech/batch": ("items",),
    "/v1/audio/generate": ("input",),
    "/v1/images/generations": ("prompt",),
    "/v1/images/edits": ("prompt", "image"),
    "/api/generate": ("prompt",),
    "/api/chat": ("messages",),
    "/api/embed": ("input",),
}
_FORM_ROUTES = {
    "/v1/audio/transcriptions": ("file",),
    "/v1/audio/translations": ("file",),
    "/v1/images/edits": ("prompt",),
    "/v1/videos/sync": ("prompt",),
}


class OpenAIEngine(Engine):
    always_required = ()
    other_routes = ()
    form_routes = _FORM_ROUTES

    def routes(self):
        return [
            *super().routes(),
            web.get("/v1/models", self._models),
            web.post("/v1/completions", self._generate),
            web.post("/v1/chat/completions", self._generate),
            *(
                web.post(path, self._form if path in self.form_routes else self._json)
                for path in self.other_routes
            ),
        ]

    async def _models(self, _):
        return web.json_response({"object": "list", "data": [{"id": "stand-in"}]})

    async def _generate(self, request):
        is_chat = "chat" in request.path
        text_field = "messages" if is_chat else "prompt"
        payload = await self.accept(request, text_field, *self.always_required)
        usage = {"prompt_tokens": 1, "completion_tokens": payload.get("max_tokens", 16)}
        message = {"role": "assistant", "content": "word "}
        choice = {"delta" if payload.get("stream") else "message": message}
        choices = [{"index": 0, **(choice if is_chat else {"text": "word "})}]
        if not payload.get("stream"):
            return web.json_response({"choices": choices, "usage": usage})
        events = [{"choices": choices}] * _CHUNKS
        if payload.get("stream_options", {}).get("include_usage"):
            events.append({"choices": [], "usage": usage})
        return await send_events(request, [*events, "[DONE]"])

    async def _json(self, request):
        await self.accept(request, *_JSON_ROUTES[request.path], *self.always_required)
        return web.json_response({"object": "list", "data": [{"index": 0, "embedding": [0.5]}]})

    async def _form(self, request):
        if request.content_type != "multipart/form-data":
            raise refusal("expected multipart/form-data", web.HTTPUnsupportedMediaType)
        form = {}
        for name, value in (await request.post()).items():
            if isinstance(value, web.FileField):
                with value.file:
                    value = (value.filename, value.content_type, value.file.read())
            form.setdefault(name, []).append(value)
        self.received.append((request.path, form))
        require(form, "model", *_FORM_ROUTES[request.path])
        await asyncio.sleep(JOB_S)
        return web.json_response({"text": "word"})


class Vllm(OpenAIEngine):
    ready_line = "INFO:     Application startup complete."
    other_routes = tuple(path for path in _JSON_ROUTES | _FORM_ROUTES if path.startswith("/v1/"))
    metrics = tuple(
        f'vllm:{name}{{engine="0",model_name="stand-in"}}'
        for name in (
            "num_requests_waiting",
            "num_requests_running",
            "kv_cache_usage_perc",
            "generation_tokens_total",
        )
    )

    async def accept(self, request, *required):
        payload = await super().accept(request, *required)
        if payload.get("model") not in (None, "stand-in", "tiny"):
            raise refusal(f"The model `{payload['model']}` does not exist.", web.HTTPNotFound)
        return payload


class Sglang(OpenAIEngine):
    ready_line = "[2026-01-01 00:00:00] The server is fired up and ready to roll!"
    other_routes = ("/v1/embeddings", "/v1/rerank")
    metrics = tuple(
        f'sglang:{name}{{model_name="stand-in",tp_rank="0"}}'
        for name in ("num_queue_reqs", "num_running_reqs", "token_usage", "realtime_tokens_total")
    )


class Llama(OpenAIEngine):
    ready_line = "0.00.412.402 I srv          main: model loaded"
    other_routes = ("/v1/embeddings", "/v1/rerank", "/v1/audio/transcriptions")
    metrics = tuple(
        f"llamacpp:{name}"
        for name in ("requests_deferred", "requests_processing", "n_decode_total")
    )


class Trtllm(OpenAIEngine):
    ready_line = Vllm.ready_line
    always_required = ("model",)
    metrics_route = "/prometheus/metrics"
    metrics = tuple(
        f'trtllm_{name}{{engine_type="pytorch",model_name="stand-in"}}'
        for name in (
            "num_requests_waiting",
            "num_requests_running",
            "kv_cache_utilization",
            "generation_tokens_total",
        )
    )


class Ollama(OpenAIEngine):
    ready_line = "Model pull complete: stand-in"
    always_required = ("model",)
    other_routes = (
        "/v1/embeddings",
        "/api/generate",
        "/api/chat",
        "/api/embed",
        "/v1/images/edits",
    )
    form_routes = ()

    def __init__(self):
        super().__init__()
        self.pulled = []
        self.listings = 0

    def routes(self):
        served = [route for route in super().routes() if route.path != "/health"]
        return [*served, web.get("/", self.health), web.get("/api/tags", self._tags)]

    async def _tags(self, _):
        self.listings += 1
        return web.json_response({"models": [{"name": name} for name in self.pulled]})
