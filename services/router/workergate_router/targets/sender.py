"""The sender makes one attempt: it posts a request to a worker, and relays the reply."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from workergate.http.context import RequestContext
from workergate.http.errors import DO_NOT_REPEAT, HttpError
from workergate.http.forwarding import header_lines, with_query
from workergate.http.upstream import UnreachableError, UpstreamConnection, UpstreamError
from workergate.payloads.payload import encode_json
from workergate.payloads.reply_stats import ReplyStats
from workergate.payloads.stream_usage import asking_for_usage
from workergate.runtime.logs import LogLimiter
from workergate.vast.extensions import PROGRESS_PATH, WILL_RETRY_HEADER, OfferedRoute
from workergate_router.attempt import Attempt, Completed, Interrupted, NotStarted, Reason, Result
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.fleet.endpoint import RentedWorker
from workergate_router.fleet.worker import Worker
from workergate_router.reply import EVENTS, ClientReply
from workergate_router.request import GatewayRequest, Payload
from workergate_router.resuming.prefills import RESPONSES
from workergate_router.resuming.seam import CannotContinueError
from workergate_router.resuming.stream import ANSWERS, ResumableStream
from workergate_router.targets.continuations import prepare_continuation
from workergate_router.targets.envelope import envelope
from workergate_router.targets.worker_clients import (
    Exchange,
    WorkerClient,
    WorkerClients,
    failure_of,
)
from workergate_router.targets.worker_errors import NOT_STARTED, WorkerError, classify, read_error

log = logging.getLogger(__name__)

_WILL_RETRY = f"{WILL_RETRY_HEADER}: 1\r\n".encode()
_ENGINE_FAILED = (500, 502, 504)
_PROGRESS_TIMEOUT_S = 3
_MOST_HELD_BYTES = 2_000_000
# A 401 is about the router's ticket and not the client's key, and the others allow a retry.
_NEVER_RELAYED = (401, *NOT_STARTED)


class Sender:
    def __init__(
        self,
        issuer: TicketIssuer,
        clients: WorkerClients,
        on_response: Callable[[str, int, bytes], None],
    ) -> None:
        """`on_response` gets the team, worker id and first piece of a reply from /v1/responses."""
        self._issuer = issuer
        self._clients = clients
        self._on_response = on_response
        self._log_limiter = LogLimiter(log)

    async def send(
        self, request: GatewayRequest, attempt: Attempt, client_reply: ClientReply
    ) -> Result:
        """Send the request, relay a reply that is meant for the client, and return the result."""
        trace = client_reply.context.trace
        trace.step("call", attempt.worker.inner_url, request.path)
        trace.set_attribute("worker", attempt.worker.id)
        if isinstance(attempt.worker, RentedWorker) and not attempt.worker.may_serve(request.path):
            return Completed(404, error=HttpError(404, f"no worker serves {request.path:.100}"))
        if request.retries.moves:
            return await self._send_moved(request, attempt, client_reply)
        is_resumable = request.path in ANSWERS and request.payload.streams
        client_reply.stream = None
        if is_resumable and request.is_repeatable(attempt.route):
            client_reply.stream = ResumableStream(request.path, request.payload)
        return await self._call(request, attempt, client_reply)

    async def _send_moved(
        self, request: GatewayRequest, attempt: Attempt, client_reply: ClientReply
    ) -> Result:
        """Send a request again or, if its client has events already, ask for the rest."""
        worker, stream, seam = attempt.worker, client_reply.stream, None
        if not attempt.route.repeatable:
            return _declined(f"worker {worker.id} does not repeat this route")
        if stream and stream.answer.has_begun:
            worker_client = self._clients.of(worker)
            post = partial(self._post_probe, request, attempt, client_reply.context)
            try:
                continuation = await prepare_continuation(request, stream, worker, post)
            except UnreachableError as error:
                return self._unreachable(worker_client, error)
            except (UpstreamError, WorkerError) as error:
                if isinstance(error, WorkerError) and error.status in NOT_STARTED:
                    return classify(error, worker)
                # The probe's text may have killed this engine too, so its failure uses up a move.
                return self._lost(str(error), request, attempt.route, client_reply, None)
            if continuation is None:
                return _declined("the answer broke off, and no other engine can continue it")
            path, payload, seam = continuation
            request = replace(request, path=path, payload=payload)
            attempt = replace(attempt, route=worker.route(path))
        client_reply.move(seam)
        return await self._call(request, attempt, client_reply)

    async def _call(
        self, request: GatewayRequest, attempt: Attempt, client_reply: ClientReply
    ) -> Result:
        worker, route, context = attempt.worker, attempt.route, client_reply.context
        path = request.path
        # Vast rents more workers for refused load, so there a request's first refusal counts.
        is_reported = attempt.is_final or (attempt.ticket and not request.retries.refused_by)
        headers = context.trace.header_lines() + (b"" if is_reported else _WILL_RETRY)
        if request.spare:
            headers += request.spare_terms(route).header_line()
        is_standard_api = path.startswith("/v1/")
        changed = None
        if route.stream_usage:
            changed = asking_for_usage(request.payload.body, request.payload.fields)
        client_reply.hides_usage = changed is not None
        path = with_query(path, context.request)
        headers += header_lines(context.request, route.headers)
        # Only a text route, which has prompt fields, is sure to obey `stream: true` with events.
        will_stream = is_standard_api and route.prompt and request.payload.streams
        body = envelope(request, self._ticket(request, attempt), route, changed)

        worker_client = self._clients.of(worker)
        with Exchange(
            worker_client, client_reply.expect_stream if will_stream else None
        ) as exchange:
            try:
                reply = await exchange.post(path, body, headers)
                if route.repeatable and not reply.complete:
                    await _hold_back_json(reply)
            except UnreachableError as error:
                return self._unreachable(worker_client, error)
            except UpstreamError as error:
                # No tokens are counted, because the worker failed before it replied.
                return self._lost(str(error), request, route, client_reply, None)
            except asyncio.CancelledError:  # the client has left
                if not exchange.was_sent:
                    raise
                # Return a result so that the prompt is counted. The handler then cancels again.
                return Interrupted(None, client_reply.stats)  # the engine may have read the prompt
            finally:
                client_reply.may_begin_early = False
            status = reply.status
            has_a_move = request.retries.moves < request.max_moves
            if status in _ENGINE_FAILED and has_a_move and request.is_repeatable(route):
                return Interrupted(await read_error(reply), may_move=True)
            # On a user's own route, most errors are relayed like any other reply.
            if status in _NEVER_RELAYED or (status >= 400 and is_standard_api):
                return classify(await read_error(reply), worker)
            return await self._relay(reply, request, attempt, client_reply)

    async def _relay(
        self,
        reply: UpstreamConnection,
        request: GatewayRequest,
        attempt: Attempt,
        client_reply: ClientReply,
    ) -> Result:
        worker = attempt.worker
        if client_reply.has_begun and not reply.content_type.startswith(EVENTS):
            return Interrupted(HttpError(502, f"worker {worker.id} did not answer with a stream"))
        if reply.status >= 500:
            client_reply.context.own_headers |= DO_NOT_REPEAT
        reply_stats = client_reply.stats if reply.status < 300 else None
        is_response = request.path == RESPONSES
        on_first = partial(self._on_response, request.team.name, worker.id) if is_response else None
        try:
            if await client_reply.relay(reply, on_first):
                return Completed(reply.status, reply_stats)
        except (asyncio.CancelledError, ConnectionError):  # the client has left
            if client_reply.has_sent_last_event:
                return Completed(client_reply.context.response.status, reply_stats)
            return Interrupted(None, reply_stats)
        message = f"worker {worker.id} broke off its reply"
        return self._lost(message, request, attempt.route, client_reply, reply_stats)

    def _lost(
        self,
        message: str,
        request: GatewayRequest,
        route: OfferedRoute,
        client_reply: ClientReply,
        reply_stats: ReplyStats | None,
    ) -> Interrupted:
        """Return the result of an attempt that may have started, and whose worker has lost it."""
        self._log_limiter.warn("lost", message, request.request_idx)
        stream, may_move = client_reply.stream, request.is_repeatable(route)
        if stream and stream.failure:  # the engine's own words, which may quote the prompt
            message = str(stream.failure)
        if not may_move:
            message += "; the request may have started, so it was not sent again"
        elif stream:
            try:
                stream.ways_to_continue()
            except CannotContinueError as reason:
                message, may_move = f"{message}; the answer cannot go on, because {reason}", False
        error = HttpError(502, message, DO_NOT_REPEAT)
        error.original = stream.failure.original if stream and stream.failure else None
        may_move = may_move and client_reply.can_go_on
        return Interrupted(error, reply_stats, may_move=may_move)

    def _unreachable(self, client: WorkerClient, error: UnreachableError) -> NotStarted:
        self._clients.eject(client, failure_of(error))
        return NotStarted(Reason.UNREACHABLE)

    async def _post_probe(
        self,
        request: GatewayRequest,
        attempt: Attempt,
        context: RequestContext,
        path: str,
        payload: Payload,
    ) -> bytes:
        worker, probe = attempt.worker, replace(request, payload=payload)
        body = envelope(probe, self._ticket(request, attempt), worker.route(path), None)
        with Exchange(self._clients.of(worker)) as exchange:
            reply = await exchange.post(path, body, context.trace.header_lines() + _WILL_RETRY)
            if reply.status >= 300:
                raise await read_error(reply)
            await reply.read_to_end()
            return reply.take_body()

    def _ticket(self, request: GatewayRequest, attempt: Attempt) -> object:
        if attempt.ticket:
            # Vast's signature does not cover the team, which only our worker knows how to use.
            return attempt.ticket | (
                {"team": request.team.name} if attempt.worker.has_offer else {}
            )
        return self._issuer.for_gateway(
            attempt.worker, attempt.workload, request.request_idx, request.key
        )

    async def ask_progress(self, worker: Worker, run_id: str) -> dict[str, Any] | None:
        """Return what the `progress` hook says of a job's request, if the worker tells in time."""

        async def ask() -> dict[str, Any] | None:
            with Exchange(self._clients.of(worker)) as exchange:
                reply = await exchange.post(PROGRESS_PATH, encode_json({"run": run_id}), b"")
                await reply.read_to_end()
                return msgspec.json.decode(reply.take_body(), type=_Progress).progress

        with contextlib.suppress(UpstreamError, ValueError, asyncio.TimeoutError):
            return await asyncio.wait_for(ask(), _PROGRESS_TIMEOUT_S)
        return None


class _Progress(msgspec.Struct):
    progress: dict[str, Any] | None


def _declined(message: str) -> NotStarted:
    return NotStarted(Reason.DECLINED, HttpError(502, message, DO_NOT_REPEAT))


async def _hold_back_json(reply: UpstreamConnection) -> None:
    """Wait for all of a JSON reply, so that its client has seen nothing if it breaks off."""
    if reply.status < 300 and reply.content_type.startswith("application/json"):
        while not reply.complete and sum(map(len, reply.pieces)) < _MOST_HELD_BYTES:
            if reply.broken:
                raise UpstreamError("the worker broke off its reply")
            await reply.progress()
