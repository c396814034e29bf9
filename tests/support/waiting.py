"""Polling with a deadline, and ports to listen on."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import socket
import time

HOST = "127.0.0.1"
_PORT_BLOCK = 300
# Above the engines' default ports, and below the kernel's range for outgoing connections.
_TEST_PORTS = range(19_000, 32_400, _PORT_BLOCK)


async def until(condition, seconds=30.0, what=None, pause_s=0.025):
    """The first true value of `condition`, which may be async."""
    deadline = time.monotonic() + seconds
    while True:
        value = condition()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        if time.monotonic() > deadline:
            what = what or inspect.getsource(condition).strip()
            raise AssertionError(f"not within {seconds:g} s: {what}")
        await asyncio.sleep(pause_s)


@functools.cache
def _own_ports():
    """Claim a block of ports for this process, by a socket that lives as long as it does.

    A port is not bound until some time after it was found free, so no two processes may draw from
    the same block.
    """
    claim = socket.socket(socket.AF_UNIX)
    for first in reversed(_TEST_PORTS):
        with contextlib.suppress(OSError):
            claim.bind(f"\0workergate-test-ports-{first}")
            claim.detach()
            return itertools.cycle(range(first, first + _PORT_BLOCK, 2))
    raise AssertionError("other test runs have claimed every block of ports")


def free_port():
    """A free port whose successor is free too, for WORKER_HTTP_PORT."""
    for port in _own_ports():
        try:
            with socket.create_server((HOST, port)), socket.create_server((HOST, port + 1)):
                return port
        except OSError:
            continue
    raise AssertionError("unreachable")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
