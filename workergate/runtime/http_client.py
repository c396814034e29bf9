"""These helpers are for calling a server that may be down, slow or faulty."""

import asyncio

import aiohttp

from workergate.runtime.tls import router_context
from workergate.runtime.trust import RouterTrust


def control_plane_connector(trust: RouterTrust) -> aiohttp.TCPConnector:
    return aiohttp.TCPConnector(limit=0, ssl=router_context(trust) or True)


async def read_at_most(reply: aiohttp.ClientResponse, limit_bytes: int) -> bytes:
    try:
        return await reply.content.readexactly(limit_bytes)
    except asyncio.IncompleteReadError as whole_body:
        return whole_body.partial


def describe_failure(error: BaseException) -> str:
    """Describe a failed call in a few words, without quoting anything that the server sent."""
    if isinstance(error, asyncio.TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"status {error.status}" if error.__cause__ is None else "the answer is not HTTP"
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error)
    return "the connection broke"
