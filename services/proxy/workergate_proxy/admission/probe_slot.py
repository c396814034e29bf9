"""This module reserves a slot at the engine for the bencher's test request.

The bencher calls the engine directly, so without a slot a serial engine could get two requests at
once. The bencher names each test request by a number, its `wanted_turn`, and sends it when the
proxy's heartbeat returns that number as `given_turn`. Zero means none.
"""

import asyncio
import contextlib
from typing import NoReturn

from workergate.http.errors import HttpError
from workergate.runtime.service import run_until_first_ends
from workergate_proxy.admission.queue import RequestQueue

_BENCHER_TIMEOUT_S = 5  # the bencher publishes its state every second


class ProbeSlot:
    def __init__(self, queue: RequestQueue, heartbeat_due: asyncio.Event) -> None:
        self.granted_id = 0.0
        self._requested_id = 0.0
        self._queue = queue
        self._heartbeat_due = heartbeat_due
        self._signal_received = asyncio.Event()

    def on_request(self, probe_id: float) -> None:
        """Record which test request the bencher wants a slot for."""
        self._requested_id = probe_id
        self._signal_received.set()

    async def run(self) -> NoReturn:
        while True:
            await self._wait_for_signal()
            if probe_id := self._requested_id:
                with contextlib.suppress(HttpError):  # the engine has failed meanwhile
                    await run_until_first_ends(
                        self._hold(probe_id), self._wait_until_released(probe_id)
                    )

    async def _hold(self, probe_id: float) -> None:
        """Acquire a slot, tell the bencher, and hold the slot until this task is cancelled."""
        release = await self._queue.acquire(is_probe=True)
        try:
            self.granted_id = probe_id
            self._heartbeat_due.set()
            await asyncio.Future()
        finally:
            self.granted_id = 0
            release()

    async def _wait_until_released(self, probe_id: float) -> None:
        """Return when the bencher has finished with the slot, or has gone silent."""
        with contextlib.suppress(asyncio.TimeoutError):
            while self._requested_id == probe_id:
                await asyncio.wait_for(self._wait_for_signal(), _BENCHER_TIMEOUT_S)

    async def _wait_for_signal(self) -> None:
        await self._signal_received.wait()
        self._signal_received.clear()
