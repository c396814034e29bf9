"""This client talks to the process that runs a hosted worker.py, over two Unix sockets.

One socket runs the file's callbacks on a payload. The other reaches the file's own routes.
"""

import asyncio
import contextlib
import math
import string
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

import aiohttp
import msgspec
from aiohttp import web
from yarl import URL

from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError, malformed
from workergate.http.upstream import UnreachableError, Upstream, UpstreamConnection, UpstreamError
from workergate.profiles.manifest import (
    CALLS_SOCKET,
    JOB_HEADER,
    ROUTES_SOCKET,
    WORKLOAD_HEADER,
    FileRoute,
)
from workergate.profiles.routes import MAX_WORKLOAD, EngineRequest
from workergate.runtime.reply_headers import Headers, end_to_end
from workergate_proxy.backends.engine import Origin
from workergate_proxy.backends.hang_watch import HangWatch

_JSON = "application/json"
_PING_INTERVAL_S = 1
_NO_ANSWER = "the worker's file does not answer"
_REPLACED_HEADERS = ("host", "content-length", "content-encoding", "expect", JOB_HEADER.lower())


class RelayedRequest(EngineRequest, kw_only=True, gc=False):
    """The hosted file answers this request itself, in the engine's place."""

    path: str
    headers: bytes


class _Socket(Upstream):
    """This is a pool of connections to one of the host's Unix sockets."""

    name = "the worker's file"
    closes_unannounced = False

    def __init__(self, path: Path) -> None:
        super().__init__("http://worker", "")
        self._path = str(path)

    async def _open(self) -> tuple[object, UpstreamConnection]:
        return await self.loop.create_unix_connection(lambda: UpstreamConnection(self), self._path)


