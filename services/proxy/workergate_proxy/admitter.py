"""The admitter estimates a request's workload, and opens it in the accounts or refuses it.

A refusal for lack of capacity is accounted too, because it tells the autoscaler to add workers.
The exception is a refusal that the gateway will retry: that request may yet be served.
"""

import time
from collections.abc import Callable
from typing import NoReturn

from workergate.bus.events import Kind, Opened
from workergate.http.bodies import Reservation, out_of_buffer
from workergate.http.context import RequestContext
from workergate.http.errors import HttpError
from workergate.profiles.routes import EngineRequest, LoadedRoute
from workergate_proxy.accounting.journal import Journal
from workergate_proxy.accounting.team_loads import Sender
from workergate_proxy.admission.readiness import Readiness
from workergate_proxy.admission.rules import Admission
from workergate_proxy.admission.turns import Shares
from workergate_proxy.metering.meter import Meter
from workergate_proxy.metering.request_cost import RequestCost
from workergate_proxy.tickets.envelope import AnyTicket, declared_cost


class Admitter:
    def __init__(
        self,
        readiness: Readiness,
        rules: Admission,
        meter: Meter,
        journal: Journal,
        shares: Shares,
        stop_a_spare_request: Callable[[], bool],
        max_connections: int,
        max_body_bytes: int,
    ) -> None:
        self._readiness = readiness
        self._rules = rules
        self._meter = meter
        self._journal = journal
        self._shares = shares
        self._stop_a_spare_request = stop_a_spare_request
        self._room = max_connections, max_body_bytes

    def admit(
        self,
        route: LoadedRoute,
        prepared: EngineRequest | HttpError,
        kind: Kind,
        ticket: AnyTicket,
        reservation: Reservation,
        context: RequestContext,
        *,
        is_live: bool = True,
    ) -> tuple[EngineRequest, Opened, RequestCost | None]:
        """Return the request, its entry in the accounts and its estimated cost, or raise HttpError.

        `prepared` is an error if the worker had no capacity even to prepare the request.
        """
        journal, score = self._journal, self._readiness.score
        if isinstance(prepared, HttpError):
            self._refuse(prepared, kind, ticket, declared_cost(ticket), context)
        # Without a benchmark's costs there is no estimate, and the profile's workload is used.
        cost = self._meter.estimate(route, prepared)
        workload = cost.workload if cost else prepared.workload
        if not self._readiness.is_ready:
            self._refuse(self._readiness.refusal(), kind, ticket, workload, context)
        body_bytes = reservation.body_bytes if prepared.refers_to_client_body else 0
        body_bytes += prepared.copied_bytes
        if not reservation.keep(body_bytes):
            self._refuse(out_of_buffer(), kind, ticket, workload, context)

        in_flight, load, part, sender = journal.in_flight, journal.load, 1.0, None
        if journal.spare and is_live:
            in_flight -= len(journal.spare)
            load = max(load - sum(each.workload for each in journal.spare.values()), 0)
        if ticket.team and is_live and (shares := self._shares()):
            sender = Sender(ticket.team, ticket.gateway and kind is not Kind.JOB)
            share = shares.get(ticket.team, 1)
            if refusal := journal.teams.refusal(sender, body_bytes, *self._room):
                self._refuse(refusal, kind, ticket, workload, context)
            in_flight, load = journal.teams.ahead(sender, share, in_flight, load)
            part = load / journal.load if journal.load else 1

        now = time.monotonic()
        late_by_s = self._meter.late_by_s(cost, now, part) if cost and self._meter.target else 0
        max_queue_s = route.max_queue_time
        if kind is not Kind.JOB:  # no client waits on a connection for a job
            max_queue_s = self._rules.queue_time_limit_s(max_queue_s, workload, in_flight, score)
        refusal = self._rules.refusal(
            workload, in_flight, load, score, now, late_by_s, max_queue_s, part
        )
        # The engine's gauges count spare requests too, which must not keep a live one out.
        if refusal and not (is_live and self._stop_a_spare_request()):
            self._refuse(refusal, kind, ticket, workload, context)
        entry = journal.open(kind, ticket.request_idx, workload, time.time())
        if not is_live:
            journal.spare[entry.id] = entry
        if sender:
            journal.teams.open(entry, sender, share, body_bytes)
        return prepared, entry, cost

    def _refuse(
        self,
        refusal: HttpError,
        kind: Kind,
        ticket: AnyTicket,
        workload: float,
        context: RequestContext,
    ) -> NoReturn:
        if not context.gateway_will_retry:
            self._journal.record_refusal(refusal, kind, ticket.request_idx, workload)
        raise refusal
