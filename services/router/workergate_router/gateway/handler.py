"""A request's path through the gateway: authenticate, parse, reserve, lease, send and decide."""

import asyncio
import time
from typing import TYPE_CHECKING, Protocol

from aiohttp import web
from msgspec.structs import replace

from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.errors import DO_NOT_REPEAT, HttpError
from workergate.settings import RouterSettings
from workergate_router.attempt import Attempt, Result
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.parsing import RequestParser, read_body
from workergate_router.gateway.record import Books, RequestRecord
from workergate_router.gateway.retry import Cancel, Fail, Finish, Retry, decide
from workergate_router.queueing.lease import Lease
from workergate_router.queueing.queue import RequestQueue
from workergate_router.reply import ClientReply
from workergate_router.request import GatewayRequest
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.scheduling.stored_responses import StoredResponses
from workergate_router.targets.sender import Sender
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.registry import TeamRegistry

if TYPE_CHECKING:
    from workergate_router.queueing.overflow import VastEndpoints


class Supervisor(Protocol):
    """A job's request has one of these in place of a client that waits."""

    def lease(self, request: GatewayRequest) -> Lease: ...

    async def before_attempt(self, request: GatewayRequest, attempt: Attempt) -> None:
        """Raise HttpError if the request must not be sent."""

    async def after_attempt(self, result: Result) -> None: ...


class Gateway:
    def __init__(
        self,
        *,
        settings: RouterSettings,
        keys: KeyRegistry,
        teams: TeamRegistry,
        body_budget: BodyBudget,
        parser: RequestParser,
        fleet: Fleet,
        queue: RequestQueue,
        scheduler: Scheduler,
        workers: Sender,
        responses: StoredResponses,
        books: Books,
        vast: "VastEndpoints | None",
    ) -> None:
        self._keep_alive_s = settings.stream_ping_seconds
        self._patience_s = settings.gateway_retry_seconds
        self._keys = keys
        self._teams = teams
        self._body_budget = body_budget
        self._parser = parser
        self._fleet = fleet
        self._queue = queue
        self._scheduler = scheduler
        self._workers = workers
        self._responses = responses
        self._books = books
        self._vast = vast

    def handles(self, path: str) -> bool:
        """Return whether a worker serves the path, or one that has yet to join might."""
        fleet = self._fleet
        fleet.advance(time.monotonic())
        if path in fleet.catalog.paths:
            return True
        # The routes of a model are unknown until its first worker has joined.
        may_be_served_later = fleet.catalog.awaited_models or (
            path.startswith("/v1/") and not fleet.has_a_ready_worker
        )
        return bool(may_be_served_later) and not path.startswith(("/v1/models", "/v1/batches/"))

    async def serve(self, context: RequestContext) -> web.StreamResponse:
        # 1. Authenticate. From here on the request is recorded once, however it ends.
        key = self._keys.authenticate(context.request)
        team, path = self._teams.of(key), context.request.path
        record = self.record(context, team.name)
        with record, self._body_budget.reserve() as memory:
            # 2. Parse. The body's memory stays reserved until the request ends.
            body = await read_body(context.request, memory)
            await self.forward(self._parser.request(key, team, path, body), context, record)
        return context.response

    def record(self, context: RequestContext, team: str, route: str = "") -> RequestRecord:
        return RequestRecord(context, team, self._books, self._scheduler, route)

    async def forward(
        self,
        request: GatewayRequest,
        context: RequestContext,
        record: RequestRecord,
        supervisor: Supervisor | None = None,
    ) -> None:
        """Try workers until the client has a reply. An error is raised if no reply has begun."""
        record.begin(request)
        if previous := request.payload.previous_response_id:
            worker_id = await self._responses.worker_of(request.team.name, previous)
            request = replace(request, pinned_worker_id=worker_id)
        patience_s = self._patience_s
        if self._vast and (request := self._vast.attach(request)).overflow:
            patience_s = self._vast.patience_s
        # 3. Reserve it in its team's limits. The record settles that at its end.
        if request.team.has_limit:
            await record.reserve(request)
        client_reply = ClientReply(context, 0 if supervisor else self._keep_alive_s)
        try:
            while True:
                # 4. Lease a worker, in its team's turn. Leaving this block releases it.
                with (supervisor or self._queue).lease(request) as lease:
                    context.trace.step("queue")
                    attempt = await lease.wait()
                    if supervisor:
                        await supervisor.before_attempt(request, attempt)
                    record.begin_attempt(attempt, request.retries.moves)
                    # 5. Send the request, and relay the reply as it arrives.
                    result = lease.result = await self._workers.send(request, attempt, client_reply)
                    lease.engine_s = record.end_attempt(attempt, result, client_reply.seam)
                if supervisor:
                    await supervisor.after_attempt(result)

                # 6. Decide what follows from the result.
                now, availability_for = time.monotonic(), self._scheduler.availability_for
                match decide(request, attempt, result, now, availability_for, patience_s):
                    case Finish(status):
                        break
                    case Retry(retried, backoff_s):
                        request = retried
                        await self._queue.back_off(backoff_s)
                    case Fail(error):
                        raise error or self._scheduler.why_unavailable(request, now)
                    case Cancel():  # this is how aiohttp expects a departed client's task to end
                        raise asyncio.CancelledError
        except HttpError as failure:
            # This request may be what kills engines. If its client sent it again, it would get
            # its two moves anew.
            if request.retries.moves:
                failure.headers = {**(failure.headers or {}), **DO_NOT_REPEAT}
            if not client_reply.has_begun:
                raise
            # The traceback is in a reference cycle that would keep the body in memory.
            failure.__traceback__ = None
            await client_reply.end_with(failure)
            status = failure.status
        finally:
            client_reply.stop_keep_alives()
        record.finish(status, client_reply.first_byte_at)
