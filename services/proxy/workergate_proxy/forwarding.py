"""An admitted request, from its place in the queue to its one closing event."""

import asyncio
import logging
import time
from typing import cast

import msgspec
from aiohttp import HttpVersion11, web

from workergate.errors import PayloadError
from workergate.events import Opened, Outcome
from workergate.hooks import EngineCall, Reply
from workergate.logs import Throttle
from workergate.routes import EngineRequest, LoadedRoute
from workergate_proxy.engine_client import EngineClient, EngineConnection, EngineError
from workergate_proxy.journal import Journal
from workergate_proxy.listener import ClientConnection
from workergate_proxy.refusals import Cause, Refusal, json_response, malformed
from workergate_proxy.turns import Turns

log = logging.getLogger(__name__)

_SIDE_CALL_S = 10
_END_OF_EVENTS = b"data: [DONE]\n\n"


def _outcome_of(status: int) -> Outcome:
    if status < 300:
        return Outcome.SERVED
    return Outcome.CALLER_ERROR if status < 500 else Outcome.ERROR


class Forwarder:
    def __init__(self, engine: EngineClient | None, turns: Turns, journal: Journal) -> None:
        self.side_calls: set[asyncio.Task[None]] = set()
        self.busy_since = 0.0
        self._engine = engine
        self._turns = turns
        self._journal = journal
        self._throttle = Throttle(log)
        self._log_each = log.isEnabledFor(logging.DEBUG)

    async def forward(
        self, request: web.BaseRequest, route: LoadedRoute, job: EngineRequest, entry: Opened
    ) -> web.StreamResponse:
        outcome, started_at, first_byte_at = Outcome.ERROR, 0.0, 0.0
        upstream, engine_finished = None, False
        try:
            if not self._turns.take_if_free():
                await self._turns.wait()
            elif self._turns.at_engine == 1:
                self.busy_since = entry.entered_at
            started_at = max(time.time(), entry.entered_at)
            response: web.StreamResponse
            try:
                if self._engine is None:
                    response = json_response({"ok": True})
                else:
                    upstream = await self._engine.request(
                        "POST", route.engine_path, job.content_type, job.body
                    )
                    first_byte_at = time.time()
                    if route.rewrites_replies:
                        response = await _rewritten(upstream, route, job)
                    elif upstream.complete:
                        response = _whole(upstream)
                    else:
                        response = web.StreamResponse(
                            status=upstream.status, headers=upstream.headers
                        )
                        first_byte_at = await _relay(request, response, upstream) or first_byte_at
            finally:  # the engine need not wait while a slow client takes the last bytes
                engine_finished = upstream is not None and upstream.complete
                if self._engine and upstream:
                    self._engine.release(upstream)
                self._turns.release()
            await _finish(request, response)
            outcome = _outcome_of(response.status)
            return response
        except _BrokenStreamError:
            self._throttle.warn("cut", "the engine broke off its reply", entry.request_idx)
            return response
        except _LeftAfterLastByteError:
            outcome = _outcome_of(response.status)
            raise asyncio.CancelledError from None
        except EngineError as error:
            raise Refusal(Cause.ENGINE_UNREACHABLE, str(error)) from None
        except (asyncio.CancelledError, ConnectionError):
            if not cast(ClientConnection, request.protocol).cut_by_us:
                outcome = Outcome.CANCELLED
            if started_at and not engine_finished:
                self._cancel_job(route, job, entry)
            raise asyncio.CancelledError from None
        finally:
            self._journal.close(entry, outcome, started_at, first_byte_at, time.time())
            if self._log_each:
                about = {"request_idx": entry.request_idx}
                log.debug("%s ended: %s", route.path, outcome.name.lower(), extra=about)

    async def fetch(self, method: str, path: str, body: bytes = b"") -> web.Response:
        """A small exchange outside the queue and the books."""
        try:
            return await asyncio.wait_for(self._fetch(method, path, body), _SIDE_CALL_S)
        except (EngineError, asyncio.TimeoutError) as error:
            message = str(error) or "the engine did not answer in time"
            raise Refusal(Cause.ENGINE_UNREACHABLE, message) from None

    def tell_engine(self, call: EngineCall, request_idx: int | None) -> "asyncio.Task[None]":
        async def tell() -> None:
            try:
                reply = await self.fetch("POST", call.path, msgspec.json.encode(call.json))
                problem = f"status {reply.status}" if reply.status >= 400 else ""
            except Refusal as refusal:
                problem = str(refusal)
            if problem:
                self._throttle.warn("side_call", f"POST {call.path}: {problem}", request_idx)

        task = asyncio.create_task(tell())
        self.side_calls.add(task)
        task.add_done_callback(self.side_calls.discard)
        return task

    async def _fetch(self, method: str, path: str, body: bytes) -> web.Response:
        if self._engine is None:
            raise EngineError("this worker has no engine")
        upstream = await self._engine.request(method, path, "application/json", body)
        try:
            await _read_to_end(upstream)
            return _whole(upstream)
        finally:
            self._engine.release(upstream)

    def _cancel_job(self, route: LoadedRoute, job: EngineRequest, entry: Opened) -> None:
        try:
            if call := route.cancel_call(job):
                self.tell_engine(call, entry.request_idx)
        except PayloadError:
            self._throttle.warn(
                "cancel", f"{route.path}: the cancel hook failed", entry.request_idx
            )


