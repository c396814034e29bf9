from aiohttp import web

from tests.support.stand_in_engines.base import send_events
from tests.support.stand_in_engines.openai import OpenAIEngine


class Tgi(OpenAIEngine):
    ready_line = '{"level":"INFO","message":"Connected","target":"text_generation_router::server"}'
    metrics = (
        "tgi_queue_size",
        "tgi_batch_current_size",
        'tgi_batch_inference_count{method="decode"}',
    )

    def routes(self):
        own = [web.post(path, self._own) for path in ("/generate", "/generate_stream")]
        return [*super().routes(), *own]

    async def _own(self, request):
        parameters = (await self.accept(request, "inputs")).get("parameters", {})
        result = {"generated_text": "word"}
        if parameters.get("details"):
            result["details"] = {"generated_tokens": parameters.get("max_new_tokens", 100)}
        if request.path == "/generate":
            return web.json_response(result)
        token = {"token": {"id": 1, "text": "word"}, "generated_text": None, "details": None}
        return await send_events(request, [token, token | result])
