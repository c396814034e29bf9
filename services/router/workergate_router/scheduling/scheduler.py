"""The scheduler picks a request's worker, and counts the request as that worker's load."""

import math
import time
from typing import Any

from msgspec.structs import replace

from workergate.http.errors import HttpError
from workergate_router.attempt import Attempt, NotStarted, Result
from workergate_router.errors import RETRY_SOON
from workergate_router.fleet.catalog import Choice
from workergate_router.fleet.endpoint import RentedWorker
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Availability
from workergate_router.fleet.worker import Worker
from workergate_router.request import GatewayRequest
from workergate_router.scheduling import affinity
from workergate_router.scheduling.estimate import estimate
from workergate_router.teams.model_access import choose_for

# A PyWorker reports each refusal as load, for which Vast rents. Vast's client waits this long too.
_PYWORKER_COOLDOWN_S = 2


class Scheduler:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._by_prefix = affinity.AffinityMap()

    def model_and_pools(self, request: GatewayRequest) -> Choice:
        """Return the request's model, and the pools that serve it. Raise HttpError if none may."""
        return choose_for(request.team, self._fleet.catalog, request.path, request.payload.model)

    def likely_worker(self, request: GatewayRequest) -> Worker | None:
        """Return the worker that is best for the request now, available or not."""
        own = self._best(request, self.model_and_pools(request))[0]
        return own or (request.overflow.endpoint.latest if request.overflow else None)

    def acquire(
        self, request: GatewayRequest, now: float, *, is_teams_first: bool = False
    ) -> Attempt | None:
        """Give the request to the best worker, if one has room. It may raise HttpError."""
        choice = self.model_and_pools(request)
        worker, availability = self._best(request, choice)
        if worker is None or availability > Availability.FULL:
            return None
        # Where the worker gives out the turns, other teams' requests may wait there for long.
        needs_room = not (is_teams_first and worker.slots.worker_decides_turns)
        if (
            availability is Availability.FULL
            and needs_room
            and worker.route(request.path).takes_slot
        ):
            return None
        worker = self._prefer_cache(request, choice, worker)
        # Past the deadline, a worker that has not refused the request yet still gets an ordinary
        # attempt. Returning to one that has refused it is the final attempt.
        is_final = now >= request.deadline and worker.id in request.retries.refused_by
        return self._begin(request, choice, worker, now, is_final=is_final)

    def slot_deadline(self, request: GatewayRequest) -> float | None:
        """Return until when the request may wait for a slot: as long as it could at its worker.

        Return None if it is not just a slot that it lacks, but a working worker.
        """
        try:
            worker, availability = self._best(request, self.model_and_pools(request))
        except HttpError:
            return None
        if worker is None or availability > Availability.COOLING_DOWN:
            return None
        if not (worker.slots.are_full and worker.route(request.path).takes_slot):
            return None
        max_wait_s = worker.route(request.path).max_wait_s
        return math.inf if max_wait_s is None else request.deadline + max_wait_s

    def acquire_final(self, request: GatewayRequest, now: float) -> Attempt:
        """Give a request whose wait is over to the best worker, even one that has no room.

        If that worker refuses it, the worker reports it as rejected load. Raise HttpError if no
        worker can be tried.
        """
        choice = self.model_and_pools(request)
        worker, availability = self._best(request, choice)
        # A worker without an offer is Vast's PyWorker. It reports every refusal, so a final attempt
        # would count the request once more.
        if worker is None or availability > Availability.COOLING_DOWN or not worker.has_offer:
            raise self.why_unavailable(request, now)
        worker = self._prefer_cache(request, choice, worker)
        return self._begin(request, choice, worker, now, is_final=True)

    def begin_rented(
        self, request: GatewayRequest, worker: RentedWorker, ticket: dict[str, Any]
    ) -> Attempt:
        """Give the request to the worker that a ticket from Vast names."""
        assert request.overflow
        endpoint, now = request.overflow.endpoint, time.monotonic()
        pinned = rented_pin(request)
        # Vast cannot be asked for one worker, but its signature holds for any request to that one.
        if pinned and pinned.has_offer and not pinned.is_unreachable:
            worker = pinned
            ticket = ticket | {name: pinned.ticket.get(name) for name in ("url", "signature")}
        choice, is_final = Choice(endpoint.model, []), now >= request.deadline
        return replace(self._begin(request, choice, worker, now, is_final=is_final), ticket=ticket)

    def release(
        self, request: GatewayRequest, attempt: Attempt, result: Result | None, now: float
    ) -> None:
        """Take the request out of its worker's load. `result` is None after an exception."""
        worker = attempt.worker
        worker.slots.change(-attempt.slots, now)
        worker.end_request(request.request_idx)
        if not isinstance(result, NotStarted):
            worker.slow_start.record_finish()
        elif result.error and result.is_refusal:
            # Other teams may be shown `last_refusal`, and the worker's text may quote this request.
            worker.last_refusal = result.error.status, f"worker {worker.id} refuses requests"
            shortest_s = _PYWORKER_COOLDOWN_S if attempt.ticket and not worker.has_offer else 0
            worker.slow_start.cool_down(now + max(result.cooldown_s, shortest_s))
        self._fleet.update(worker, now)

    def availability_for(self, request: GatewayRequest) -> Availability:
        """Return the state of the best worker that the request may go to."""
        try:
            return self._best(request, self.model_and_pools(request))[1]
        except HttpError:
            return Availability.NOT_READY

    def has_working_worker(self, request: GatewayRequest) -> bool:
        """Return whether one of the router's own workers can take the request, at least later."""
        return self.availability_for(request) <= Availability.COOLING_DOWN

    def model_for(self, request: GatewayRequest) -> str:
        """Return the fleet's name for the request's model, or "" if there is none."""
        try:
            return self.model_and_pools(request).model
        except HttpError:
            return ""

    def why_unavailable(self, request: GatewayRequest, now: float) -> HttpError:
        """Return the error for a request that no worker has taken by its deadline."""
        fleet, choice = self._fleet, self.model_and_pools(request)
        worker, availability = self._best(request, choice)
        if request.overflow and availability > Availability.COOLING_DOWN:
            endpoint = request.overflow.endpoint
            refusal = request.retries.last_refusal
            why = endpoint.status or ("its workers are busy" if refusal else "it does not answer")
            return HttpError(503, f"Vast has no worker for {endpoint.model}: {why}", RETRY_SOON)
        may_come = (
            request.path in fleet.catalog.paths or choice.model in fleet.catalog.awaited_models
        )
        if not may_come and fleet.has_a_ready_worker:
            return HttpError(404, f"no worker serves {request.path:.100}")
        if worker is None or availability is Availability.NOT_READY:
            why = fleet.why_not_ready(now, choice.model, for_operator=request.key.is_operator)
            return HttpError(503, why, RETRY_SOON)
        wait_s = math.ceil(max(worker.slow_start.cooldown_ends_at - now, 1))
        own = None if availability is Availability.UNREACHABLE else request.retries.last_refusal
        return HttpError(*(own or worker.last_refusal), {"Retry-After": str(wait_s)})

    def _best(self, request: GatewayRequest, choice: Choice) -> tuple[Worker | None, Availability]:
        """Return the worker that the request is pinned to, or else the one with the least wait."""
        fleet = self._fleet
        if request.overflow and rented_pin(request):
            return None, Availability.NOT_READY
        if (avoided := request.retries.avoided) is not None and request.pinned_worker_id is None:
            other = fleet.best_except(choice.pools, (*request.retries.excluded, avoided))
            if other[1] is Availability.AVAILABLE:
                return other
        if request.retries.excluded:
            return fleet.best_except(choice.pools, request.retries.excluded)
        if request.pinned_worker_id is not None:
            worker, availability = fleet.member(request.pinned_worker_id, choice.pools)
            if worker:
                return worker, availability
        return fleet.best(choice.pools)

    def _prefer_cache(self, request: GatewayRequest, choice: Choice, best: Worker) -> Worker:
        """Return the worker that has the prompt's prefix cached if that pays, or else `best`.

        The prefix is remembered for the worker that is returned.
        """
        if len(self._fleet) == 1 or best.id == request.pinned_worker_id:
            return best
        prompt = request.payload.prompt(best.route(request.path))
        hashes = affinity.prefix_hashes(choice.model, prompt)
        is_free_to_choose = not (request.retries.excluded or request.retries.moves)
        if is_free_to_choose and (seen := affinity.last_seen(self._by_prefix, hashes)):
            cached, availability = self._fleet.member(seen[0], choice.pools)
            is_working = availability <= Availability.FULL
            if cached and is_working and affinity.is_worth_waiting_for(cached, best, seen[1]):
                best = cached
        if hashes:
            self._by_prefix.put(hashes, best.id)
        return best

    def _begin(
        self, request: GatewayRequest, choice: Choice, worker: Worker, now: float, *, is_final: bool
    ) -> Attempt:
        route = worker.route(request.path)
        workload, answers = estimate(request.payload, route, worker.offer)
        slots = 0
        if route.takes_slot:
            slots = min(answers, worker.slots.concurrency) or 1
        worker.slots.change(slots, now)
        self._fleet.begin_request(worker, request.request_idx, workload, now)
        engine_s_per_slot = worker.slots.engine_s_per_slot(now)
        return Attempt(worker, choice.model, route, is_final, workload, slots, engine_s_per_slot)


def rented_pin(request: GatewayRequest) -> RentedWorker | None:
    """Return the worker on Vast that has the request's previous response, if one has."""
    if request.overflow is None or request.pinned_worker_id is None:
        return None
    return request.overflow.endpoint.workers.get(request.pinned_worker_id)
