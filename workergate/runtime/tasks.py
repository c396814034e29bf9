"""Tasks that come and go, and whose faults still take the process down."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


class Tasks:
    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        self._faults: asyncio.Queue[BaseException] = asyncio.Queue()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        # From an empty context, or it would log under the id of the request that started it.
        task = contextvars.Context().run(asyncio.get_running_loop().create_task, work)
        self.running.add(task)
        task.add_done_callback(self._note_end)
        return task

    async def watch(self) -> NoReturn:
        """Raises the first fault. The tasks end with it."""
        try:
            raise await self._faults.get()
        finally:
            for task in self.running:
                task.cancel()

    def _note_end(self, task: "asyncio.Task[Any]") -> None:
        self.running.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            self._faults.put_nowait(fault)
