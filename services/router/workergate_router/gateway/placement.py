"""Which worker gets a call now, if any. The time is passed in."""

import math

from workergate.payloads.response_ids import response_id
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Obstacle, Pool
from workergate_router.fleet.worker import Worker
from workergate_router.gateway import affinity
from workergate_router.gateway.call import Call
from workergate_router.inbound import RefusalError


def require_present(fleet: Fleet, holder_id: int) -> None:
    if fleet.is_missing(holder_id):
        message = f"worker {holder_id} has that job and is not reporting; it may come back"
        raise RefusalError(503, message, {"Retry-After": "1"})


class Placement:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._prompts = affinity.Recent()
        self._responses = affinity.Recent()

    def best(self, call: Call) -> tuple[Worker | None, Obstacle]:
        """Raises RefusalError if the fleet has no such model, or the call's job is out of reach."""
        fleet = self._fleet
        if call.holder_id is not None and fleet.has_yet_to_offer(call.holder_id, call.path):
            message = f"worker {call.holder_id} has that job and is not ready"
            raise RefusalError(503, message, {"Retry-After": "1"})
        call.model, pools = fleet.catalog.choose(call.path, call.name)
        if call.passed_over:
            return fleet.first_but(pools, call.passed_over)
        if call.holder_id is not None:
            require_present(fleet, call.holder_id)
        if (holder_id := self.holder_of(call)) is not None:
            holder, obstacle = fleet.member(holder_id, pools)
            if holder:
                return holder, obstacle
        soonest, obstacle = fleet.first(pools)
        if soonest and obstacle is Obstacle.NONE and len(fleet) > 1:
            return self._with_the_cache(call, soonest, pools), obstacle
        return soonest, obstacle

    def holder_of(self, call: Call) -> int | None:
        return self._responses.get(hash(call.follows)) if call.follows else call.holder_id

    def charge(self, call: Call, worker: Worker, now: float) -> None:
        call.worker = worker
        self._fleet.begin_call(worker, call.request_idx, call.cost, now)
        if call.marks:
            self._prompts.note(call.marks, worker.id)

    def discharge(self, call: Call, now: float, *, made_room: bool = False) -> None:
        if worker := call.worker:
            call.worker = None
            worker.end_call(call.request_idx)
            if made_room:
                worker.pace.note_room()
            self._fleet.update(worker, now)

    def leave_with_worker(self, call: Call) -> None:
        """For a job, whose load outlasts its call."""
        if worker := call.worker:
            call.worker = None
            worker.note_ticket(worker.drop_call(call.request_idx))

    def note_response(self, worker: Worker, first_piece: bytes) -> None:
        if name := response_id(first_piece):
            self._responses.note([hash(name)], worker.id)

    def why_not(self, call: Call, now: float) -> RefusalError:
        """For a call whose wait is over."""
        worker, obstacle = self.best(call)
        catalog = self._fleet.catalog
        may_come = call.path in catalog.paths or call.model in catalog.absent
        if not may_come and self._fleet.has_a_ready_worker:
            return RefusalError(404, f"no worker serves {call.path:.100}")
        if worker is None or obstacle is Obstacle.NOT_READY:
            why = self._fleet.why_not_ready(now, call.model, for_operator=call.key.is_operators)
            return RefusalError(503, why, {"Retry-After": "1"})
        wait_s = math.ceil(max(worker.pace.rests_until - now, 1))
        own = call.refusal if obstacle is not Obstacle.AWAY else None
        return RefusalError(*(own or worker.refusal), {"Retry-After": str(wait_s)})

    def _with_the_cache(self, call: Call, soonest: Worker, pools: list[Pool]) -> Worker:
        if call.marks is None:
            call.marks = affinity.marks_of(call.model, call.prompt(soonest.route(call.path)))
        if seen := affinity.last_seen(self._prompts, call.marks):
            cached, obstacle = self._fleet.member(seen[0], pools)
            is_free = obstacle is Obstacle.NONE
            if cached and is_free and affinity.is_worth_waiting_for(cached, soonest, seen[1]):
                return cached
        return soonest
