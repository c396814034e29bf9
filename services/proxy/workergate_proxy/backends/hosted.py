"""This backend lets a hosted worker.py prepare or answer requests, in front of the engine."""

import functools
import re
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from typing import Any, NoReturn

from msgspec import Raw

from workergate.bus.signals import Phase
from workergate.http.bodies import BodyBudget, Reservation
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError
from workergate.http.relay import ResponseWriter
from workergate.http.upstream import Upstream
from workergate.payloads.reply_stats import ReplyStats
from workergate.profiles.manifest import FileRoute
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.profiles.schema import Profile, Route
from workergate.settings import Settings
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.backends.engine import (
    BackendHealth,
    EngineBackend,
    Origin,
    PatternRoute,
    RouteHandler,
)
from workergate_proxy.backends.exchange import ExchangeResult, Forwarding
from workergate_proxy.backends.host_client import HostClient, RelayedRequest


class HostedBackend(EngineBackend):
    """Until the file has declared its routes in a manifest, every request gets 503.

    The proxy is restarted when the manifest appears.
    """

    def __init__(
        self,
        settings: Settings,
        profile: Profile,
        on_unreachable: Callable[[Upstream], None],
        readiness: Readiness,
        body_budget: BodyBudget,
    ) -> None:
        super().__init__(settings, profile, on_unreachable)
        self._readiness = readiness
        self._has_manifest = profile.manifest is not None
        self._file_routes = profile.manifest.routes if profile.manifest else ()
        self._host = HostClient(
            self._file_routes, settings.state_dir, body_budget, profile.stall_seconds
        )

    @property
    def last_byte_at(self) -> float:
        return max(super().last_byte_at, self._host.relay.last_byte_at)

    def background_tasks(self) -> list[Coroutine[Any, Any, object]]:
        host, tasks = self._host, super().background_tasks()
        if self._has_manifest:
            sockets = host.calls, host.relay
            tasks += [host.watch(), *(socket.close_idle_connections() for socket in sockets)]
        return tasks

    def find_route(self, path: str) -> LoadedRoute | None:
        if path not in self.routes and (file_route := self._file_route_for(path)):
            path = file_route.path
        return super().find_route(path)

    def declares(self, path: str) -> bool:
        return self._file_route_for(path) is not None

    def is_relayed(self, request: EngineRequest) -> bool:
        return isinstance(request, RelayedRequest)

    def pattern_routes(self, serve: RouteHandler) -> Iterator[PatternRoute]:
        if not self._has_manifest:
            yield PatternRoute("*", re.compile(".*"), self._refuse_as_not_ready)
        for route in self._file_routes:
            if route.kind == "open":  # it takes no ticket, and is not accounted
                yield PatternRoute(route.method, route.paths, self._host.relay_open_route)
            else:
                handler = functools.partial(serve, self.routes[route.path])
                yield PatternRoute(route.method, route.paths, handler)

    def check_health(self, *, is_probed: bool) -> BackendHealth:
        engine = self._readiness.engine
        serving = engine is not None and engine.phase is Phase.READY
        self._host.check(serving=serving, is_probed=is_probed)
        return BackendHealth(self._host.hang_error, file_hangs=bool(self._host.hang_error))

    async def prepare(
        self,
        route: LoadedRoute,
        payload: Raw,
        body: bytes | bytearray,
        reservation: Reservation,
        origin: Origin,
    ) -> EngineRequest | HttpError:
        if route.path not in self._host.callback_paths:
            return await super().prepare(route, payload, body, reservation, origin)
        if not self._readiness.engine_is_ready:
            return self._readiness.refusal()
        try:
            return await self._host.prepare(route.path, payload, body, origin)
        except HttpError as error:
            if error.cause is not Cause.NOT_READY:
                raise
            return error

    def send(
        self,
        route: LoadedRoute,
        request: EngineRequest,
        writer: ResponseWriter,
        forwarding: Forwarding,
        on_engine_free: Callable[[], None],
        stats: ReplyStats | None,
    ) -> Awaitable[ExchangeResult]:
        if not isinstance(request, RelayedRequest):
            return super().send(route, request, writer, forwarding, on_engine_free, stats)
        forwarding.target, forwarding.client_headers = request.path, request.headers
        return self.exchanges.run(
            self._host.relay, route, request, writer, forwarding, on_engine_free, stats
        )

    def _file_route_for(self, path: str) -> FileRoute | None:
        for route in self._file_routes:
            if route.method in ("POST", "*") and route.paths.fullmatch(path):
                return route
        return None

    def _default_routes(self) -> dict[str, Route]:
        return {}

    async def _refuse_as_not_ready(self, _: RequestContext) -> NoReturn:
        raise self._readiness.refusal()
