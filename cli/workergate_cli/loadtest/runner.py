"""This module sends an open-loop load: each request starts when due, even if others are open."""

import asyncio
import re
import time
from time import perf_counter as clock  # the loop's own may tick in whole milliseconds

import aiohttp

from workergate.runtime.service import cancel_until_ended, run_until_first_ends
from workergate.vast.client import ControlPlaneError, describe_error, error_excerpt
from workergate_cli.clients.tickets import NoWorkerError, TicketClient
from workergate_cli.loadtest.payloads import Traffic
from workergate_cli.loadtest.results import Plan, Request, Results, summarise

_STREAM_TYPES = ("text/event-stream", "application/x-ndjson")
# An engine reports a failure after status 200 as an event. Generated text cannot match, because no
# line begins inside a JSON string.
_ERROR_EVENT = re.compile(rb'^(?:error:|(?:data: ?)?\{\s*"error"\s*:\s*[{"]).*', re.MULTILINE)


class LoadTest:
    def __init__(self, client: TicketClient, plan: Plan, traffic: Traffic, wait_s: float) -> None:
        self._client = client
        self._plan = plan
        self._traffic = traffic
        self._wait_s = wait_s
        self._requests: list[Request] = []
        self._examples: dict[str, str] = {}
        self._open: set[asyncio.Task[None]] = set()
        self._ready_workers: list[tuple[float, int | None]] = []
        self._began = clock()
        self.ended = self.failed = 0

    @property
    def activity(self) -> str:
        ready = self._ready_workers[-1][1] if self._ready_workers else None
        workers = "?" if ready is None else ready
        return f"{len(self._open)} open, {self.failed} failed, ready workers: {workers}"

    async def run(self, stop: asyncio.Event) -> Results:
        """Run the test. Setting `stop` ends it early, with the results so far."""
        started_at, cpu_before = time.time(), time.process_time()
        self._ready_workers.append((0, await self._count_ready_workers()))
        self._began = clock()
        try:
            await run_until_first_ends(self._send_all(), self._watch_workers(), stop.wait())
        finally:
            await cancel_until_ended(self._open)
        return Results(
            started_at=started_at,
            plan=self._plan,
            summary=summarise(self._requests, time.process_time() - cpu_before),
            examples=self._examples,
            ready_workers=self._ready_workers,
            requests=self._requests,
        )

    async def _send_all(self) -> None:
        for index in range(self._plan.requests):
            payload, cost = next(self._traffic.payloads)
            due_s = index / self._plan.rps
            if (early_s := self._began + due_s - clock()) > 0 or index % 64 == 63:
                # Yield now and then even when late, so that replies are read.
                await asyncio.sleep(max(early_s, 0))
            task = asyncio.create_task(self._send(due_s, payload, cost))
            self._open.add(task)
            task.add_done_callback(self._open.discard)
        await asyncio.gather(*self._open)

    async def _send(self, due_s: float, payload: bytes, cost: float) -> None:
        began = clock()
        due = min(self._began + due_s, began)  # A timer may fire a little early.
        request = Request(due_s, late_s=began - due)
        self._requests.append(request)
        try:
            ticket = await self._client.ticket(cost, self._wait_s)
            request.worker, request.route_s = ticket["url"], clock() - began
            async with await self._client.send(ticket, self._traffic.route, payload) as reply:
                await self._read(reply, request, due)
            request.worker_s = clock() - began - request.route_s
        except NoWorkerError as error:
            self._fail(request, "no worker", str(error))
        except ControlPlaneError as error:
            self._fail(request, f"route {error.status or 'failed'}", str(error))
        except asyncio.TimeoutError:
            self._fail(request, "timeout", "no whole reply in time; see --timeout")
        except (aiohttp.ClientError, ValueError) as error:
            connected = not isinstance(error, aiohttp.ClientConnectorError | aiohttp.InvalidURL)
            outcome = "cut off" if connected else "unreachable"
            self._fail(request, outcome, f"{request.worker}: {describe_error(error)}")
        finally:
            request.latency_s = clock() - due
            self.ended += 1

    async def _read(self, reply: aiohttp.ClientResponse, request: Request, due: float) -> None:
        if not 200 <= reply.status < 300:
            return self._fail(request, str(reply.status), error_excerpt(await reply.read()))
        streamed = reply.content_type in _STREAM_TYPES
        while chunk := await reply.content.readany():
            if not streamed:
                continue
            # A chunk without JSON is a keep-alive comment.
            if request.first_token_s is None and b"{" in chunk:
                request.first_token_s = clock() - due
            if b"error" in chunk and (event := _ERROR_EVENT.search(chunk)):
                return self._fail(
                    request, "stream error", error_excerpt(event[0].removeprefix(b"data:"))
                )
        request.outcome, request.ok = str(reply.status), True
        return None

    def _fail(self, request: Request, outcome: str, message: str) -> None:
        request.outcome = outcome
        self._examples.setdefault(outcome, message)
        self.failed += 1

    async def _watch_workers(self) -> None:
        while True:
            await asyncio.sleep(1)
            count = await self._count_ready_workers()
            self._ready_workers.append((clock() - self._began, count))

    async def _count_ready_workers(self) -> int | None:
        try:
            return len(await self._client.ready_workers())
        except ControlPlaneError:
            return None
