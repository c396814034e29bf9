"""The connections to the workers, and noticing a worker that reports but does not answer."""

import asyncio
import logging
import ssl
import time
from collections.abc import Callable
from typing import NoReturn

from workergate.http.upstream import UnreachableError, Upstream, UpstreamConnection, UpstreamError
from workergate.settings import Settings
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.worker import Worker

log = logging.getLogger(__name__)

_WATCH_S = 0.5
_QUIET_S = 1
_PING_S = 2


class Link(Upstream):
    closes_unannounced = False
    connect_s = 5.0
    # Whom a browser may call is the router's to say, whatever the engine allows.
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
        self.heard_at = time.monotonic()
        self.ping: asyncio.Task[None] | None = None
        self.mute_since: float | None = None


class Links:
    def __init__(
        self,
        settings: Settings,
        fleet: Fleet,
        tls: Callable[[], ssl.SSLContext],
        on_return: Callable[[], None],
    ) -> None:
        self._settings = settings
        self._fleet = fleet
        self._tls = tls
        self._on_return = on_return
        self._links: dict[tuple[Worker, str], Link] = {}

    def to(self, worker: Worker) -> Link:
        if (link := self._links.get((worker, worker.inner_url))) is None:
            tls = self._tls() if worker.inner_url.startswith("https:") else None
            link = self._links[worker, worker.inner_url] = Link(worker, tls)
        return link

    def leave(self, link: Link, why: str) -> None:
        """Until it answers a ping."""
        worker = link.worker
        if link.address == worker.inner_url:
            if not worker.away:
                log.warning("%s; it gets no requests until it answers", why)
            worker.away, worker.refusal = True, (503, why)
            self._fleet.update(worker, time.monotonic())

    async def watch(self) -> NoReturn:
        try:
            while True:
                await asyncio.sleep(_WATCH_S)
                for link in list(self._links.values()):
                    self._look_at(link, time.monotonic())
        finally:
            for link in self._links.values():
                link.close_idle(time.monotonic())
                if link.ping:
                    link.ping.cancel()

    def _look_at(self, link: Link, now: float) -> None:
        worker = link.worker
        # Well before the worker would close them, so that no request meets a closing connection.
        link.close_idle(now - self._settings.idle_seconds / 5)
        if link.ping and not link.ping.done():
            return
        if link.ping:
            link.ping.result()  # a fault of ours takes the router down
        is_current = self._fleet.has(worker) and link.address == worker.inner_url
        is_quiet = (worker.calls or link.open) and now - link.heard_at > _QUIET_S
        if not is_current and not worker.calls:
            link.close_idle(now)
            del self._links[worker, link.address]
        elif is_quiet or worker.away:
            link.ping = asyncio.create_task(self._ping(link))

    async def _ping(self, link: Link) -> None:
        began_at = time.monotonic()
        try:
            await asyncio.wait_for(_ask(link), _PING_S)
        except asyncio.TimeoutError:
            self._note_mute(link, began_at)
        except UpstreamError as error:  # a stopping worker may still finish what it has
            self.leave(link, failure_of(error))
        else:
            link.mute_since = None
            if link.worker.away and link.address == link.worker.inner_url:
                log.info("%s answers again", link.name)
                link.worker.away = False
                self._fleet.update(link.worker, time.monotonic())
                self._on_return()

    def _note_mute(self, link: Link, since: float) -> None:
        if link.mute_since is None or link.heard_at > link.mute_since:
            link.mute_since = since
        self.leave(link, f"{link.name} does not answer")
        if time.monotonic() - link.mute_since >= self._settings.proxy_silence_seconds:
            for connection in list(link.open):
                connection.transport.abort()


async def _ask(link: Link) -> None:
    connection = await link.request("GET", "/ping", "text/plain", b"")
    try:
        await connection.read_to_end()
    finally:
        link.release(connection)


def failure_of(error: UpstreamError) -> str:
    if isinstance(error, UnreachableError):
        return f"{error}: {str(error.__cause__) or 'no connection in time'}"
    return str(error)
