"""Polling with a deadline, and ports to listen on."""

import asyncio
import inspect
import itertools
import os
import socket
import time

HOST = "127.0.0.1"
# Below the kernel's range for outgoing connections. A port is not bound until some time after it
# was found free, so each of pytest's processes draws from a range of its own.
_PROCESS = int(os.environ.get("PYTEST_XDIST_WORKER", "gw-1").removeprefix("gw")) + 1
_FIRST_PORT = 10_000 + 2000 * (_PROCESS % 6)
_ports = itertools.cycle(range(_FIRST_PORT, _FIRST_PORT + 2000, 2))
for _ in range(os.getpid() * 373 % 1000):  # and a second run begins elsewhere in it
    next(_ports)


async def until(condition, seconds=30.0, what=None):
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
        await asyncio.sleep(0.025)


def free_port():
    """A free port whose successor is free too, for WORKER_HTTP_PORT."""
    for port in _ports:
        try:
            with socket.create_server((HOST, port)), socket.create_server((HOST, port + 1)):
                return port
        except OSError:
            continue
    raise AssertionError("unreachable")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0
