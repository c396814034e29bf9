"""A place in the queue for the bencher's test request, so that a serial engine never gets two."""

import asyncio
import contextlib
from typing import NoReturn

from workergate.http.errors import HttpError
from workergate.runtime.service import run_until_first_ends
from workergate_proxy.admission.queue import RequestQueue

_BENCHER_SILENT_S = 5  # it speaks each second


class ProbeSlot:
    def __init__(self, queue: RequestQueue, heartbeat_due: asyncio.Event) -> None:
        self.given = 0.0
        self._wanted = 0.0
        self._queue = queue
        self._heartbeat_due = heartbeat_due
        self._heard = asyncio.Event()

    def on_request(self, wanted: float) -> None:
        self._wanted = wanted
        self._heard.set()

    async def run(self) -> NoReturn:
        while True:
            await self._next_word()
            if turn := self._wanted:
                with contextlib.suppress(HttpError):  # the engine has failed meanwhile
                    await run_until_first_ends(self._hold(turn), self._until_unwanted(turn))

    async def _hold(self, turn: float) -> None:
        if not self._queue.try_acquire():
            await self._queue.wait()
        try:
            self.given = turn
            self._heartbeat_due.set()
            await asyncio.Future()
        finally:
            self.given = 0
            self._queue.release()

    async def _until_unwanted(self, turn: float) -> None:
        with contextlib.suppress(asyncio.TimeoutError):
            while self._wanted == turn:
                await asyncio.wait_for(self._next_word(), _BENCHER_SILENT_S)

    async def _next_word(self) -> None:
        await self._heard.wait()
        self._heard.clear()
