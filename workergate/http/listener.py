"""This module accepts client connections, and applies their limits and back-pressure.

One sweep checks every connection's deadline, which is cheaper than a timer for each request.
"""

import asyncio
import contextlib
import logging
import math
import socket
import ssl
import struct
import time
from collections.abc import Awaitable, Callable
from typing import Any, NoReturn, cast

from aiohttp import web

from workergate.http.errors import HttpError
from workergate.http.write_batch import write_batch_of
from workergate.runtime.http_server import is_bad_http
from workergate.runtime.logs import LogLimiter
from workergate.runtime.sockets import listening_sockets, raise_descriptor_limit
from workergate.settings import HttpLimits

log = logging.getLogger(__name__)

RequestHandler = Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]

_SWEEP_S = 0.5
_ACCEPTS_AT_ONCE = 64
_PAUSE_WITHOUT_DESCRIPTORS_S = 0.1
# Connections over the limit stay open just long enough to get an error reply.
_OVER_LIMIT_CONNECTIONS = 128
_OVER_LIMIT_S = 2
_OTHER_DESCRIPTORS = 64


class ClientConnection(web.RequestHandler):
    """This is aiohttp's connection, with a deadline for each phase and with back-pressure."""

    # aiohttp drops its own reference to the transport before the last bytes have been sent.
    socket_transport: asyncio.Transport

    def __init__(self, server: web.Server, listeners: "Listeners", is_over_limit: bool) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]  # None is how it is switched off
            auto_decompress=False,
            keepalive_timeout=listeners.limits.idle_seconds,
        )
        self.deadline = math.inf
        self.is_over_limit = is_over_limit
        self.first_request_s = _OVER_LIMIT_S if is_over_limit else listeners.limits.header_seconds
        self.aborted_by_us = False
        # The proxy sets this, so that forgeries from the same address do not block this connection.
        self.last_signature_was_valid = False
        self.is_write_blocked = False
        self.writes = write_batch_of(asyncio.get_running_loop())
        # This is the upstream connection, which is paused while the client is not reading.
        self.source: asyncio.ReadTransport | None = None
        self._listeners = listeners
        self._limits = listeners.limits
        self._idle = self._is_unframed = False
        self._unsent = 0

    def begin_request(self) -> None:
        self._idle = False
        if not self.is_write_blocked and not self.is_over_limit:
            self.deadline = math.inf

    def end_request(self) -> None:
        self._idle = True
        if not self.is_write_blocked and not self.is_over_limit:
            self.deadline = time.monotonic() + self._limits.idle_seconds

    def abort(self) -> None:
        self.aborted_by_us = True
        self._abort()

    def close_or_abort(self) -> None:
        """Close an idle connection once its last bytes are sent, and abort a busy one."""
        if self._idle:
            self.socket_transport.close()
        else:
            self.abort()

    def reset_on_close(self, wanted: bool) -> None:
        """Choose whether closing the socket sends a TCP reset.

        A reply without a length or chunks needs one when it breaks, because a plain close would
        look like its end.
        """
        self._is_unframed = True
        if self in self._listeners.connections:
            with contextlib.suppress(OSError, AttributeError):  # it has just been closed
                raw = self.socket_transport.get_extra_info("socket")
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", wanted, 0))

    def check_deadline(self, now: float) -> None:
        if self.is_write_blocked:
            unsent = self.socket_transport.get_write_buffer_size()
            if unsent < self._unsent:
                self.deadline = now + self._limits.send_seconds
            self._unsent = unsent
        if now > self.deadline:
            self._abort()

    def _abort(self) -> None:
        if self._is_unframed:  # the reply's last bytes may not have left yet
            self.reset_on_close(True)
        self.socket_transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.socket_transport = cast(asyncio.Transport, transport)
        self._listeners.connections.add(self)
        self.deadline = time.monotonic() + self.first_request_s

    def data_received(self, data: bytes) -> None:
        if self._idle and data and not self.is_over_limit:
            self._idle = False
            self.deadline = time.monotonic() + self._limits.header_seconds
        super().data_received(data)

    def pause_writing(self) -> None:
        super().pause_writing()
        self.is_write_blocked = True
        self.deadline = time.monotonic() + self._limits.send_seconds
        if self.source is not None and not self.source.is_closing():
            self.source.pause_reading()

    def resume_writing(self) -> None:
        super().resume_writing()
        self.is_write_blocked = False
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
            self._listeners.log_limiter.warn("not_http", "answered 400: the request is not HTTP")
        # aiohttp raises a body's HttpError again when it discards the rest of that body.
        elif not isinstance(kw.get("exc_info"), HttpError):
            super().log_exception(*args, **kw)


