"""This target sends requests to the workers that report to this router, with its own tickets."""

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from workergate.http.context import RequestContext
from workergate.http.errors import DO_NOT_REPEAT, HttpError
from workergate.http.forwarding import header_lines, with_query
from workergate.http.upstream import UnreachableError, UpstreamConnection, UpstreamError
from workergate.payloads.stream_usage import asking_for_usage
from workergate.runtime.logs import LogLimiter
from workergate.vast.extensions import WILL_RETRY_HEADER
from workergate_router.attempt import Attempt, Completed, Interrupted, NotStarted, Reason, Result
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.errors import RETRY_SOON
from workergate_router.fleet.worker import Worker
from workergate_router.reply import ClientReply
from workergate_router.request import SUBMIT_PATH, GatewayRequest
from workergate_router.targets.envelope import envelope
from workergate_router.targets.worker_clients import Exchange, WorkerClients, failure_of
from workergate_router.targets.worker_errors import NOT_STARTED, classify, read_error

log = logging.getLogger(__name__)

_WILL_RETRY = f"{WILL_RETRY_HEADER}: 1\r\n".encode()
_RESPONSES = "/v1/responses"
# A 401 is about the router's ticket and not the client's key, and the others allow a retry.
_NEVER_RELAYED = (401, *NOT_STARTED)


class LocalWorkers:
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
        worker, route, context = attempt.worker, attempt.route, client_reply.context
        path = SUBMIT_PATH if request.job else request.path
        context.trace.step("call", worker.inner_url, path)
        context.trace.set_attribute("worker", worker.id)
        ticket = self._issuer.for_gateway(
            worker, attempt.workload, request.request_idx, request.key
        )
        headers = context.trace.header_lines() + (b"" if attempt.is_final else _WILL_RETRY)
        is_standard_api = path.startswith("/v1/")
        changed = None
        if not request.job:
            if route.stream_usage:
                changed = asking_for_usage(request.payload.body, request.payload.fields)
            client_reply.hides_usage = changed is not None
            path = with_query(path, context.request)
            headers += header_lines(context.request, route.headers)
        # Only a text route, which has prompt fields, is sure to obey `stream: true` with events.
        will_stream = is_standard_api and route.prompt and request.payload.streams

        worker_client = self._clients.of(worker)
        with Exchange(
            worker_client, client_reply.expect_stream if will_stream else None
        ) as exchange:
            try:
                reply = await exchange.post(
                    path, envelope(request, ticket, route, changed), headers
                )
            except UnreachableError as error:
                self._clients.eject(worker_client, failure_of(error))
                return NotStarted(Reason.UNREACHABLE)
            except UpstreamError as error:
                message = f"{error}; the request may have started, so it was not sent again"
                self._log_limiter.warn("broken", message, request.request_idx)
                # No tokens are counted, because the worker failed before it replied.
                return Interrupted(HttpError(502, message, DO_NOT_REPEAT))
            except asyncio.CancelledError:  # the client has left
                if not exchange.was_sent:
                    raise
                # Return a result so that the prompt is counted. The handler then cancels again.
                return Interrupted(None, client_reply.stats)  # the engine may have read the prompt
            finally:
                client_reply.may_begin_early = False
            # On a user's own route, most errors are relayed like any other reply.
            status = reply.status
            if status in _NEVER_RELAYED or (status >= 400 and (is_standard_api or request.job)):
                return classify(await read_error(reply), worker, is_job=bool(request.job))
            return await self._relay(reply, request, worker, client_reply)

    async def _relay(
        self,
        reply: UpstreamConnection,
        request: GatewayRequest,
        worker: Worker,
        client_reply: ClientReply,
    ) -> Result:
        if client_reply.has_begun and not reply.content_type.startswith("text/event-stream"):
            return Interrupted(HttpError(502, f"worker {worker.id} did not answer with a stream"))
        if reply.status >= 500:
            client_reply.context.own_headers |= DO_NOT_REPEAT
        reply_stats = client_reply.stats if reply.status < 300 else None
        is_response = request.path == _RESPONSES and not request.job
        on_first = partial(self._on_response, request.team.name, worker.id) if is_response else None
        try:
            if await client_reply.relay(reply, on_first):
                return Completed(reply.status, reply_stats)
        except (asyncio.CancelledError, ConnectionError):  # the client has left
            if client_reply.has_sent_last_event:
                return Completed(client_reply.context.response.status, reply_stats)
            return Interrupted(None, reply_stats, has_reply=True)
        message = f"worker {worker.id} broke off its reply"
        self._log_limiter.warn("cut", message, request.request_idx)
        return Interrupted(HttpError(502, message), reply_stats, has_reply=True)

    async def ask_about_job(
        self, worker: Worker, path: str, query: bytes, context: RequestContext
    ) -> int:
        """Relay a worker's reply about a job and return its status, or raise its refusal."""
        context.trace.set_attribute("worker", worker.id)
        worker_client = self._clients.of(worker)
        with Exchange(worker_client) as exchange:
            try:
                reply = await exchange.post(path, query, context.trace.header_lines())
            except UpstreamError as error:
                if isinstance(error, UnreachableError):
                    self._clients.eject(worker_client, failure_of(error))
                raise HttpError(503, failure_of(error), RETRY_SOON) from None
            # An engine's error is the job's result, and passes as it is.
            if reply.status >= 400 and not (refusal := await read_error(reply)).is_from_engine:
                raise refusal
            try:
                if await ClientReply(context, 0).relay(reply):
                    return reply.status
            except ConnectionError:
                raise asyncio.CancelledError from None
        context.break_stream()
        return 502
