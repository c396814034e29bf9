"""One request at the engine, until the engine has let go and the reply is passed on."""

import asyncio
import collections
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from msgspec import Struct

from workergate.bus.events import Outcome
from workergate.errors import PayloadError
from workergate.hooks import Reply
from workergate.http.errors import Cause, HttpError, malformed
from workergate.http.upstream import UnreachableError, Upstream, UpstreamConnection, UpstreamError
from workergate.payloads.reply_errors import END_OF_EVENTS, holds_error, may_hold_errors
from workergate.payloads.reply_stats import ReplyStats
from workergate.profiles.manifest import UNSENT_HEADER
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.runtime.logs import LogLimiter
from workergate.runtime.reply_headers import Headers, describes_the_body
from workergate_proxy.engine.control import EngineControlClient
from workergate_proxy.engine.hook_threads import HookThreads

log = logging.getLogger(__name__)

_LAST_PIECES = 8  # a stream's error is among them, followed at most by its usage and its end
_NO_ENGINE = 200, [("Content-Type", "application/json")], b'{"ok":true}'


class ResponseWriter(Protocol):
    """Where a reply goes. It leaves by cancelling the exchange, or raising ConnectionError."""

    request_idx: int | None

    @property
    def has_unsent_bytes(self) -> bool:
        """Whether some of what it was given has yet to reach it."""

    def disconnect_outcome(self) -> Outcome: ...

    async def send_whole(self, status: int, headers: Headers, body: bytes) -> None: ...

    async def begin_stream(
        self, status: int, headers: Headers, source: asyncio.ReadTransport
    ) -> Callable[[bytes], None]:
        """Returns what takes each piece. It may pause `source`, until `release_source`."""

    def release_source(self) -> None: ...

    async def end_stream(self) -> None: ...

    def break_stream(self) -> None:
        """So that the reply cannot be taken for a whole one."""


class ExchangeResult(Struct, gc=False):
    """What happened."""

    outcome: Outcome
    first_byte_at: float = 0.0  # monotonic; 0 if there was none
    refusal: HttpError | None = None  # the recipient has been sent nothing, and is owed this
    left: bool = False
    engine_status: int = 0
    unsent: bool = False  # the engine could not be reached, so it has not seen the request


class RelayedRequest(EngineRequest, kw_only=True, gc=False):
    """One that goes to a hosted file, in the engine's place."""

    upstream: Upstream
    path: str
    headers: bytes


class Onward(Struct, gc=False):
    """Where a request goes, and what its client adds to it."""

    target: str  # the path, with any query
    trace_headers: bytes = b""  # whole lines
    client_headers: bytes = b""
    watch: Callable[[bytes], None] | None = None  # sees the reply before the recipient does


class Exchanges:
    def __init__(
        self,
        engine: Upstream | None,
        engine_control: EngineControlClient,
        hooks: HookThreads,
        on_unreachable: Callable[[Upstream], None],
    ) -> None:
        self.on_unreachable = on_unreachable
        self.engine = engine
        self.engine_control = engine_control
        self.hooks = hooks
        self.log_limiter = LogLimiter(log)
        self.abandoned: set[asyncio.Task[Any]] = set()  # their recipients have left
        self.waits_for_abandoned = True
        self.served_at = 0.0  # the last reply byte that was real work, and no error

    async def run(
        self,
        route: LoadedRoute,
        request: EngineRequest,
        recipient: ResponseWriter,
        on_engine_free: Callable[[], None],
        onward: Onward,
        reply_stats: ReplyStats | None = None,
    ) -> ExchangeResult:
        """Calls `on_engine_free` once, whatever happens."""
        engine = self.engine
        if type(request) is RelayedRequest:
            engine = request.upstream
            onward.target, onward.client_headers = request.path, request.headers
        if engine is None:
            on_engine_free()
            await recipient.send_whole(*_NO_ENGINE)
            return ExchangeResult(Outcome.SERVED)
        exchange = _Exchange(self, engine, route, request, recipient, reply_stats)
        return await exchange.run(on_engine_free, onward)

    def wait_for_abandoned(self, wanted: bool) -> None:
        """A failed engine may never end them, and a stopping worker has no use for their slots."""
        self.waits_for_abandoned = wanted
        for task in () if wanted else self.abandoned:
            task.cancel()


