"""A request's path through the gateway, which gets the ticket and calls the worker for the client.

A request is tried again only when it surely did not start: no connection, a 429 or a 503.
"""

import asyncio
import logging
import time

from aiohttp import web

from workergate.http.bodies import Bodies, Room, out_of_buffer
from workergate.http.client import Client
from workergate.http.forwarding import header_lines, refuse_query, with_query
from workergate.http.refusals import Refusal
from workergate.http.upstream import UnreachableError, UpstreamConnection, UpstreamError
from workergate.runtime.logs import Throttle
from workergate.settings import Settings
from workergate.vast.additions import WILL_RETRY_HEADER, OfferedRoute
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Obstacle
from workergate_router.fleet.worker import Worker
from workergate_router.gateway.call import Call
from workergate_router.gateway.forms import MOST_GROWTH, form_as_json
from workergate_router.gateway.jobs import JOB_ROUTES, SUBMIT, Jobs, Submission
from workergate_router.gateway.line import Line
from workergate_router.gateway.links import Links, failure_of
from workergate_router.gateway.placement import Placement
from workergate_router.gateway.relay import Relay
from workergate_router.gateway.usage import Usage
from workergate_router.gateway.worker_errors import (
    NOT_STARTED,
    WorkerError,
    read_error,
)
from workergate_router.inbound import DO_NOT_REPEAT, RefusalError
from workergate_router.keys.registry import Keys

log = logging.getLogger(__name__)

_WILL_RETRY = f"{WILL_RETRY_HEADER}: 1\r\n".encode()
_RESPONSES = "/v1/responses"
_CLIENT_LEFT = 499  # nginx's number for it
_UNSERVED = (*NOT_STARTED, _CLIENT_LEFT)