class _BrokenStreamError(Exception):
    pass


class _LeftAfterLastByteError(Exception):
    pass


def _whole(upstream: EngineConnection) -> web.Response:
    return web.Response(status=upstream.status, headers=upstream.headers, body=upstream.take_body())


async def _read_to_end(upstream: EngineConnection) -> None:
    while not upstream.complete:
        if upstream.closed:
            raise EngineError("the engine broke off its reply")
        await upstream.progress()


async def _rewritten(
    upstream: EngineConnection, route: LoadedRoute, job: EngineRequest
) -> web.Response:
    await _read_to_end(upstream)
    content_type = upstream.headers.get("Content-Type", "application/octet-stream")
    reply = Reply(upstream.status, upstream.take_body(), content_type)
    try:
        reply = await asyncio.to_thread(route.rewrite_reply, reply, job)
    except PayloadError as error:
        raise malformed({"reply": str(error)}) from None
    headers = {"Content-Type": reply.content_type}
    return web.Response(status=reply.status, body=reply.body, headers=headers)


async def _finish(request: web.BaseRequest, response: web.StreamResponse) -> None:
    await response.prepare(request)
    await response.write_eof()


async def _relay(
    request: web.BaseRequest, response: web.StreamResponse, upstream: EngineConnection
) -> float:
    """Pass the body on as it comes, without waking this task. Returns when it began."""
    client = cast(ClientConnection, request.protocol)
    transport = client.socket_transport
    await response.prepare(request)
    chunked = "Transfer-Encoding" in response.headers
    began_at, tail = 0.0, b""

    def sink(piece: bytes) -> None:
        nonlocal began_at, tail
        if not transport.is_closing():
            transport.write(b"%x\r\n%b\r\n" % (len(piece), piece) if chunked else piece)
            began_at = began_at or time.time()
            tail = piece[-len(_END_OF_EVENTS) :]

    client.source, upstream.sink = upstream.transport, sink
    try:
        if upstream.pieces:
            sink(upstream.take_body())
        await upstream.progress()
    except asyncio.CancelledError:
        # A client that has the whole answer may hang up before the stream's formal end.
        if (upstream.complete or tail == _END_OF_EVENTS) and not client.blocked:
            raise _LeftAfterLastByteError from None
        raise
    finally:
        client.resume_source()
        client.source = None
    if not upstream.complete:
        if request.version < HttpVersion11:
            client.reset_on_close()
        client.cut()
        raise _BrokenStreamError
    return began_at
