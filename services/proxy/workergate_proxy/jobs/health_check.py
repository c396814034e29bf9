"""After a job has failed, no other starts until the engine's health route answers.

An API wrapper can outlive the engine behind it, and would fail every queued job before the
bencher's next probe.
"""

import asyncio
import contextlib
from typing import NoReturn

from workergate.hooks import EngineCall
from workergate.http.upstream import UpstreamError
from workergate_proxy.backends.control import EngineControlClient

_TIMEOUT_S = 30  # by then the probes have noticed a failed engine, or else the route is wrong
_POLL_INTERVAL_S = 1


class HealthCheck:
    def __init__(self, engine_control: EngineControlClient, health_route: str | None) -> None:
        self._engine_control = engine_control
        self._route = health_route or ""
        self._begun = asyncio.Event()

    @property
    def is_pending(self) -> bool:
        return self._begun.is_set()

    def begin(self) -> None:
        if self._route.startswith("/"):  # the proxy calls no server but the engine
            self._begun.set()

    async def run(self) -> NoReturn:
        while True:
            await self._begun.wait()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._poll_until_healthy(), _TIMEOUT_S)
            self._begun.clear()

    async def _poll_until_healthy(self) -> None:
        while True:
            with contextlib.suppress(UpstreamError):
                reply = await self._engine_control.ask(EngineCall(self._route, method="GET"))
                if reply.status == 200:
                    return
            await asyncio.sleep(_POLL_INTERVAL_S)
