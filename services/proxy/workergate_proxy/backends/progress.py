"""While a job's request is at the engine, this asks the route's `progress` hook about it."""

import asyncio
import logging
import time
from typing import Any

from workergate.errors import PayloadError
from workergate.http.upstream import UpstreamError
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.runtime.logs import LogLimiter
from workergate_proxy.backends.control import EngineControlClient

_log_limiter = LogLimiter(logging.getLogger(__name__))

_CACHE_S = 1
_TIMEOUT_S = 2


class Progress:
    def __init__(
        self, route: LoadedRoute, request: EngineRequest, control: EngineControlClient
    ) -> None:
        self._route = route
        self._request = request
        self._control = control
        self._asking: asyncio.Task[dict[str, Any] | None] | None = None
        self._asked_at = 0.0

    async def get(self) -> dict[str, Any] | None:
        """Return the progress. The engine is asked at most once a second, for all clients."""
        now, last = time.monotonic(), self._asking
        if last is None or (last.done() and now - self._asked_at > _CACHE_S):
            last = self._asking = asyncio.create_task(self._ask())
            self._asked_at = now
        return await asyncio.shield(last)

    async def _ask(self) -> dict[str, Any] | None:
        asking = self._route.progress(self._request, self._control.ask)
        try:
            return await asyncio.wait_for(asking, _TIMEOUT_S)
        except PayloadError:
            _log_limiter.warn("progress", f"{self._route.path}: the progress hook failed")
        except (UpstreamError, asyncio.TimeoutError):
            pass
        return None
