"""The steps that a request and a job both take. `gate.py` shows their order."""

import logging
import time
from collections.abc import Awaitable
from typing import NoReturn

from msgspec import Raw

from workergate.bus.events import Closed, Kind, Opened
from workergate.errors import PayloadError
from workergate.http.bodies import Reservation, out_of_buffer
from workergate.http.context import RequestContext
from workergate.http.errors import Cause, HttpError, malformed
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate.vast.extensions import WILL_RETRY_HEADER
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.admission.queue import RequestQueue
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.admission.rules import Admission
from workergate_proxy.engine.exchange import ExchangeResult, Exchanges, Onward, ResponseWriter
from workergate_proxy.engine.hook_threads import HookThreads
from workergate_proxy.engine.hosted_file import HostedWorker, Origin
from workergate_proxy.metering.meter import Meter
from workergate_proxy.metering.request_cost import RequestCost
from workergate_proxy.tickets.envelope import AnyTicket, cost_of

log = logging.getLogger(__name__)

_WORTH_A_THREAD_BYTES = 200_000
_COPIES_WHILE_DECODING = 2


class Steps:
    def __init__(
        self,
        *,
        hooks: HookThreads,
        file: HostedWorker | None,
        meter: Meter,
        readiness: Readiness,
        admission: Admission,
        exchanges: Exchanges,
        journal: Journal,
    ) -> None:
        self._hooks = hooks
        self._file = file
        self._meter = meter
        self._readiness = readiness
        self._admission = admission
        self._exchanges = exchanges
        self._journal = journal
        self._unmeasured: list[tuple[Closed, RequestCost, ExchangeResult, float]] = []
        journal.before_taking = self._measure
        self._log_each = log.isEnabledFor(logging.DEBUG)

    async def prepare(
        self,
        route: LoadedRoute,
        payload: Raw,
        body: bytes | bytearray,
        reservation: Reservation,
        origin: Origin,
    ) -> EngineRequest | HttpError:
        """Raises the refusal of a bad payload. Returns one that is to be accounted as demand."""
        try:
            if self._file and route.path in self._file.steps:
                if not self._readiness.engine_is_ready:
                    return self._readiness.refusal()
                return await self._file.prepare(route.path, payload, body, origin)
            if not route.prepares_at_once:
                return await route.prepared(payload)
            if not route.spec.parse_in_thread or len(payload) < _WORTH_A_THREAD_BYTES:
                return route.prepare(payload)
            async with self._hooks.one_at_a_time():
                if not reservation.grow(_COPIES_WHILE_DECODING * len(payload)):
                    return out_of_buffer()
                return await self._hooks.run(lambda: route.prepare(payload))
        except PayloadError as error:
            raise malformed({"payload": str(error)}) from None
        except HttpError as refusal:
            if refusal.cause is not Cause.NOT_READY:
                raise
            return refusal

    def admit(
        self,
        route: LoadedRoute,
        request: EngineRequest | HttpError,
        tab: RequestCost | None,
        kind: Kind,
        ticket: AnyTicket,
        reservation: Reservation,
        context: RequestContext,
    ) -> tuple[EngineRequest, Opened]:
        score, journal, index = self._readiness.score, self._journal, ticket.request_idx
        if isinstance(request, HttpError):
            self._refuse(request, context, kind, index, cost_of(ticket))
        workload = tab.workload if tab else request.workload
        if not score:
            self._refuse(self._readiness.refusal(), context, kind, index, workload)
        if not reservation.keep(
            request.keeps_original * reservation.body_bytes + request.copied_bytes
        ):
            self._refuse(out_of_buffer(), context, kind, index, workload)
        now = time.monotonic()
        late_by_s = self._meter.late_by_s(tab, now) if tab and self._meter.target else 0
        max_queue_s = route.max_queue_time
        if kind is not Kind.JOB:
            max_queue_s = self._admission.longest_queue_s(
                max_queue_s, workload, journal.in_flight, score
            )
        if refusal := self._admission.refusal(
            workload, journal.in_flight, journal.load, score, now, late_by_s, max_queue_s
        ):
            self._refuse(refusal, context, kind, index, workload)
        return request, journal.open(kind, index, workload, time.time())

    def _refuse(
        self,
        refusal: HttpError,
        context: RequestContext,
        kind: Kind,
        index: int | None,
        workload: float,
    ) -> NoReturn:
        if WILL_RETRY_HEADER in context.request.headers:
            raise refusal
        self._journal.refuse(refusal, kind, index, workload)

    def exchange(
        self,
        route: LoadedRoute,
        request: EngineRequest,
        tab: RequestCost | None,
        queue: RequestQueue,
        recipient: ResponseWriter,
        onward: Onward,
    ) -> Awaitable[ExchangeResult]:
        """For one that has its place in `queue`, which this gives back."""
        if tab is None:
            return self._exchanges.run(route, request, recipient, queue.release, onward)

        def on_engine_free() -> None:
            self._meter.stop(tab, time.monotonic())
            queue.release()

        self._meter.start(tab, time.monotonic())
        return self._exchanges.run(route, request, recipient, on_engine_free, onward, tab)

    def settle(
        self,
        path: str,
        entry: Opened,
        tab: RequestCost | None,
        ending: ExchangeResult,
        entered_at: float,
        started_at: float,
    ) -> None:
        # The accounts hold epoch times, but durations must not change when the clock is set.
        epoch, now = entry.entered_at - entered_at, time.monotonic()
        end = self._journal.close(
            entry,
            ending.outcome,
            started_at and max(epoch + started_at, entry.entered_at),
            ending.first_byte_at and epoch + ending.first_byte_at,
            epoch + now,
        )
        if tab:
            self._unmeasured.append((end, tab, ending, now))
        if self._log_each:
            about = {"request_idx": entry.request_idx}
            log.debug("%s ended: %s", path, ending.outcome.name.lower(), extra=about)

    def _measure(self) -> None:
        """A batch at a time, which is far cheaper than one by one."""
        unmeasured, self._unmeasured = self._unmeasured, []
        for end, tab, ending, now in unmeasured:
            end.actual_cost = self._meter.settle(tab, ending, now)
