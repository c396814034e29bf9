"""The circuit breaker stops admitting requests while the engine refuses connections.

The bencher's probes need seconds to notice, and until then the idle worker would attract requests.
"""

import asyncio
from typing import NoReturn

from workergate.http.upstream import Upstream
from workergate_proxy.admission.queue import Queues
from workergate_proxy.admission.readiness import Readiness

_POLL_INTERVAL_S = 0.2


class CircuitBreaker:
    def __init__(self, readiness: Readiness, queues: Queues) -> None:
        self._readiness = readiness
        self._queues = queues
        self._unreachable: asyncio.Queue[Upstream] = asyncio.Queue()

    def open(self, engine: Upstream) -> None:
        if not self._readiness.engine_is_unreachable:
            self._readiness.engine_is_unreachable = True
            self._readiness.update()
            self._queues.refuse_all(self._readiness.refusal)
            self._unreachable.put_nowait(engine)

    async def run(self) -> NoReturn:
        while True:
            engine = await self._unreachable.get()
            while not await engine.takes_connections():  # noqa: ASYNC110 - there is no event for it
                await asyncio.sleep(_POLL_INTERVAL_S)
            self._readiness.engine_is_unreachable = False
            self._readiness.update()
