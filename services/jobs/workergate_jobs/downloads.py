"""A stored result goes to its client piece by piece. One that breaks off never looks whole."""

import contextlib

from aiohttp import web

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate_jobs.files import JobFiles
from workergate_jobs.records import Job, StoredReply


async def send_result(
    files: JobFiles, job: Job, reply: StoredReply, request: web.BaseRequest
) -> tuple[web.StreamResponse, bool]:
    """Return the response, and whether all of it was sent. It may raise FileNotFoundError."""
    async with contextlib.aclosing(files.read_result(job)) as pieces:
        piece: bytes | None = await anext(pieces, b"")
        response, sent = web.StreamResponse(status=reply.status, headers=reply.headers), 0
        response.content_length = reply.size
        with contextlib.suppress(*REDIS_ERRORS):
            await response.prepare(request)
            while piece is not None:
                await response.write(piece)
                sent, piece = sent + len(piece), await anext(pieces, None)
    if sent != reply.size and request.transport:
        request.transport.abort()
    return response, sent == reply.size
