"""This is a request's path through the gateway: authenticate, parse, lease, send and decide."""

import asyncio
import time

from aiohttp import web

from workergate.http.bodies import BodyBudget
from workergate.http.context import RequestContext
from workergate.http.errors import HttpError
from workergate.http.forwarding import refuse_query
from workergate.settings import RouterSettings
from workergate_router.fleet.fleet import Fleet
from workergate_router.gateway.jobs import Jobs
from workergate_router.gateway.parsing import RequestParser, read_body
from workergate_router.gateway.record import RequestRecord
from workergate_router.gateway.retry import Cancel, Fail, Finish, Retry, decide
from workergate_router.queueing.queue import RequestQueue
from workergate_router.reply import ClientReply
from workergate_router.request import JOB_ROUTES, SUBMIT_PATH, GatewayRequest
from workergate_router.scheduling.scheduler import Scheduler
from workergate_router.targets.local_workers import LocalWorkers
from workergate_router.teams.keys import KeyRegistry
from workergate_router.teams.usage import Usage


class Gateway:
    def __init__(
        self,
        *,
        settings: RouterSettings,
        keys: KeyRegistry,
        body_budget: BodyBudget,
        parser: RequestParser,
        fleet: Fleet,
        queue: RequestQueue,
        scheduler: Scheduler,
        workers: LocalWorkers,
        usage: Usage,
    ) -> None:
        self._keep_alive_s = settings.stream_ping_seconds
        self._keys = keys
        self._body_budget = body_budget
        self._parser = parser
        self._fleet = fleet
        self._queue = queue
        self._scheduler = scheduler
        self._workers = workers
        self._usage = usage
        self._jobs = Jobs(fleet, workers)

    def handles(self, path: str) -> bool:
        """Return whether a worker serves the path, or one that has yet to join might."""
        fleet = self._fleet
        fleet.advance(time.monotonic())
        if path in fleet.catalog.paths or path in JOB_ROUTES:
            return True
        # The routes of a model are unknown until its first worker has joined.
        may_be_served_later = fleet.catalog.awaited_models or (
            path.startswith("/v1/") and not fleet.has_a_ready_worker
        )
        return bool(may_be_served_later) and not path.startswith("/v1/models")

    async def serve(self, context: RequestContext) -> web.StreamResponse:
        # 1. Authenticate. From here on the request is recorded once, however it ends.
        key = self._keys.authenticate(context.request)
        path = context.request.path
        # A worker's own route of the same name comes before a job route.
        job_path = None if path in self._fleet.catalog.paths else JOB_ROUTES.get(path)
        record = RequestRecord(context, key, self._usage, self._fleet, self._scheduler)
        with record, self._body_budget.reserve() as reservation:
            # 2. Parse. `reservation` reserves the body's memory until the request ends.
            body = await read_body(context.request, reservation)
            if job_path is None:
                await self._forward(self._parser.request(key, path, body), context, record)
            elif job_path == SUBMIT_PATH:
                refuse_query(context.request)
                async with self._jobs.pin(self._parser.job(key, body), record) as request:
                    await self._forward(request, context, record)
            else:
                record.status = await self._jobs.look_up(job_path, body, context)
        return context.response

    async def _forward(
        self, request: GatewayRequest, context: RequestContext, record: RequestRecord
    ) -> None:
        """Try workers until the client has a reply. An error is raised if no reply has begun."""
        record.begin(request)
        client_reply = ClientReply(context, self._keep_alive_s)
        try:
            while True:
                # 3. Lease a worker. Leaving this block releases it.
                with self._queue.lease(request) as lease:
                    context.trace.step("queue")
                    attempt = await lease.wait()
                    # 4. Send the request, and relay the reply as it arrives.
                    result = lease.result = await self._workers.send(request, attempt, client_reply)
                record.add(attempt, result)

                # 5. Decide what follows from the result.
                now = time.monotonic()
                match decide(request, attempt, result, now, self._scheduler.has_worker_for):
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
            if not client_reply.has_begun:
                raise
            # The traceback is in a reference cycle that would keep the body in memory.
            failure.__traceback__ = None
            await client_reply.end_with(failure)
            status = failure.status
        finally:
            client_reply.stop_keep_alives()
        record.finish(status, client_reply.first_byte_at)
