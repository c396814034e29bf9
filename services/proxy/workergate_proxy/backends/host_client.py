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
_ASK_EVERY_S = 1
_NO_ANSWER = "the worker's file does not answer"
_WRITTEN_ANEW = ("host", "content-length", "content-encoding", "expect", JOB_HEADER.lower())


class RelayedRequest(EngineRequest, kw_only=True, gc=False):
    """The hosted file answers this request itself, in the engine's place."""

    path: str
    headers: bytes


class _Socket(Upstream):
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
        self.hang = ""  # the error, while a callback hangs
        self.calls = _Socket(state_dir / CALLS_SOCKET)
        self.relay = _Socket(state_dir / ROUTES_SOCKET)
        # The paths of the routes that have callbacks, and where those are asked.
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
        self._held_up: set[UpstreamConnection] = set()  # by another request's callback

    async def watch(self) -> NoReturn:
        """Keep asking the file's event loop whether it runs."""
        while True:
            self._watch.asked_at = time.monotonic()
            with contextlib.suppress(UpstreamError):  # its supervisor reports a file that has ended
                self.calls.release(await self.calls.request("POST", "/alive", _JSON, b""))
            if self.hang:  # its restart may have ended the wait, and the bencher has yet to say so
                await asyncio.sleep(_ASK_EVERY_S)
            self._watch.asked_at = math.inf
            await asyncio.sleep(_ASK_EVERY_S)

    def check(self, *, serving: bool, is_tested: bool) -> None:
        """Bring `hang` up to date, and send away the requests that wait for a hanging file."""
        at_work = is_tested or self._held > 0
        self._watch.answered_at = max(self._watch.answered_at, self.relay.heard_at)
        self.hang = self._watch.verdict(time.monotonic(), serving=serving, at_work=at_work)
        if self.hang:
            for place, (connection, sent_at) in enumerate(self._unanswered.items()):
                # The first may be the cause, and would hang the next worker if it were sent again.
                if place or sent_at > self._watch.silent_since:
                    self._held_up.add(connection)
                connection.transport.abort()

    async def prepare(
        self, path: str, payload: msgspec.Raw, body: bytes | bytearray, origin: Origin
    ) -> EngineRequest:
        """For a verified request. Raises Refusal."""
        callback_path = self.callback_paths[path]
        try:
            if callback_path.startswith("/parsed/"):
                return await self._parse(callback_path, memoryview(payload))
            return await self._hold(callback_path, memoryview(body), origin)
        except UnreachableError as error:
            raise HttpError(Cause.NOT_READY, f"the worker is not ready: {error}") from None
        except UpstreamError as error:  # no 503: a retry would kill the next file too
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
            if isinstance(error, UpstreamError) and self._held_up.intersection(sent):
                raise HttpError(Cause.NOT_READY, _NO_ANSWER) from None
            if isinstance(error, UpstreamError) and sent and self.hang:
                raise HttpError(Cause.CALLBACK_FAILED, "a callback has not returned") from None
            raise
        finally:
            for connection in sent:
                del self._unanswered[connection]
                self._held_up.discard(connection)

    async def _parse(self, callback_path: str, payload: memoryview) -> EngineRequest:
        connection = await self._call(callback_path, payload)
        try:
            workload = await _workload(connection)
            await connection.read_to_end()
            body = connection.take_body()
        finally:
            self.calls.release(connection)
        return EngineRequest((body,), _JSON, workload, None, copied_bytes=len(body))

    async def _hold(self, callback_path: str, body: memoryview, origin: Origin) -> RelayedRequest:
        """The file keeps what it has parsed for as long as this connection stays open."""
        connection = await self._call(callback_path, body)
        task = asyncio.current_task()
        assert task
        self._held += 1
        task.add_done_callback(lambda _: self._release_held(connection))
        workload = await _workload(connection)
        given = [] if isinstance(origin, str) else _passed_on(origin)
        headers = [pair for pair in given if pair[0].lower() != "content-type"]
        headers.append((JOB_HEADER, dict(connection.headers)[JOB_HEADER]))
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers)
        return RelayedRequest(
            (body,),
            _JSON,
            workload,
            None,
            copied_bytes=2 * len(body),  # in the file's process
            path=_target(origin),
            headers=lines.encode(errors="surrogateescape"),
        )

    def _release_held(self, connection: UpstreamConnection) -> None:
        self._held -= 1
        self.calls.release(connection)

    async def pass_on(self, context: RequestContext) -> web.StreamResponse:
        """To a route that the file has appended, which takes no ticket and is not accounted."""
        if self.hang:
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
                        headers=_passed_on(request),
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


async def _workload(connection: UpstreamConnection) -> float:
    """Raises Refusal if a callback has refused the request, or failed."""
    if connection.status == 200:
        return min(float(dict(connection.headers)[WORKLOAD_HEADER]), MAX_WORKLOAD)
    await connection.read_to_end()
    if connection.status != 422:
        raise HttpError(Cause.CALLBACK_FAILED, "a callback of the worker's file has failed")
    said = msgspec.json.decode(connection.take_body())
    refusal = malformed({str(name): str(problem) for name, problem in said.items()})
    refusal.details = said  # where the file's clients look for it
    raise refusal


def _target(origin: Origin) -> str:
    target = origin if isinstance(origin, str) else origin.rel_url.raw_path_qs
    return quote(target, string.punctuation, errors="surrogateescape")


def _passed_on(request: web.BaseRequest) -> Headers:
    headers = end_to_end(request.headers.items(), request.headers.get("Connection", ""))
    return [pair for pair in headers if pair[0].lower() not in _WRITTEN_ANEW]
