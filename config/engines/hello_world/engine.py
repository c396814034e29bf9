"""This toy model server answers with the prompt's words in reverse, one each millisecond."""

import argparse
import asyncio

from aiohttp import web


async def words(request):
    payload = await request.json()
    for word in payload["prompt"].split()[::-1][: payload["max_response_tokens"]]:
        await asyncio.sleep(0.001)
        yield word


async def generate(request):
    return web.json_response({"text": " ".join([word async for word in words(request)])})


async def generate_stream(request):
    reply = web.StreamResponse(headers={"Content-Type": "text/plain; charset=utf-8"})
    await reply.prepare(request)
    async for word in words(request):
        await reply.write(f"{word}\n".encode())
    return reply


async def healthcheck(request):
    return web.Response(text="ok")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--host", default="127.0.0.1")
parser.add_argument("--port", type=int, default=5001)
app = web.Application()
app.router.add_post("/generate", generate)
app.router.add_post("/generate_stream", generate_stream)
app.router.add_get("/healthcheck", healthcheck)
web.run_app(
    app, **vars(parser.parse_args()), print=lambda _: print("infer server has started", flush=True)
)
