"""These tests send a whole reply that `WriteBatch` holds, on a real socket and on uvloop."""

import asyncio
import contextlib
import socket
from unittest.mock import Mock

import uvloop

from tests.support.waiting import HOST
from workergate.http.context import RequestContext
from workergate.http.listener import Listeners
from workergate.settings import HttpLimits


def exchange(handle):
    """Run `handle(context, client)` for one request. Return what it raised, and what arrived."""

    async def run():
        loop, listeners = asyncio.get_running_loop(), Listeners(HttpLimits())
        ended = loop.create_future()

        async def handler(request):
            context = RequestContext(request)
            try:
                await handle(context, client)
                ended.set_result(None)
            except ConnectionError as error:
                ended.set_result(type(error))
            return context.response

        listening = socket.create_server((HOST, 0))
        listening.setblocking(False)
        listeners.listen_on(listening, handler)
        with socket.create_connection(listening.getsockname(), timeout=10) as client:
            client.sendall(b"GET / HTTP/1.1\r\nHost: a\r\nConnection: close\r\n\r\n")
            error, arrived = await asyncio.wait_for(ended, 10), b""
            with contextlib.suppress(ConnectionError):
                while piece := await asyncio.to_thread(client.recv, 1000):
                    arrived += piece
        listeners.stop_listening()
        return error, arrived

    return uvloop.run(run())


async def until_a_batch_is_open(context, after_its_flush=lambda: None):
    """Return in the turn of a flush, just before it. A later write resumes only a turn later."""
    loop = asyncio.get_running_loop()
    woken = loop.create_future()

    def write_to_another():
        woken.set_result(None)
        context.connection.writes.write(Mock(), ())
        loop.call_soon(after_its_flush)

    loop.call_soon(write_to_another)
    await woken


def test_a_reply_counts_as_sent_although_its_client_hangs_up_at_once():
    async def handle(context, client):
        await until_a_batch_is_open(context, lambda: client.shutdown(socket.SHUT_WR))
        await context.send_whole(200, [], b"whole")

    error, arrived = exchange(handle)

    assert (error, arrived[-5:]) == (None, b"whole")


def test_a_reply_whose_connection_is_cut_before_the_write_does_not_count_as_sent():
    async def handle(context, _):
        asyncio.get_running_loop().call_soon(context.disconnect)
        context.connection.writes.write(Mock(), ())
        await context.send_whole(200, [], b"whole")

    assert exchange(handle) == (ConnectionResetError, b"")
