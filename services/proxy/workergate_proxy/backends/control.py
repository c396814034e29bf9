"""The proxy's own calls to the engine, such as cancels and health checks, go through here.

They skip the queue, and are not accounted.
"""

import asyncio
import logging

from workergate.hooks import EngineCall, Reply, encode_json
from workergate.http.upstream import Upstream, UpstreamError
from workergate.runtime.logs import LogLimiter

log = logging.getLogger(__name__)

_TIMEOUT_S = 10


class EngineControlClient:
    """This client makes short calls to the engine, each with a timeout.

    `engine` must not be the connection pool that requests use. Replies on that pool count as proof
    that the engine is working, and a reply to a health check proves no such thing.
    """

    def __init__(self, engine: Upstream | None) -> None:
        self.pending: set[asyncio.Task[None]] = set()
        self._engine = engine
        self._log_limiter = LogLimiter(log)

    async def ask(self, call: EngineCall) -> Reply:
        """Make the call and return the engine's reply, or raise UpstreamError."""
        try:
            return await asyncio.wait_for(self._ask(call), _TIMEOUT_S)
        except asyncio.TimeoutError:
            raise UpstreamError("the engine did not answer in time") from None

    def notify(self, call: EngineCall, request_idx: int | None) -> "asyncio.Task[None]":
        """Make the call in the background, and log a warning if it fails."""

        async def notify() -> None:
            try:
                status = (await self.ask(call)).status
                problem = f"status {status}" if status >= 400 else ""
            except UpstreamError as error:
                problem = str(error)
            if problem:
                self._log_limiter.warn("side_call", f"POST {call.path}: {problem}", request_idx)

        task = asyncio.create_task(notify())
        self.pending.add(task)
        task.add_done_callback(self.pending.discard)
        return task

    async def _ask(self, call: EngineCall) -> Reply:
        if self._engine is None:
            raise UpstreamError("this worker has no engine")
        body = b"" if call.method == "GET" else encode_json(call.json)
        connection = await self._engine.request(call.method, call.path, "application/json", body)
        try:
            await connection.read_to_end()
            content_type = connection.content_type or "application/octet-stream"
            return Reply(connection.status, connection.take_body(), content_type)
        finally:
            self._engine.release(connection)
