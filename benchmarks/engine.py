"""A stand-in engine that writes and counts its answer token by token, in vLLM's shapes."""

import asyncio
import contextlib

from aiohttp import web

from tests.support.engine import StandInEngine, sse, start_stream

TOKEN = " word"
_HEAD = {"id": "cmpl-1", "object": "text_completion", "created": 1, "model": "stand-in"}
_PROMPT_TOKENS = "vllm:prompt_tokens_total"


def _completion(text, finish_reason=None):
    return _HEAD | {"choices": [{"index": 0, "text": text, "finish_reason": finish_reason}]}


# LiteLLM ends a stream that repeats one chunk.
_CHUNKS = sse(_completion(TOKEN)), sse(_completion(f"{TOKEN}s"))
_LAST_CHUNK = sse(_completion(TOKEN, "length"))


class WritingEngine(StandInEngine):
    async def _generate(self, request, payload):
        self.calls.clear()
        read, written = len(payload["prompt"].split()), payload["max_tokens"]
        usage = {"prompt_tokens": read, "completion_tokens": written}
        usage["total_tokens"] = read + written
        stream = await start_stream(request) if payload.get("stream") else None
        async with self._slot():
            self.gauges[_PROMPT_TOKENS] = self.gauges.get(_PROMPT_TOKENS, 0) + read
            clock = asyncio.get_running_loop().time
            began = clock()
            for number in range(1, written + 1):
                await asyncio.sleep(began + number * self.token_s - clock())
                self.tokens += 1
                if stream is not None:
                    await stream.write(_CHUNKS[number % 2] if number < written else _LAST_CHUNK)
        if stream is None:
            return web.json_response(_completion(TOKEN * written, "length") | {"usage": usage})
        if payload.get("stream_options", {}).get("include_usage"):
            await stream.write(sse(_HEAD | {"choices": [], "usage": usage}))
        await stream.write_eof(b"data: [DONE]\n\n")
        return stream

    @contextlib.asynccontextmanager
    async def _slot(self):
        async with self._slots:
            self.running += 1
            try:
                yield
            finally:
                self.running -= 1
