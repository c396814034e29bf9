"""A closed loop: each caller sends its next request the moment that its last one ends."""

import asyncio
from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from workergate.runtime.service import cancel_until_ended
from workergate_bencher.measure.report import Step
from workergate_bencher.measure.steps import Call, Readings, rate_between, summarize

_PAUSE_AFTER_FAILURE_S = 0.05
_CANCEL_AGAIN_S = 0.1


def now() -> float:
    return asyncio.get_running_loop().time()


async def at_once(send: Callable[[], Awaitable[Call]], count: int) -> tuple[list[Call], float]:
    """The calls, and the seconds that they took together."""
    began_at = now()
    sends = [asyncio.ensure_future(send()) for _ in range(count)]
    try:
        return await asyncio.gather(*sends), max(now() - began_at, 1e-3)
    finally:
        await cancel_until_ended(sends, _CANCEL_AGAIN_S)


class Pool:
    """The load stays on from step to step, so no time goes on emptying and refilling the engine."""

    def __init__(self, send: Callable[[float], Awaitable[Call]], readings: Readings) -> None:
        self._send = send
        self._readings = readings
        self._scale = 1.0
        self._callers: list[asyncio.Task[None]] = []
        self._began_at: dict[int, float] = {}  # of each caller's open request, oldest first
        self._calls: list[Call] = []
        self._moved = asyncio.Event()
        self._error: Exception | None = None

    async def step(self, concurrency: int, scale: float, shortest_s: float) -> Step:
        if concurrency < len(self._callers) or scale != self._scale:
            await self.stop()
        self._scale = scale
        began_at = now()
        for caller in range(len(self._callers), concurrency):
            self._began_at[caller] = began_at
            self._callers.append(asyncio.create_task(self._call_forever(caller)))
        if concurrency > 1:
            # The first requests found a shorter queue than all later ones will, so they flatter.
            await self._outlive(began_at)
        start, self._calls = now(), []
        self._readings.restart()
        end = await self._outlive(start + shortest_s)
        return summarize(
            self._calls,
            self._readings,
            concurrency=concurrency,
            scale=scale,
            throughput=rate_between(self._calls, start, end),
            seconds=now() - began_at,
        )

    async def stop(self) -> None:
        # A caller that took its cancel for a failed request would go on for ever.
        await cancel_until_ended(self._callers, _CANCEL_AGAIN_S)
        self._callers, self._began_at = [], {}

    async def _outlive(self, moment: float) -> float:
        """Wait for every request that began by then. Returns when the oldest open one began."""
        while self._error is None:
            if (oldest := next(iter(self._began_at.values()))) > moment:
                return oldest
            self._moved.clear()
            await self._moved.wait()
        raise self._error

    async def _call_forever(self, caller: int) -> None:
        while True:
            try:
                call = await self._send(self._scale)
            except Exception as error:
                self._error = error
                self._moved.set()
                return
            if call.failure:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            # Back to back, so that a caller's requests cover its whole time.
            ended_at = now()
            self._calls.append(
                replace(call, began_at=self._began_at.pop(caller), ended_at=ended_at)
            )
            self._began_at[caller] = ended_at
            self._moved.set()
