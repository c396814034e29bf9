"""/route/ gives a team a ticket, within the same limits, models and bill as the gateway's.

A ticket's request passes no router, so its worker reports what it has used.
"""

import time
from collections.abc import Collection
from typing import Any

from workergate.http.context import RequestContext
from workergate.http.errors import HttpError
from workergate.profiles.routes import MAX_WORKLOAD
from workergate_router.control_plane.tickets import TicketIssuer
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Pool
from workergate_router.identity import ENDPOINT_NAME
from workergate_router.teams.key_file import Key
from workergate_router.teams.limiter import Limiter
from workergate_router.teams.limits import TokenClaim
from workergate_router.teams.model_access import choose_for, no_access
from workergate_router.teams.registry import TeamRegistry
from workergate_router.teams.team import Team
from workergate_router.teams.usage import Usage

_ADVICE = "send the request to the router itself, at the same route"


class TicketDesk:
    def __init__(
        self,
        fleet: Fleet,
        issuer: TicketIssuer,
        teams: TeamRegistry,
        limiter: Limiter,
        usage: Usage,
        models_on_vast: Collection[str],
    ) -> None:
        self._fleet = fleet
        self._issuer = issuer
        self._teams = teams
        self._limiter = limiter
        self._usage = usage
        self._models_on_vast = models_on_vast

    async def answer(
        self, key: Key, cost: float, model: str | None, retried: int | None, context: RequestContext
    ) -> dict[str, Any]:
        """Return a ticket, or why no worker is ready. `retried` is a retry's `request_idx`."""
        team = self._teams.of(key)
        if team.has_token_limit:  # nothing shows how many tokens a ticket's request will use
            raise HttpError(
                403, f"the team {team.name} has a token limit, so it gets no tickets; {_ADVICE}"
            )
        if not team.has_limit:
            return self._ticket(key, team, cost, model, retried)
        hold, answer = await self._limiter.reserve(team, TokenClaim(), context), {}
        try:
            return (answer := self._ticket(key, team, cost, model, retried))
        finally:
            self._limiter.settle(hold, 0 if "url" in answer else None)

    def _ticket(
        self, key: Key, team: Team, cost: float, model: str | None, retried: int | None
    ) -> dict[str, Any]:
        fleet, now = self._fleet, time.monotonic()
        fleet.advance(now)
        request_idx, pools = retried or self._issuer.new_request_idx(), self._pools_for(team, model)
        # Vast's client names no model, so a retry tries another: its last may have been wrong.
        worker = fleet.route(cost, now, pools, any_model=bool(retried) and model is None)
        if worker is None:
            wanted = fleet.catalog.choose(None, model).model
            fleet.record_unserved(wanted, now, requests=0 if retried else 1)
            why = fleet.why_not_ready(now, model or "", for_operator=key.is_operator)
            answer = {"endpoint": ENDPOINT_NAME, "request_idx": request_idx, "status": why}
            # The router hands out none of Vast's tickets, because they can be reused unbilled.
            if wanted in self._models_on_vast:
                answer |= {"status": f"{why}; for Vast's workers, {_ADVICE}", "use_gateway": True}
            return answer
        if not worker.offer.reports_usage:  # Vast's PyWorker, whose tickets can be reused
            if team.is_restricted:
                raise HttpError(
                    403, f"worker {worker.id} cannot hold a team to its limits; {_ADVICE}"
                )
            engine_s = min(cost, MAX_WORKLOAD) / worker.status.max_perf
            self._usage.record(team.name, fleet.model_of(worker), None, engine_s)
        models = list(filter(team.may_use, fleet.catalog.listed))
        return self._issuer.for_client(worker, cost, request_idx, key, team, models)

    def _pools_for(self, team: Team, model: str | None) -> list[Pool]:
        """Return the pools that have the model. A ticket opens all of its worker's models."""
        catalog = self._fleet.catalog
        if team.models is None:
            return catalog.choose(None, model).pools
        pools = (
            choose_for(team, catalog, None, model) if model else catalog.choose(None, None)
        ).pools
        allowed = [
            pool for pool in pools if all(map(team.may_use, catalog.models_of(pool) or [""]))
        ]
        if pools and not allowed:
            raise no_access(team)
        return allowed
