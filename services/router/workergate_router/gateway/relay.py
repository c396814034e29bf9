"""Passing a worker's reply on to an OpenAI client, whole or visibly broken."""

import asyncio

import aiohttp
from aiohttp import web

from workergate.runtime.http_client import read_at_most
from workergate.runtime.reply_headers import describes_the_body, end_to_end
from workergate_router.gateway.error_text import error_text
from workergate_router.inbound import RefusalError

# OpenAI's clients repeat a request that ends in 5xx unless they are told not to.
DO_NOT_REPEAT = {"X-Should-Retry": "false"}

_SMALL_BYTES = 65_536  # no more than a transport takes without making its writer wait


async def relay(
    request: web.Request, reply: aiohttp.ClientResponse, send_s: float
) -> web.StreamResponse:
    """Raises aiohttp.ClientError if the reply breaks before any of it was passed on."""
    headers = end_to_end(reply.headers.items(), reply.headers.get("Connection", ""))
    length = reply.content_length
    if reply.content.is_eof() or (length is not None and length <= _SMALL_BYTES):
        return web.Response(status=reply.status, headers=headers, body=await reply.read())
    response = web.StreamResponse(status=reply.status, headers=headers)
    response.content_length = length
    if (transport := request.transport) is None:
        return response
    try:
        await response.prepare(request)
        while chunk := await reply.content.readany():
            if transport.get_write_buffer_size() + len(chunk) < _SMALL_BYTES:
                await response.write(chunk)
                continue
            not_reading = asyncio.get_running_loop().call_later(send_s, transport.abort)
            try:
                await response.write(chunk)
            finally:
                not_reading.cancel()
    except (aiohttp.ClientError, ConnectionError):
        transport.close()  # without the closing chunk, so that the client sees the cut
    return response


async def error_reply(request: web.Request, reply: aiohttp.ClientResponse) -> web.Response:
    """The worker's error in OpenAI's shape. An engine's that has it already is left as it is."""
    body = await read_at_most(reply, _SMALL_BYTES)
    passed = end_to_end(reply.headers.items(), reply.headers.get("Connection", ""))
    headers = {name: value for name, value in passed if not describes_the_body(name)}
    if reply.status >= 500 and reply.status != 503:
        headers |= DO_NOT_REPEAT
    message, well_shaped = error_text(body)
    if reply.status == 401:
        # The caller's own key was right, and a 401 would say otherwise.
        message = f"the worker refused the router's ticket, or the engine its key: {message}"
        return RefusalError(502, message).reply(request.path)
    if well_shaped:
        return web.Response(
            status=reply.status, headers=headers, body=body, content_type="application/json"
        )
    return RefusalError(reply.status, message, headers).reply(request.path)
