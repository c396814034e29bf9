"""This module tracks short-lived background tasks, so that a failure in one ends the process."""

import asyncio
import contextvars
from collections.abc import Coroutine
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


class BackgroundTasks:
    def __init__(self) -> None:
        self.running: set[asyncio.Task[Any]] = set()
        self._errors: asyncio.Queue[BaseException] = asyncio.Queue()

    def start(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        # The task gets an empty context, or it would log the id of the request that started it.
        task = contextvars.Context().run(asyncio.get_running_loop().create_task, work)
        self.running.add(task)
        task.add_done_callback(self._on_done)
        return task

    async def watch(self) -> NoReturn:
        """Wait for a task to fail, then cancel the others and raise its error."""
        try:
            raise await self._errors.get()
        finally:
            for task in self.running:
                task.cancel()

    def _on_done(self, task: "asyncio.Task[Any]") -> None:
        self.running.discard(task)
        if not task.cancelled() and (error := task.exception()):
            self._errors.put_nowait(error)