class HostClient:
    def __init__(
        self,
        routes: Sequence[FileRoute],
        state_dir: Path,
        body_budget: BodyBudget,
        stall_s: float | None,
    ) -> None:
        self.hang_error = ""  # the error, while a callback hangs
        self.calls = _Socket(state_dir / CALLS_SOCKET)
        self.relay = _Socket(state_dir / ROUTES_SOCKET)
        # This maps each route that has callbacks to the path that runs them on the calls socket.
        self.callback_paths = {
            route.path: f"/{route.kind}/{number}"
            for number, route in enumerate(routes)
            if route.kind in ("parsed", "relayed")
        }
        self._routes_socket = str(state_dir / ROUTES_SOCKET)
        self._body_budget = body_budget
        self._watch = HangWatch(stall_s)
        self._held = 0  # requests that the file has parsed, and is to answer itself
        self._unanswered: dict[UpstreamConnection, float] = {}  # calls, and when they were sent
        # These calls were aborted because another request's callback hangs.
        self._blocked_by_another: set[UpstreamConnection] = set()

    async def watch(self) -> NoReturn:
        """Ping the file's event loop every second, so that `check` can tell when it hangs."""
        while True:
            self._watch.pinged_at = time.monotonic()
            # The supervisor reports a file that has exited.
            with contextlib.suppress(UpstreamError):
                self.calls.release(await self.calls.request("POST", "/alive", _JSON, b""))
            # A restart of the file may be what ended the ping. Keep the error until the bencher has
            # had time to report the restart.
            if self.hang_error:
                await asyncio.sleep(_PING_INTERVAL_S)
            self._watch.pinged_at = math.inf
            await asyncio.sleep(_PING_INTERVAL_S)

    def check(self, *, serving: bool, is_probed: bool) -> None:
        """Update `hang_error`, and abort the calls that wait for a hanging file."""
        is_working = is_probed or self._held > 0
        self._watch.answered_at = max(self._watch.answered_at, self.relay.last_byte_at)
        self.hang_error = self._watch.hang_error(
            time.monotonic(), serving=serving, is_working=is_working
        )
        if self.hang_error:
            for position, (connection, sent_at) in enumerate(self._unanswered.items()):
                # The oldest call may have caused the hang, so it must not be retried: it would hang
                # the next worker too.
                if position or sent_at > self._watch.silent_since:
                    self._blocked_by_another.add(connection)
                connection.transport.abort()

    async def prepare(
        self, path: str, payload: msgspec.Raw, body: bytes | bytearray, origin: Origin
    ) -> EngineRequest:
        """Run the file's callbacks on an authenticated request, or raise HttpError."""
        callback_path = self.callback_paths[path]
        try:
            if callback_path.startswith("/parsed/"):
                return await self._parse(callback_path, memoryview(payload))
            return await self._hold(callback_path, memoryview(body), origin)
        except UnreachableError as error:
            raise HttpError(Cause.NOT_READY, f"the worker is not ready: {error}") from None
        except UpstreamError as error:  # not a 503: a retry would crash the next worker too
            raise HttpError(Cause.CALLBACK_FAILED, str(error)) from None

    async def _call(self, callback_path: str, body: memoryview) -> UpstreamConnection:
        sent: list[UpstreamConnection] = []

        def on_sent(connection: UpstreamConnection) -> None:
            sent.append(connection)
            self._unanswered[connection] = time.monotonic()

        try:
            answered = await self.calls.request("POST", callback_path, _JSON, body, on_sent=on_sent)
            self._watch.answered_at = time.monotonic()
            return answered
        except BaseException as error:
            for connection in sent:
                connection.transport.abort()
            if isinstance(error, UpstreamError) and self._blocked_by_another.intersection(sent):
                raise HttpError(Cause.NOT_READY, _NO_ANSWER) from None
            if isinstance(error, UpstreamError) and sent and self.hang_error:
                raise HttpError(Cause.CALLBACK_FAILED, "a callback has not returned") from None
            raise
        finally:
            for connection in sent:
                del self._unanswered[connection]
                self._blocked_by_another.discard(connection)

    async def _parse(self, callback_path: str, payload: memoryview) -> EngineRequest:
        """Have the file turn the payload into the engine's request, and compute its workload."""
        connection = await self._call(callback_path, payload)
        try:
            workload = await _read_workload(connection)
            await connection.read_to_end()
            body = connection.take_body()
        finally:
            self.calls.release(connection)
        return EngineRequest((body,), _JSON, workload, None, copied_bytes=len(body))

    async def _hold(self, callback_path: str, body: memoryview, origin: Origin) -> RelayedRequest:
        """Have the file parse a request that it will answer itself once the request is admitted.

        The file keeps the parsed request for as long as this connection stays open.
        """
        connection = await self._call(callback_path, body)
        task = asyncio.current_task()
        assert task
        self._held += 1
        task.add_done_callback(lambda _: self._release_held(connection))
        workload = await _read_workload(connection)
        forwarded = [] if isinstance(origin, str) else _forwarded_headers(origin)
        headers = [pair for pair in forwarded if pair[0].lower() != "content-type"]
        headers.append((JOB_HEADER, dict(connection.headers)[JOB_HEADER]))
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        return RelayedRequest(
            (body,),
            _JSON,
            workload,
            None,
            copied_bytes=2 * len(body),  # the file's process holds these copies
            path=_target(origin),
            headers=lines.encode(errors="surrogateescape"),
        )

    def _release_held(self, connection: UpstreamConnection) -> None:
        self._held -= 1
        self.calls.release(connection)

    async def relay_open_route(self, context: RequestContext) -> web.StreamResponse:
        """Relay a request to a route that the file added. It has no ticket and is not accounted."""
        if self.hang_error:
            raise HttpError(Cause.NOT_READY, _NO_ANSWER)
        request, connector = context.request, aiohttp.UnixConnector(self._routes_socket)
        own_session = aiohttp.ClientSession(
            connector=connector,
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            timeout=aiohttp.ClientTimeout(),
        )
        async with own_session as http:
            try:
                with self._body_budget.reserve() as reservation:
                    reply = await http.request(
                        request.method,
                        URL(f"http://worker{_target(request)}", encoded=True),
                        data=await reservation.read(request) or None,
                        headers=_forwarded_headers(request),
                        allow_redirects=False,
                    )
            except aiohttp.ClientError:
                raise HttpError(Cause.NOT_READY, _NO_ANSWER) from None
            async with reply:
                await context.begin_stream(reply.status, end_to_end(reply.headers.items(), ""))
                try:
                    async for piece in reply.content.iter_any():
                        await context.response.write(piece)
                    await context.end_stream()
                except (aiohttp.ClientError, ConnectionError):
                    context.break_stream()
        return context.response


async def _read_workload(connection: UpstreamConnection) -> float:
    """Return the workload that the file computed, or raise HttpError if a callback failed."""
    if connection.status == 200:
        return min(float(dict(connection.headers)[WORKLOAD_HEADER]), MAX_WORKLOAD)
    await connection.read_to_end()
    if connection.status != 422:
        raise HttpError(Cause.CALLBACK_FAILED, "a callback of the worker's file has failed")
    problems = msgspec.json.decode(connection.take_body())
    error = malformed({str(name): str(problem) for name, problem in problems.items()})
    error.details = problems  # the file's clients expect these fields at the top level
    raise error


def _target(origin: Origin) -> str:
    target = origin if isinstance(origin, str) else origin.rel_url.raw_path_qs
    return quote(target, string.punctuation, errors="surrogateescape")


def _forwarded_headers(request: web.BaseRequest) -> Headers:
    headers = end_to_end(request.headers.items(), request.headers.get("Connection", ""))
    return [pair for pair in headers if pair[0].lower() not in _REPLACED_HEADERS]
