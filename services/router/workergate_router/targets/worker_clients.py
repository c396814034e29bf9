"""Each worker has a client that keeps its connections. One that does not answer is ejected."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

from workergate.http.upstream import (
    Body,
    UnreachableError,
    Upstream,
    UpstreamConnection,
    UpstreamError,
)
from workergate.settings import RouterSettings
from workergate_router.fleet.endpoint import RentedWorker
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker

log = logging.getLogger(__name__)

_WATCH_S = 0.5
_QUIET_S = 1
_PING_S = 2


class WorkerClient(Upstream):
    closes_unannounced = False
    connect_s = 5.0
    # The router decides which web pages may call it, whatever the engine allows.
    not_passed = Upstream.not_passed | {
        b"access-control-%b" % name
        for name in (b"allow-origin", b"allow-credentials", b"allow-headers", b"expose-headers")
    }

    def __init__(self, worker: Worker, tls: ssl.SSLContext | None) -> None:
        super().__init__(worker.inner_url, "", tls)
        self.name = f"worker {worker.id}"
        self.worker = worker
        self.address = worker.inner_url
        self.open: set[UpstreamConnection] = set()
        self.last_byte_at = time.monotonic()
        self.ping: asyncio.Task[None] | None = None
        self.silent_since: float | None = None


class Exchange:
    """An exchange is one POST to a worker. Its connection is released when its `with` block ends.

    If the reply is unfinished then, the connection is closed, which cancels the worker's request.
    """

    __slots__ = ("_client", "_connection", "_on_sent")

    def __init__(self, client: WorkerClient, on_sent: Callable[[], None] | None = None) -> None:
        self._client = client
        self._on_sent = on_sent
        self._connection: UpstreamConnection | None = None

    def __enter__(self) -> "Exchange":
        return self

    def __exit__(self, *_: object) -> None:
        if self._connection:
            self._client.open.discard(self._connection)
            self._client.release(self._connection)

    @property
    def was_sent(self) -> bool:
        return self._connection is not None

    def post(
        self, path: str, body: Body | tuple[Body, ...], headers: bytes
    ) -> Coroutine[Any, Any, UpstreamConnection]:
        """Send the request, and wait for the head of its reply."""
        return self._client.request("POST", path, "application/json", body, headers, self._hold)

    def _hold(self, connection: UpstreamConnection) -> None:
        self._connection = connection
        self._client.open.add(connection)
        if self._on_sent:
            self._on_sent()


class WorkerClients:
    _on_recovery: Callable[[], None]

    def __init__(
        self,
        settings: RouterSettings,
        fleet: Fleet,
        tls: Callable[[], ssl.SSLContext],
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._tls = tls
        self._clients: dict[tuple[Worker, str], WorkerClient] = {}

    def of(self, worker: Worker) -> WorkerClient:
        if (client := self._clients.get((worker, worker.inner_url))) is None:
            tls = None
            if worker.inner_url.startswith("https:"):
                tls = worker.tls if isinstance(worker, RentedWorker) else self._tls()
            client = self._clients[worker, worker.inner_url] = WorkerClient(worker, tls)
        return client

    def eject(self, client: WorkerClient, why: str) -> None:
        """Give the worker no requests until it answers a ping."""
        worker = client.worker
        if client.address == worker.inner_url:
            if not worker.is_unreachable:
                log.warning("%s; it gets no requests until it answers", why)
            worker.is_unreachable, worker.last_refusal = True, (503, why)
            self._fleet.update(worker, time.monotonic())

    async def watch(self, on_recovery: Callable[[], None]) -> NoReturn:
        """Ping the workers that are ejected, or that have open requests and send nothing."""
        self._on_recovery = on_recovery
        try:
            while True:
                await asyncio.sleep(_WATCH_S)
                for client in list(self._clients.values()):
                    self._check(client, time.monotonic())
        finally:
            for client in self._clients.values():
                client.close_idle(time.monotonic())
                if client.ping:
                    client.ping.cancel()

    def _check(self, client: WorkerClient, now: float) -> None:
        worker = client.worker
        # Close them well before the worker would, so that no request meets a closing connection.
        client.close_idle(now - self._settings.idle_seconds / 5)
        if client.ping and not client.ping.done():
            return
        if client.ping:
            client.ping.result()  # a fault of ours takes the router down
        is_current = self._fleet.has(worker) and client.address == worker.inner_url
        if isinstance(worker, RentedWorker):
            is_current = worker.is_remembered(now)
        is_quiet = (worker.open_requests or client.open) and now - client.last_byte_at > _QUIET_S
        if not is_current and not worker.open_requests:
            client.close_idle(now)
            del self._clients[worker, client.address]
        elif is_quiet or worker.is_unreachable:
            client.ping = asyncio.create_task(self._ping(client))

    async def _ping(self, client: WorkerClient) -> None:
        began_at = time.monotonic()
        try:
            await asyncio.wait_for(_send_ping(client), _PING_S)
        except asyncio.TimeoutError:
            self._record_timeout(client, began_at)
        except UpstreamError as error:  # a stopping worker may still finish what it has
            self.eject(client, failure_of(error))
        else:
            client.silent_since = None
            if client.worker.is_unreachable and client.address == client.worker.inner_url:
                log.info("%s answers again", client.name)
                client.worker.is_unreachable = False
                self._fleet.update(client.worker, time.monotonic())
                self._on_recovery()

    def _record_timeout(self, client: WorkerClient, since: float) -> None:
        if client.silent_since is None or client.last_byte_at > client.silent_since:
            client.silent_since = since
        self.eject(client, f"{client.name} does not answer")
        if time.monotonic() - client.silent_since >= self._settings.proxy_silence_seconds:
            for connection in list(client.open):
                connection.transport.abort()


async def _send_ping(client: WorkerClient) -> None:
    connection = await client.request("GET", "/ping", "text/plain", b"")
    try:
        await connection.read_to_end()
    finally:
        client.release(connection)


def failure_of(error: UpstreamError) -> str:
    if isinstance(error, UnreachableError):
        return f"{error}: {str(error.__cause__) or 'no connection in time'}"
    return str(error)
