"""These tests write to real sockets, and read what has arrived without turning the event loop."""

import asyncio
import contextlib
import socket

import pytest

from workergate.http.write_batch import WriteBatch


@pytest.fixture
async def ends():
    """Yield three transports, and a function that returns what each one's peer has got."""
    loop, transports, peers = asyncio.get_running_loop(), [], []

    def read(peer):
        with contextlib.suppress(BlockingIOError):
            return peer.recv(100, socket.MSG_DONTWAIT)
        return b""

    with contextlib.ExitStack() as stack:
        for _ in range(3):
            own, peer = socket.socketpair()
            peers.append(stack.enter_context(peer))
            transport, _ = await loop.connect_accepted_socket(asyncio.Protocol, own)
            transports.append(stack.enter_context(contextlib.closing(transport)))
        yield transports, lambda: [read(peer) for peer in peers]
    await asyncio.sleep(0)


async def test_a_write_that_comes_alone_never_waits(ends):
    (transports, arrived), batch = ends, WriteBatch(asyncio.get_running_loop())
    for _ in range(2):
        assert batch.write(transports[0], (b"a", memoryview(b"b"))) is None
        assert arrived() == [b"ab", b"", b""]
        await asyncio.sleep(0)


async def test_a_turns_later_writes_are_made_before_their_task_runs_again(ends):
    (transports, arrived), batch = ends, WriteBatch(asyncio.get_running_loop())

    assert [bool(batch.write(each, (b"a",))) for each in transports] == [False, True, True]
    assert arrived() == [b"a", b"", b""]
    await asyncio.sleep(0)
    assert arrived() == [b"", b"a", b"a"]


async def test_a_transport_that_has_closed_meanwhile_gets_nothing_and_stops_no_other(ends):
    (transports, arrived), batch = ends, WriteBatch(asyncio.get_running_loop())
    _, *held = (batch.write(each, (b"a",)) for each in transports)

    transports[1].close()
    await asyncio.sleep(0)

    assert arrived() == [b"a", b"", b"a"]
    assert [write.is_made for write in held] == [False, True]