class _Exchange:
    __slots__ = (
        *("_connection", "_engine", "_first_byte_at", "_request", "_last_pieces", "_recipient"),
        *("_route", "_shared", "_reply_stats", "_absent"),
    )

    def __init__(
        self,
        shared: Exchanges,
        engine: Upstream,
        route: LoadedRoute,
        request: EngineRequest,
        recipient: ResponseWriter,
        reply_stats: ReplyStats | None,
    ) -> None:
        self._shared = shared
        self._engine = self._absent = engine  # they differ if a hosted file finds its engine gone
        self._route = route
        self._request = request
        self._recipient = recipient
        self._reply_stats = reply_stats
        self._connection: UpstreamConnection | None = None
        self._first_byte_at = 0.0
        self._last_pieces: collections.deque[bytes] | None = None  # None: it is not a stream

    async def run(self, on_engine_free: Callable[[], None], onward: Onward) -> ExchangeResult:
        outcome = None
        try:
            try:
                connection = await self._receive(onward)
                status, reply_headers, body = (
                    connection.status,
                    connection.headers,
                    connection.take_body(),
                )
                outcome = _outcome(status, connection.content_type, self._last_pieces or (body,))
                if self._reply_stats and self._last_pieces is None:
                    self._reply_stats.record_whole(connection.content_type, reply_headers, body)
                if outcome is Outcome.SERVED:
                    self._shared.served_at = self._engine.heard_at
                if onward.watch and status < 300:
                    onward.watch(body)
            except (asyncio.CancelledError, ConnectionError):
                return await self._go_on_alone()
            except UnreachableError as error:
                self._shared.on_unreachable(self._absent)  # before the next in line gets its turn
                refusal = HttpError(Cause.ENGINE_NOT_LISTENING, str(error))
                return ExchangeResult(Outcome.REJECTED, refusal=refusal, unsent=True)
            finally:  # the engine need not wait for a hook, or for a slow client's last bytes
                if self._connection:
                    self._engine.release(self._connection)
                on_engine_free()
            if self._last_pieces is not None:
                await self._recipient.end_stream()
            elif self._route.rewrites_replies:
                outcome = await self._send_rewritten(status, reply_headers, body, outcome)
            else:
                await self._recipient.send_whole(status, reply_headers, body)
        except (asyncio.CancelledError, ConnectionError):
            if outcome is None or outcome is Outcome.SERVED:
                outcome = self._recipient.disconnect_outcome()
            return ExchangeResult(outcome, self._first_byte_at, left=True)
        except UpstreamError as error:
            return self._broken(error)
        except PayloadError as error:
            return ExchangeResult(
                Outcome.ERROR, self._first_byte_at, malformed({"reply": str(error)})
            )
        return ExchangeResult(outcome, self._first_byte_at, engine_status=status)

    async def _receive(self, onward: Onward) -> UpstreamConnection:
        """The connection, once its reply is complete. A stream has been passed on by then."""
        request, headers = self._request, onward.client_headers + onward.trace_headers
        connection = await self._engine.request(
            "POST",
            onward.target,
            request.content_type,
            request.body,
            headers,
            self._note_connection,
        )
        if connection.status == 503 and (UNSENT_HEADER, "1") in connection.headers:
            self._absent = self._shared.engine or self._engine
            raise UnreachableError("the engine cannot be reached")
        self._first_byte_at = time.monotonic()
        if not connection.complete and not self._route.rewrites_replies:
            await self._relay(connection, onward.watch if connection.status < 300 else None)
        if not connection.complete:
            await connection.read_to_end()
        return connection

    def _note_connection(self, connection: UpstreamConnection) -> None:
        self._connection = connection

    async def _relay(
        self, connection: UpstreamConnection, watch: Callable[[bytes], None] | None
    ) -> None:
        """Passes the body on as it comes, without waking this task."""
        recipient = self._recipient
        write = await recipient.begin_stream(
            connection.status, connection.headers, connection.transport
        )
        kept = _LAST_PIECES if may_hold_errors(connection.content_type) else 1
        reply_stats = self._reply_stats
        keeps_whole = reply_stats and self._route.spec.delivered  # that hook reads all of it
        last_pieces = self._last_pieces = collections.deque(maxlen=None if keeps_whole else kept)
        if reply_stats:
            reply_stats.begin(connection.content_type, connection.headers, last_pieces)
        shared, engine, succeeds = self._shared, self._engine, connection.status < 300
        # The end of the events is not work, and nor is a comment that keeps the stream open.
        is_events = connection.content_type.startswith("text/event-stream")
        shortest = len(END_OF_EVENTS) if is_events else 0

        def sink(piece: bytes) -> None:
            if succeeds and len(piece) > shortest and b'"error"' not in piece:
                shared.served_at = engine.heard_at
            if not last_pieces:
                self._first_byte_at = time.monotonic()
            last_pieces.append(piece)
            if watch is not None:
                watch(piece)
            write(piece)
            if reply_stats is not None:
                reply_stats.record(piece)

        connection.sink = sink
        try:
            if connection.pieces:
                sink(connection.take_body())
            await connection.progress()
        finally:
            recipient.release_source()

    async def _send_rewritten(
        self, status: int, headers: Headers, body: bytes, outcome: Outcome
    ) -> Outcome:
        content_type = next((v for name, v in headers if name.lower() == "content-type"), "")
        given = Reply(status, body, content_type or "application/octet-stream")
        reply = await self._route.rewrite_reply(given, self._request, self._shared.hooks.run)
        kept = [pair for pair in headers if not describes_the_body(pair[0])]
        await self._recipient.send_whole(
            reply.status, [*kept, ("Content-Type", reply.content_type)], reply.body
        )
        return (
            outcome if reply is given else _outcome(reply.status, reply.content_type, [reply.body])
        )

    def _broken(self, error: UpstreamError) -> ExchangeResult:
        if self._last_pieces is None:
            refusal = HttpError(Cause.ENGINE_UNREACHABLE, str(error))
            return ExchangeResult(Outcome.ERROR, self._first_byte_at, refusal)
        self._shared.log_limiter.warn("cut", str(error), self._recipient.request_idx)
        self._recipient.break_stream()
        return ExchangeResult(Outcome.ERROR, self._first_byte_at)

    async def _go_on_alone(self) -> ExchangeResult:
        """The recipient has left. Perhaps it had seen an error, or all that it wanted."""
        connection, pieces = self._connection, self._last_pieces or ()
        outcome = self._recipient.disconnect_outcome()
        if connection:
            is_over = connection.complete or b"".join(list(pieces)[-2:]).endswith(END_OF_EVENTS)
            seen = _outcome(connection.status, connection.content_type, pieces) if pieces else None
            if seen is not None and seen is not Outcome.SERVED:
                outcome = seen
            elif seen is not None and is_over and not self._recipient.has_unsent_bytes:
                outcome = Outcome.SERVED
            if not is_over and not connection.broken:
                await self._wait_until_stopped(connection)
        return ExchangeResult(outcome, self._first_byte_at, left=True)

    async def _wait_until_stopped(self, connection: UpstreamConnection) -> None:
        """The request keeps its slot and its load for as long as the engine works on it."""
        shared, route, task = self._shared, self._route, asyncio.current_task()
        assert task
        connection.sink = lambda _: None
        if route.stops_on_disconnect(self._request):
            connection.transport.abort()
            if not route.spec.cancel:
                return
        shared.abandoned.add(task)
        # Without patience, a cancel hook still gets a moment for its first call.
        impatience = not shared.waits_for_abandoned and task.get_loop().call_later(0.2, task.cancel)
        try:
            try:
                await route.cancel(self._request, shared.engine_control.ask)
            except (PayloadError, UpstreamError) as error:
                cause = "the hook failed" if isinstance(error, PayloadError) else error
                message = f"{route.path}: cannot cancel the job: {cause}"
                shared.log_limiter.warn("cancel", message, self._recipient.request_idx)
            await connection.progress()
        except asyncio.CancelledError:
            pass
        finally:
            shared.abandoned.discard(task)
            if impatience:
                impatience.cancel()


def _outcome(status: int, content_type: str, pieces: Iterable[bytes]) -> Outcome:
    if status < 300:
        failed = may_hold_errors(content_type) and holds_error(pieces)
        return Outcome.ERROR if failed else Outcome.SERVED
    if status == 429:  # no fault of the caller's: it is demand that the engine has no room for
        return Outcome.REJECTED
    return Outcome.CALLER_ERROR if status < 500 else Outcome.ERROR
