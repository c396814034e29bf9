"""This module generates closed-loop load: each caller sends a request when its last one ends."""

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


async def send_batch(send: Callable[[], Awaitable[Call]], count: int) -> tuple[list[Call], float]:
    """Send `count` requests at once, and return the calls and the seconds that they took."""
    began_at = now()
    sends = [asyncio.ensure_future(send()) for _ in range(count)]
    try:
        return await asyncio.gather(*sends), max(now() - began_at, 1e-3)
    finally:
        await cancel_until_ended(sends, _CANCEL_AGAIN_S)


class LoadGenerator:
    """This keeps the load on between steps, so no time is lost in emptying the engine."""

    def __init__(self, send: Callable[[float], Awaitable[Call]], readings: Readings) -> None:
        self._send = send
        self._readings = readings
        self._scale = 1.0
        self._callers: list[asyncio.Task[None]] = []
        # This holds when each caller's open request began, oldest first.
        self._began_at: dict[int, float] = {}
        self._calls: list[Call] = []
        self._request_ended = asyncio.Event()
        self._error: Exception | None = None

    async def step(self, concurrency: int, scale: float, shortest_s: float) -> Step:
        began_at = await self._set_callers(concurrency, scale)
        if concurrency > 1:
            # The first requests met a shorter queue than later ones will, so they are not timed.
            await self._wait_for_requests(began_at)
        start, self._calls = now(), []
        self._readings.restart()
        end = await self._wait_for_requests(start + shortest_s)
        return summarize(
            self._calls,
            self._readings,
            concurrency=concurrency,
            scale=scale,
            throughput=rate_between(self._calls, start, end),
            seconds=now() - began_at,
        )

    async def stop(self) -> None:
        # The cancel is repeated, because a caller may mistake it for a failed request and go on.
        await cancel_until_ended(self._callers, _CANCEL_AGAIN_S)
        self._callers, self._began_at = [], {}

    async def _set_callers(self, concurrency: int, scale: float) -> float:
        """Add callers, or start them all again if that is not enough. Return when they began."""
        if concurrency < len(self._callers) or scale != self._scale:
            await self.stop()
        self._scale = scale
        began_at = now()
        for caller in range(len(self._callers), concurrency):
            self._began_at[caller] = began_at
            self._callers.append(asyncio.create_task(self._call_forever(caller)))
        return began_at

    async def _wait_for_requests(self, moment: float) -> float:
        """Wait for the requests that began by `moment`. Return when the oldest open one began."""
        while self._error is None:
            if (oldest := next(iter(self._began_at.values()))) > moment:
                return oldest
            self._request_ended.clear()
            await self._request_ended.wait()
        raise self._error

    async def _call_forever(self, caller: int) -> None:
        while True:
            try:
                call = await self._send(self._scale)
            except Exception as error:
                self._error = error
                self._request_ended.set()
                return
            if call.failure:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE_S)
            # Each request starts where the last ended, so that they cover the caller's whole time.
            ended_at = now()
            self._calls.append(
                replace(call, began_at=self._began_at.pop(caller), ended_at=ended_at)
            )
            self._began_at[caller] = ended_at
            self._request_ended.set()