class Listeners:
    """This runs its own accept loop, so that a connection counts before its TLS handshake."""

    def __init__(self, limits: HttpLimits) -> None:
        self.limits = limits
        self.connections: set[ClientConnection] = set()  # these have finished their handshake
        self.log_limiter = LogLimiter(log)
        self._loop = asyncio.get_running_loop()
        self._max_connections = _connections_allowed(limits.max_connections)
        self._accepted: set[ClientConnection] = set()
        self._over_limit = 0
        self._handshakes: set[asyncio.Task[None]] = set()
        self._sockets: list[socket.socket] = []

    def listen(
        self,
        variable: str,
        host: str,
        port: int,
        handler: RequestHandler,
        tls: Callable[[], ssl.SSLContext] | None = None,
    ) -> None:
        """Start to listen. `variable` names the port's setting, for error messages."""
        for listening in listening_sockets(variable, host, port):
            self.listen_on(listening, handler, tls)

    def listen_on(
        self,
        listening: socket.socket,
        handler: RequestHandler,
        tls: Callable[[], ssl.SSLContext] | None = None,
    ) -> None:
        self._sockets.append(listening)
        # With this, aiohttp cancels a handler's task when its client leaves.
        self._watch(listening, web.Server(handler, handler_cancellation=True), tls)

    def _watch(self, listening: socket.socket, *serving: Any) -> None:
        if listening in self._sockets:
            self._loop.add_reader(listening.fileno(), self._accept, listening, *serving)

    def _accept(
        self, listening: socket.socket, server: web.Server, tls: Callable[[], ssl.SSLContext] | None
    ) -> None:
        for _ in range(_ACCEPTS_AT_ONCE):
            try:
                client, _ = listening.accept()
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                self.log_limiter.warn("accept", f"cannot accept connections: {error.strerror}")
                self._loop.remove_reader(listening.fileno())
                pause_s = _PAUSE_WITHOUT_DESCRIPTORS_S
                self._loop.call_later(pause_s, self._watch, listening, server, tls)
                return
            is_over_limit = len(self._accepted) - self._over_limit >= self._max_connections
            if is_over_limit and self._over_limit >= _OVER_LIMIT_CONNECTIONS:
                client.close()
                continue
            connection = ClientConnection(server, self, is_over_limit)
            self._accepted.add(connection)
            self._over_limit += is_over_limit
            task = self._loop.create_task(self._open(client, connection, tls() if tls else None))
            self._handshakes.add(task)
            task.add_done_callback(self._handshakes.discard)

    async def _open(
        self, client: socket.socket, connection: ClientConnection, tls: ssl.SSLContext | None
    ) -> None:
        try:
            await self._loop.connect_accepted_socket(
                lambda: connection,
                client,
                ssl=tls,
                ssl_handshake_timeout=connection.first_request_s if tls else None,
            )
        except OSError:
            self.remove(connection)
            with contextlib.suppress(OSError):
                client.close()

    def remove(self, connection: ClientConnection) -> None:
        self.connections.discard(connection)
        if connection in self._accepted:
            self._accepted.remove(connection)
            self._over_limit -= connection.is_over_limit

    async def enforce_deadlines(self) -> NoReturn:
        while True:
            await asyncio.sleep(_SWEEP_S)
            now = time.monotonic()
            for connection in list(self.connections):
                connection.check_deadline(now)

    def stop_listening(self) -> None:
        while self._sockets:
            listening = self._sockets.pop()
            self._loop.remove_reader(listening.fileno())
            listening.close()


def _connections_allowed(wanted: int) -> int:
    descriptors = raise_descriptor_limit()
    # Each client may need a second descriptor, to pass its request on.
    possible = max((descriptors - _OVER_LIMIT_CONNECTIONS - _OTHER_DESCRIPTORS) // 2, 1)
    if possible < wanted:
        log.warning("the descriptor limit of %d allows only %d connections", descriptors, possible)
    return min(wanted, possible)