class Gateway:
    def __init__(
        self,
        *,
        settings: Settings,
        keys: Keys,
        bodies: Bodies,
        fleet: Fleet,
        placement: Placement,
        line: Line,
        issuer: TicketIssuer,
        links: Links,
        usage: Usage,
    ) -> None:
        self._settings = settings
        self._keys = keys
        self._bodies = bodies
        self._fleet = fleet
        self._placement = placement
        self._line = line
        self._issuer = issuer
        self._links = links
        self._usage = usage
        self._jobs = Jobs(fleet, links)
        self._throttle = Throttle(log)
        self._log_each = log.isEnabledFor(logging.DEBUG)

    def takes(self, path: str) -> bool:
        """Until a model has a worker, nobody knows which routes it will bring."""
        fleet = self._fleet
        fleet.advance(time.monotonic())
        if path in fleet.catalog.paths or path in JOB_ROUTES:
            return True
        may_come = fleet.catalog.absent or (
            path.startswith("/v1/") and not fleet.has_a_ready_worker
        )
        return bool(may_come) and not path.startswith("/v1/models")

    async def serve(self, client: Client) -> web.StreamResponse:
        path, began_at = client.request.path, time.monotonic()
        key = self._keys.require(client.request)
        is_offered = path in self._fleet.catalog.paths  # a worker's own route comes first
        job_route = None if is_offered else JOB_ROUTES.get(path)
        route = path if is_offered or job_route else ""
        client.trail.begin("gateway", route, client.request)
        client.trail.note("key", key.name)
        call, status = None, _CLIENT_LEFT
        with self._bodies.room() as room:
            try:
                body = await self._read(client, room)
                if job_route is None:
                    call = Call(path, body, key, *self._take_place(client))
                    status = await self._answer(call, client, began_at)
                elif job_route == SUBMIT:
                    refuse_query(client.request)
                    call = Submission(body, key, *self._take_place(client))
                    async with self._jobs.following_its_key(call):
                        status = await self._answer(call, client, began_at)
                else:
                    status = await self._jobs.pass_on(job_route, body, client)
            except RefusalError as refusal:
                status = refusal.status
                raise
            except Refusal as refusal:
                status = RefusalError.of(refusal).status
                raise
            finally:
                model = call.model if call else ""
                route = route or (path if path in self._fleet.catalog.paths else "")
                self._usage.note_request(model, key.name, route, status)
                if call and status in _UNSERVED and call.sent_to is None and not call.is_reported:
                    self._fleet.note_unserved(model, time.monotonic())
                client.trail.note("model", model)
                if self._log_each:
                    about = {"request_idx": client.request_idx}
                    log.debug("%s of key %s ended: %d", route, key.name, status, extra=about)
        return client.response

    async def _read(self, client: Client, room: Room) -> bytes | bytearray:
        request = client.request
        body = await room.read(request)
        content_type = request.headers.get("Content-Type", "")
        if content_type[:19].lower() == "multipart/form-data":
            if not room.grow(MOST_GROWTH * len(body)):
                raise out_of_buffer()
            body = await form_as_json(content_type, body)
        if not room.keep(len(body)):
            raise out_of_buffer()
        return body

    def _take_place(self, client: Client) -> tuple[int, float]:
        """In the line, and until when it may wait there."""
        client.request_idx = self._issuer.new_request_idx()
        return client.request_idx, time.monotonic() + self._settings.gateway_retry_seconds

    async def _answer(self, call: Call, client: Client, began_at: float) -> int:
        """The status to count, once the client has its reply. Raises RefusalError before that."""
        relay = Relay(client, self._settings.stream_ping_seconds)
        try:
            status = await self._try_workers(call, client, relay)
        except RefusalError as refusal:
            if not relay.has_begun:
                raise
            await relay.end_with(refusal)
            status = refusal.status
        except (asyncio.CancelledError, ConnectionError):
            if not relay.has_said_all:
                raise asyncio.CancelledError from None
            status = client.response.status
        finally:
            relay.stop_pinging()
            self._placement.discharge(call, now := time.monotonic(), made_room=True)
            self._line.move()
        if status < 300 and call.target == call.path:
            first_byte_s = (relay.first_byte_at or now) - began_at
            self._usage.note_times(call.model, call.key.name, first_byte_s, now - began_at)
        elif status >= 500:
            client.trail.note_failure()
        return status

    async def _try_workers(self, call: Call, client: Client, relay: Relay) -> int:
        while True:
            client.trail.step("queue")
            await self._line.wait(call)
            worker, is_last = self._worker_for(call)
            client.trail.step("call", worker.inner_url, call.target)
            client.trail.note("worker", worker.id)
            try:
                return await self._call(call, worker, client, relay, is_last=is_last)
            except UnreachableError as error:
                self._links.leave(self._links.to(worker), failure_of(error))
                pause_s = 0.0
            except WorkerError as error:
                if call.target == SUBMIT and (error.has_no_room_for_jobs or error.status == 404):
                    call.passed_over += (worker.id,)
                    self._placement.discharge(call, time.monotonic())
                    if is_last or self._placement.best(call)[1] > Obstacle.RESTING:
                        raise
                    continue
                if error.status not in NOT_STARTED:
                    raise
                pause_s = self._note_refusal(call, worker, error)
                if is_last:
                    call.is_reported = True
                    self._placement.discharge(call, time.monotonic())
                    raise
            except UpstreamError as error:
                message = f"{error}; the request may have started, so it was not sent again"
                self._throttle.warn("broken", message, call.request_idx)
                raise RefusalError(502, message, DO_NOT_REPEAT) from None
            call.refused_by.append(worker.id)
            self._placement.discharge(call, now := time.monotonic())
            if is_last:
                raise self._placement.why_not(call, now)
            if pause_s:
                await self._line.step_out(min(pause_s, call.deadline - now))

    def _worker_for(self, call: Call) -> tuple[Worker, bool]:
        """And whether this is the last try, the one that a worker books if it refuses."""
        now = time.monotonic()
        if call.worker:
            return call.worker, now >= call.deadline and call.worker.id in call.refused_by
        worker, obstacle = self._placement.best(call)
        # An older worker has booked each refusal already.
        if not worker or obstacle > Obstacle.RESTING or not worker.says_what_it_serves:
            raise self._placement.why_not(call, now)
        self._placement.charge(call, worker, now)
        return worker, True

    def _note_refusal(self, call: Call, worker: Worker, refusal: WorkerError) -> float:
        """For how long the call steps out of the line."""
        call.refusal = refusal.status, str(refusal)
        # A refusal's words may quote the request, and the next caller may be of another team.
        worker.refusal = refusal.status, f"worker {worker.id} refuses requests"
        worker.pace.rest(time.monotonic() + refusal.rest_s)
        if not refusal.is_the_engines:
            return 0
        # Unless the engine is merely busy, the cause may be the request, which blocks the others.
        is_busy = refusal.status == 429 and len(worker.calls) > 1
        times = min(call.refused_by.count(worker.id), 10)
        steps_out = times and worker.says_what_it_serves and not is_busy
        return refusal.rest_s * 2.0**times if steps_out else 0

    async def _call(
        self, call: Call, worker: Worker, client: Client, relay: Relay, *, is_last: bool
    ) -> int:
        link, route = self._links.to(worker), worker.route(call.path)
        ticket = self._issuer.for_gateway(worker, call.cost, call.request_idx, call.key)
        headers = client.trail.header_lines() + (b"" if is_last else _WILL_RETRY)
        is_job = call.target != call.path
        target = call.target
        if not is_job:
            target = with_query(target, client.request)
            headers += header_lines(client.request, route.headers)
        is_standard = is_job or call.path.startswith("/v1/")
        sent: list[UpstreamConnection] = []

        def on_sent(connection: UpstreamConnection) -> None:
            sent.append(connection)
            link.open.add(connection)
            call.sent_to = worker.id
            if call.streams and is_standard and route.prompt and not is_job:
                relay.expect_a_stream()

        try:
            body = call.envelope(ticket, route)
            try:
                reply = await link.request(
                    "POST", target, "application/json", body, headers, on_sent
                )
            except asyncio.CancelledError:
                if sent and not is_job:  # the engine may have been reading its prompt
                    self._usage.note_tokens(call, worker.offer, route, relay.tally)
                raise
            is_ours = reply.status in (401, *NOT_STARTED)
            if is_ours or (reply.status >= 400 and is_standard):
                call.sent_to = None
                raise await read_error(reply)
            if is_job:
                self._placement.leave_with_worker(call)
                return reply.status if await relay.pass_on(reply) else 502
            return await self._relay(reply, call, worker, route, client, relay)
        finally:
            relay.may_begin_early = False
            for connection in sent:  # if the client has left, this is what tells the worker
                link.open.discard(connection)
                link.release(connection)

    async def _relay(
        self,
        reply: UpstreamConnection,
        call: Call,
        worker: Worker,
        route: OfferedRoute,
        client: Client,
        relay: Relay,
    ) -> int:
        if relay.has_begun and not reply.content_type.startswith("text/event-stream"):
            raise RefusalError(502, f"worker {worker.id} did not answer with a stream")
        if reply.status >= 500:
            client.own_headers |= DO_NOT_REPEAT

        def on_first(piece: bytes) -> None:
            if call.path == _RESPONSES:
                self._placement.note_response(worker, piece)

        try:
            if await relay.pass_on(reply, on_first):
                return reply.status
        finally:
            if reply.status < 300:
                self._usage.note_tokens(call, worker.offer, route, relay.tally)
        self._throttle.warn("cut", f"worker {worker.id} broke off its reply", call.request_idx)
        return 502
