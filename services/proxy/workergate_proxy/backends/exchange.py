"""An exchange sends one request to the engine, and writes the reply to the client."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from typing import Any

from msgspec import Struct

from workergate.bus.events import Outcome
from workergate.errors import PayloadError
from workergate.hooks import Reply
from workergate.http.errors import Cause, HttpError, malformed
from workergate.http.relay import PieceHandler, ResponseWriter, StreamRelay
from workergate.http.upstream import UnreachableError, Upstream, UpstreamConnection, UpstreamError
from workergate.payloads.reply_errors import END_OF_EVENTS, holds_error, may_hold_errors
from workergate.payloads.reply_stats import ReplyStats
from workergate.payloads.stream_usage import UsageFilter
from workergate.profiles.manifest import UNSENT_HEADER
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.runtime.logs import LogLimiter
from workergate.runtime.reply_headers import Headers, describes_the_body, without_length
from workergate_proxy.backends.control import EngineControlClient
from workergate_proxy.backends.hook_threads import HookThreads

log = logging.getLogger(__name__)

_REPLY_WITHOUT_ENGINE = 200, [("Content-Type", "application/json")], b'{"ok":true}'
_CANCEL_HOOK_GRACE_S = 0.2
_EVENTS = "text/event-stream"


class ExchangeResult(Struct, gc=False):
    outcome: Outcome
    first_byte_at: float = 0.0  # monotonic; 0 if no byte came
    error: HttpError | None = None  # the client has been sent nothing yet, and is to get this
    disconnected: bool = False  # the client has left
    engine_status: int = 0


class Forwarding(Struct, gc=False):
    """This says where a request goes, and which headers go with it."""

    target: str  # the path, with any query
    trace_headers: bytes = b""  # whole header lines
    client_headers: bytes = b""
    observe: PieceHandler | None = None  # sees a successful reply before the client does
    needs_usage: bool = False  # a bill needs the engine's counts, even if the client does not
    on_status: Callable[[int], None] | None = None  # gets the engine's, before any hook


class Exchanges:
    """This runs exchanges, and holds the state that they share."""

    def __init__(
        self,
        engine: Upstream | None,
        control: EngineControlClient,
        hooks: HookThreads,
        on_unreachable: Callable[[Upstream], None],
    ) -> None:
        self.engine = engine
        self.control = control
        self.hooks = hooks
        self.on_unreachable = on_unreachable
        self.log_limiter = LogLimiter(log)
        # The clients of these exchanges have left, but the engine still works on their requests.
        self.abandoned: set[asyncio.Task[Any]] = set()
        self.waits_for_abandoned = True
        self.served_at = 0.0  # when the last byte came that was real output, and no error

    async def run(
        self,
        upstream: Upstream | None,
        route: LoadedRoute,
        request: EngineRequest,
        writer: ResponseWriter,
        forwarding: Forwarding,
        on_engine_free: Callable[[], None],
        stats: ReplyStats | None,
    ) -> ExchangeResult:
        """Run one exchange with `upstream`, which is the engine or a hosted file."""
        if upstream is None:
            on_engine_free()
            await writer.send_whole(*_REPLY_WITHOUT_ENGINE)
            return ExchangeResult(Outcome.SERVED)
        exchange = _Exchange(self, upstream, route, request, writer, stats)
        return await exchange.run(forwarding, on_engine_free)

    def wait_for_abandoned(self, wanted: bool) -> None:
        """Set whether abandoned requests keep their slots until the engine has ended them.

        A failed engine may never end them, and a stopping worker has no use for the slots.
        """
        self.waits_for_abandoned = wanted
        for task in () if wanted else self.abandoned:
            task.cancel()


class _EngineBehindFileError(UnreachableError):
    """A hosted file has answered that it cannot reach the engine behind it."""


class _Exchange:
    __slots__ = (
        *("_connection", "_headers_at", "_relay", "_request", "_route", "_shared", "_stats"),
        *("_hides_usage", "_upstream", "_writer"),
    )

    def __init__(
        self,
        shared: Exchanges,
        upstream: Upstream,
        route: LoadedRoute,
        request: EngineRequest,
        writer: ResponseWriter,
        stats: ReplyStats | None,
    ) -> None:
        self._shared = shared
        self._upstream = upstream
        self._route = route
        self._request = request
        self._writer = writer
        self._stats = stats
        self._connection: UpstreamConnection | None = None
        self._headers_at = 0.0
        self._hides_usage = False  # true if the reply has usage that only we asked for
        self._relay: StreamRelay | None = None  # set once the reply is being streamed

    async def run(
        self, forwarding: Forwarding, on_engine_free: Callable[[], None]
    ) -> ExchangeResult:
        outcome = None
        try:
            # Receive the reply. A stream is relayed as it arrives.
            try:
                reply = await self._receive(forwarding)
                status, headers, body = reply.status, reply.headers, reply.take_body()
                outcome = self._inspect(reply, body, forwarding.observe)
                if self._hides_usage and not self._relay:
                    headers, body = without_length(headers), _without_usage(body)
            except (asyncio.CancelledError, ConnectionError):
                return await self._handle_disconnect()
            except UnreachableError as error:
                return self._unreachable(error)
            finally:  # the next request need not wait for a hook, or for a slow client
                if self._connection:
                    self._upstream.release(self._connection)
                on_engine_free()

            # Finish writing it.
            if self._relay:
                await self._writer.end_stream()
            elif self._route.rewrites_replies:
                outcome = await self._send_rewritten(status, headers, body, outcome)
            else:
                await self._writer.send_whole(status, headers, body)
        except (asyncio.CancelledError, ConnectionError):
            if outcome is None or outcome is Outcome.SERVED:
                outcome = self._writer.disconnect_outcome()
            return ExchangeResult(outcome, self._first_byte_at(), disconnected=True)
        except UpstreamError as error:
            return self._broken(error)
        except PayloadError as error:  # the profile's response hook has failed
            refusal = malformed({"reply": str(error)})
            return ExchangeResult(Outcome.ERROR, self._first_byte_at(), refusal)
        return ExchangeResult(outcome, self._first_byte_at(), engine_status=status)

    async def _receive(self, forwarding: Forwarding) -> UpstreamConnection:
        """Send the request, and return the connection once its reply is complete."""
        request = self._request
        changed = self._route.body_asking_for_usage(request) if forwarding.needs_usage else None
        reply = await self._upstream.request(
            "POST",
            forwarding.target,
            request.content_type,
            changed or request.body,
            forwarding.client_headers + forwarding.trace_headers,
            self._on_sent,
        )
        if reply.status == 503 and (UNSENT_HEADER, "1") in reply.headers:
            raise _EngineBehindFileError("the engine cannot be reached")
        if forwarding.on_status:
            forwarding.on_status(reply.status)
        self._headers_at = time.monotonic()
        self._hides_usage = changed is not None and reply.content_type.startswith(_EVENTS)
        if not reply.complete and not self._route.rewrites_replies:
            await self._stream(reply, forwarding.observe)
        if not reply.complete:
            await reply.read_to_end()
        return reply

    def _on_sent(self, connection: UpstreamConnection) -> None:
        self._connection = connection

    async def _stream(self, reply: UpstreamConnection, observe: PieceHandler | None) -> None:
        shared, upstream = self._shared, self._upstream
        # A piece no longer than the closing `[DONE]`, such as a short keep-alive, is no output.
        is_events = reply.content_type.startswith(_EVENTS)
        longest_filler = len(END_OF_EVENTS) if is_events else 0

        def on_piece(piece: bytes) -> None:
            if len(piece) > longest_filler and b'"error"' not in piece:
                shared.served_at = upstream.last_byte_at
            if observe is not None:
                observe(piece)

        headers = without_length(reply.headers) if self._hides_usage else reply.headers
        write = await self._writer.begin_stream(reply.status, headers)
        if usage_filter := UsageFilter(write) if self._hides_usage else None:
            write = usage_filter.write
        self._relay = StreamRelay(self._writer, self._stats)
        # The profile's `delivered` hook reads the whole reply.
        keep_all = bool(self._stats and self._route.spec.delivered)
        await self._relay.run(
            reply, write, on_piece if reply.status < 300 else None, keep_all=keep_all
        )
        if usage_filter:
            usage_filter.flush()

    def _inspect(
        self, reply: UpstreamConnection, body: bytes, observe: PieceHandler | None
    ) -> Outcome:
        """Return the outcome of a complete reply. `body` is empty if it was streamed."""
        pieces = self._relay.last_pieces if self._relay else (body,)
        outcome = _outcome(reply.status, reply.content_type, pieces)
        if self._stats and not self._relay:
            self._stats.record_whole(reply.content_type, reply.headers, body)
        if outcome is Outcome.SERVED:
            self._shared.served_at = self._upstream.last_byte_at
        if observe and reply.status < 300:
            observe(body)
        return outcome

    def _first_byte_at(self) -> float:
        return (self._relay and self._relay.first_byte_at) or self._headers_at

    async def _send_rewritten(
        self, status: int, headers: Headers, body: bytes, outcome: Outcome
    ) -> Outcome:
        """Send what the profile's response hook makes of the reply, and return its outcome."""
        content_type = next((v for name, v in headers if name.lower() == "content-type"), "")
        given = Reply(status, body, content_type or "application/octet-stream")
        reply = await self._route.rewrite_reply(given, self._request, self._shared.hooks.run)
        kept = [pair for pair in headers if not describes_the_body(pair[0])]
        await self._writer.send_whole(
            reply.status, [*kept, ("Content-Type", reply.content_type)], reply.body
        )
        if reply is given:
            return outcome
        return _outcome(reply.status, reply.content_type, [reply.body])

    def _unreachable(self, error: UnreachableError) -> ExchangeResult:
        """Stop admitting at once, before the next request in the queue gets this one's slot."""
        engine = self._shared.engine if isinstance(error, _EngineBehindFileError) else None
        self._shared.on_unreachable(engine or self._upstream)
        refusal = HttpError(Cause.ENGINE_NOT_LISTENING, str(error))
        return ExchangeResult(Outcome.REJECTED, error=refusal)

    def _broken(self, error: UpstreamError) -> ExchangeResult:
        """Handle a reply that broke off: answer 502, or cut the client's stream if it has begun."""
        if self._relay is None:
            refusal = HttpError(Cause.ENGINE_CALL_FAILED, str(error))
            return ExchangeResult(Outcome.ERROR, self._first_byte_at(), refusal)
        self._shared.log_limiter.warn("cut", str(error), self._writer.request_idx)
        self._writer.break_stream()
        return ExchangeResult(Outcome.ERROR, self._first_byte_at())

    async def _handle_disconnect(self) -> ExchangeResult:
        """Handle a client that has left. It may have seen an error, or the whole answer."""
        reply, relay = self._connection, self._relay
        outcome = self._writer.disconnect_outcome()
        if reply:
            is_over = reply.complete or bool(relay and relay.has_seen_last_event)
            if relay and relay.last_pieces:
                seen = _outcome(reply.status, reply.content_type, relay.last_pieces)
                if seen is not Outcome.SERVED or (is_over and not self._writer.has_unsent_bytes):
                    outcome = seen
            if not is_over and not reply.broken:
                await self._stop_engine(reply)
        return ExchangeResult(outcome, self._first_byte_at(), disconnected=True)

    async def _stop_engine(self, reply: UpstreamConnection) -> None:
        """Stop the engine's work on an abandoned request, which keeps its slot until then.

        Closing the connection stops most engines at once. If the route says that it does not, or
        has a cancel hook, this calls that hook and waits for the engine's reply to end.
        """
        shared, route, task = self._shared, self._route, asyncio.current_task()
        assert task
        reply.on_piece = lambda _: None
        if route.stops_on_disconnect(self._request):
            reply.transport.abort()
            if not route.spec.cancel:
                return
        shared.abandoned.add(task)
        timeout = None
        if not shared.waits_for_abandoned:  # the cancel hook still gets to make its first call
            timeout = task.get_loop().call_later(_CANCEL_HOOK_GRACE_S, task.cancel)
        try:
            try:
                await route.cancel(self._request, shared.control.ask)
            except (PayloadError, UpstreamError) as error:
                cause = "the hook failed" if isinstance(error, PayloadError) else error
                message = f"{route.path}: cannot cancel the engine's work: {cause}"
                shared.log_limiter.warn("cancel", message, self._writer.request_idx)
            await reply.progress()  # with `on_piece` set, this waits for the reply's end
        except asyncio.CancelledError:
            pass
        finally:
            shared.abandoned.discard(task)
            if timeout:
                timeout.cancel()


def _without_usage(events: bytes) -> bytes:
    kept: list[bytes] = []
    usage_filter = UsageFilter(kept.append)
    usage_filter.write(events)
    usage_filter.flush()
    return b"".join(kept)


def _outcome(status: int, content_type: str, pieces: Iterable[bytes]) -> Outcome:
    if status < 300:  # a stream cannot take its status back, so it reports a failure in its body
        failed = may_hold_errors(content_type) and holds_error(pieces)
        return Outcome.ERROR if failed else Outcome.SERVED
    if status == 429:  # this is no fault of the client's, but demand that found no capacity
        return Outcome.REJECTED
    return Outcome.CALLER_ERROR if status < 500 else Outcome.ERROR
