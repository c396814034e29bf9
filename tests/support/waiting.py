"""Polling with a deadline, and ports to listen on."""

import asyncio
import inspect
import itertools
import os
import socket
import time

HOST = "127.0.0.1"
# Below the kernel's range for outgoing connections, and apart for each test process.
_ports = itertools.cycle(range(10_000, 22_000, 2))
for _ in range(os.getpid() * 373 % 6000):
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
