"""Calling a server that may be down, slow or wrong."""

import asyncio

import aiohttp


async def read_at_most(reply: aiohttp.ClientResponse, limit_bytes: int) -> bytes:
    try:
        return await reply.content.readexactly(limit_bytes)
    except asyncio.IncompleteReadError as whole_body:
        return whole_body.partial


def describe_failure(error: BaseException) -> str:
    """A few words, and none of the bytes that the other side sent."""
    if isinstance(error, asyncio.TimeoutError):
        return "no answer in time"
    if isinstance(error, aiohttp.ClientResponseError):
        return f"status {error.status}" if error.__cause__ is None else "the answer is not HTTP"
    if isinstance(error, aiohttp.ClientConnectorError):
        return str(error)
    return "the connection broke"
