"""This backend prepares requests as the profile says, and sends them to the engine."""

import re
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, NamedTuple

from aiohttp import web
from msgspec import Raw
from msgspec.structs import replace

from workergate.errors import PayloadError
from workergate.http.bodies import Reservation, out_of_buffer
from workergate.http.context import RequestContext
from workergate.http.dispatch import Handler
from workergate.http.errors import HttpError, malformed
from workergate.http.relay import ResponseWriter
from workergate.http.upstream import Upstream
from workergate.payloads.reply_stats import ReplyStats
from workergate.profiles.routes import EngineRequest, LoadedRoute, load_routes
from workergate.profiles.schema import Profile, Route
from workergate.settings import Settings
from workergate_proxy.backends.control import EngineControlClient
from workergate_proxy.backends.exchange import ExchangeResult, Exchanges, Forwarding
from workergate_proxy.backends.hook_threads import HUNG_AFTER_S, MAX_HUNG, HookThreads
from workergate_proxy.backends.job_requests import JobRequests

Origin = web.BaseRequest | str  # the client's own request or, for a job, the path that it names
RouteHandler = Callable[[LoadedRoute, RequestContext], Awaitable[web.StreamResponse]]

_WORTH_A_THREAD_BYTES = 200_000
_COPIES_WHILE_DECODING = 2


class PatternRoute(NamedTuple):
    method: str  # or * for any
    paths: re.Pattern[str]
    handler: Handler


class BackendHealth(NamedTuple):
    error: str = ""  # while this is set, the worker takes no requests
    warning: str = ""
    file_hangs: bool = False


class EngineBackend:
    def __init__(
        self, settings: Settings, profile: Profile, on_unreachable: Callable[[Upstream], None]
    ) -> None:
        self.url = profile.engine_url or ""
        self._engine, self._control_engine = (
            Upstream(self.url, settings.engine_api_key) if self.url else None for _ in range(2)
        )
        self._hooks = HookThreads()
        self.control = EngineControlClient(self._control_engine)
        self.jobs = JobRequests(self.control, self.is_relayed)
        self.exchanges = Exchanges(self._engine, self.control, self._hooks, on_unreachable)
        # A request's workload is at first what it asks for, such as its `max_tokens`. Once the
        # bencher has published measured costs, `BusListener` switches the routes to those.
        self.routes = load_routes(
            replace(profile, routes=profile.routes or self._default_routes()),
            replace(settings, workload_mode="requested"),
        )

    @property
    def last_byte_at(self) -> float:
        """Return when the last byte of any request's reply came, on the monotonic clock."""
        return self._engine.last_byte_at if self._engine else 0

    def background_tasks(self) -> list[Coroutine[Any, Any, object]]:
        engines = filter(None, (self._engine, self._control_engine))
        return [engine.close_idle_connections() for engine in engines]

    def find_route(self, path: str) -> LoadedRoute | None:
        """Return the route that takes a POST with a ticket at this path."""
        return self.routes.get(path)

    def declares(self, path: str) -> bool:
        """Return whether the user's profile or file has a route for a POST to this path."""
        return path in self.routes

    def is_relayed(self, request: EngineRequest) -> bool:
        """Return whether a hosted file answers the request, in place of the engine."""
        return False

    def pattern_routes(self, serve: RouteHandler) -> Iterator[PatternRoute]:
        """Yield what the backend serves beside POST on the exact paths of `routes`."""
        yield from ()

    def check_health(self, *, is_probed: bool) -> BackendHealth:
        """`is_probed` says whether the bencher is sending a test request."""
        hung = self._hooks.hung()
        warning = f"{hung} calls of the profile's hooks have run for over {HUNG_AFTER_S} s"
        error = f"{MAX_HUNG} hooks hang" if hung >= MAX_HUNG else ""
        return BackendHealth(error, warning if hung else "")

    async def prepare(
        self,
        route: LoadedRoute,
        payload: Raw,
        body: bytes | bytearray,
        reservation: Reservation,
        origin: Origin,
    ) -> EngineRequest | HttpError:
        """Turn a client's payload into the engine's request.

        A bad payload raises HttpError, and is never accounted. A lack of capacity is returned
        instead of raised, so that the caller can account the request as rejected load.
        """
        try:
            if not route.has_only_sync_hooks:
                return await route.prepare_async(payload)
            if not route.parses_in_thread or len(payload) < _WORTH_A_THREAD_BYTES:
                return route.prepare(payload)
            async with self._hooks.one_at_a_time():
                if not reservation.grow(_COPIES_WHILE_DECODING * len(payload)):
                    return out_of_buffer()
                return await self._hooks.run(lambda: route.prepare(payload))
        except PayloadError as error:  # not a 5xx, which Vast's client would retry for ever
            raise malformed({"payload": str(error)}) from None

    def send(
        self,
        route: LoadedRoute,
        request: EngineRequest,
        writer: ResponseWriter,
        forwarding: Forwarding,
        on_engine_free: Callable[[], None],
        stats: ReplyStats | None,
    ) -> Awaitable[ExchangeResult]:
        """Send the request and write its reply. `on_engine_free` is called once, in any case."""
        return self.exchanges.run(
            self._engine, route, request, writer, forwarding, on_engine_free, stats
        )

    def _default_routes(self) -> dict[str, Route]:
        # Without an engine, a ticketed ping is the one request that can be served.
        return {"/ping": Route()}
