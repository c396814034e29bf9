"""Client connections: how many there may be, how long each may dawdle, and back-pressure.

One sweep checks every connection's deadline, which is cheaper than a timer for each request.
"""

import asyncio
import logging
import math
import resource
import socket
import ssl
import struct
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, cast

from aiohttp import web

from workergate.errors import cannot_listen
from workergate.http_server import is_bad_http
from workergate.logs import Throttle
from workergate.settings import Settings
from workergate_proxy.refusals import Refusal

log = logging.getLogger(__name__)

Handler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_SWEEP_S = 0.5
# Connections past the limit stay just long enough to be told so.
_SURPLUS_CONNECTIONS = 128
_SURPLUS_S = 2
_OTHER_DESCRIPTORS = 64


class ClientConnection(web.RequestHandler):
    socket_transport: asyncio.Transport  # aiohttp forgets its own before the last bytes have left

    def __init__(self, server: web.Server, listeners: "Listeners") -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # None is how it is switched off
            auto_decompress=False,
            keepalive_timeout=listeners.settings.idle_seconds,
        )
        self.deadline = math.inf
        self.request_idx: int | None = None  # of the request being served, for the log
        self.surplus = False
        self.cut_by_us = False
        self.blocked = False
        self.source: asyncio.Transport | None = None  # paused while this client is not reading
        self._listeners = listeners
        self._settings = listeners.settings
        self._idle = False
        self._unsent = 0

    def begin_request(self) -> None:
        self._idle = False
        if not self.blocked and not self.surplus:
            self.deadline = math.inf

    def end_request(self) -> None:
        self._idle, self.request_idx = True, None
        if not self.blocked and not self.surplus:
            self.deadline = time.monotonic() + self._settings.idle_seconds

    def cut(self) -> None:
        self.cut_by_us = True
        self.socket_transport.abort()

    def finish_or_cut(self) -> None:
        """An idle connection still gets the last bytes of its reply."""
        if self._idle:
            self.socket_transport.close()
        else:
            self.cut()

    def reset_on_close(self) -> None:
        """For a reply that has no framing, where a plain close would look like its end."""
        if not self.socket_transport.is_closing():
            raw = self.socket_transport.get_extra_info("socket")
            raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    def check_deadline(self, now: float) -> None:
        if self.blocked:
            unsent = self.socket_transport.get_write_buffer_size()
            if unsent < self._unsent:
                self.deadline = now + self._settings.send_seconds
            self._unsent = unsent
        if now > self.deadline:
            self.socket_transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.socket_transport = cast(asyncio.Transport, transport)
        self.surplus = self._listeners.add(self)
        allowed_s = _SURPLUS_S if self.surplus else self._settings.header_seconds
        self.deadline = time.monotonic() + allowed_s

    def data_received(self, data: bytes) -> None:
        if self._idle and data and not self.surplus:
            self._idle = False
            self.deadline = time.monotonic() + self._settings.header_seconds
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.blocked = True
        self.deadline = time.monotonic() + self._settings.send_seconds
        if self.source is not None and not self.source.is_closing():
            self.source.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.blocked = False
        (self.end_request if self._idle else self.begin_request)()
        self.resume_source()

    def resume_source(self) -> None:
        if self.source is not None and not self.source.is_closing():
            self.source.resume_reading()

    def connection_lost(self, exc: BaseException | None) -> None:
        self._listeners.remove(self)
        super().connection_lost(exc)

    def log_exception(self, *args: Any, **kw: Any) -> None:
        if is_bad_http(kw.get("exc_info")):
            self._listeners.throttle.warn("not_http", "answered 400: the request is not HTTP")
        elif not isinstance(kw.get("exc_info"), Refusal):  # met again while discarding its body
            super().log_exception(*args, **kw)


class Listeners:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.connections: set[ClientConnection] = set()
        self.throttle = Throttle(log)
        self._max_connections = _connections_allowed(settings.max_connections)
        self._surplus = 0
        self._servers: list[asyncio.Server] = []

    async def listen(
        self,
        variable: str,
        host: str,
        port: int,
        handler: Handler,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        server = web.Server(handler, handler_cancellation=True)
        try:
            listening = await asyncio.get_running_loop().create_server(
                lambda: ClientConnection(server, self),
                host,
                port,
                backlog=4096,
                ssl=tls,
                ssl_handshake_timeout=self.settings.header_seconds if tls else None,
            )
        except OSError as error:
            raise cannot_listen(variable, host, port, error) from None
        self._servers.append(listening)

    def add(self, connection: ClientConnection) -> bool:
        """True if it is past the limit."""
        surplus = len(self.connections) - self._surplus >= self._max_connections
        self.connections.add(connection)
        self._surplus += surplus
        if self._surplus > _SURPLUS_CONNECTIONS and surplus:
            connection.socket_transport.abort()
        return surplus

    def remove(self, connection: ClientConnection) -> None:
        if connection in self.connections:
            self.connections.remove(connection)
            self._surplus -= connection.surplus

    async def enforce_deadlines(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = time.monotonic()
            for connection in list(self.connections):
                connection.check_deadline(now)

    def stop_listening(self) -> None:
        for server in self._servers:
            server.close()


def _connections_allowed(wanted: int) -> int:
    _, descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (descriptors, descriptors))
    # Each client may need a second descriptor, for the engine.
    possible = max((descriptors - _SURPLUS_CONNECTIONS - _OTHER_DESCRIPTORS) // 2, 1)
    if possible < wanted:
        log.warning("the descriptor limit of %d allows only %d connections", descriptors, possible)
    return min(wanted, possible)
