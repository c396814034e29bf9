"""A batch's line goes to the worker with the most slots to spare. It adds nothing to its load.

The worker has the last word, because only it sees all of its requests (`admission/spare.py`).
"""

from workergate.http.errors import Cause
from workergate_router.attempt import Attempt, Completed, NotStarted, Result
from workergate_router.fleet.endpoint import Endpoint, RentedWorker
from workergate_router.fleet.fleet import Fleet
from workergate_router.fleet.pool import Availability
from workergate_router.fleet.worker import Worker
from workergate_router.request import GatewayRequest
from workergate_router.scheduling.scheduler import Scheduler, rented_pin

_SLOTS_FOR_ONE_AHEAD = 4
# A rented worker gets lines without a new ticket for this long. Later, a stranger may have its URL.
_RENTED_IS_TRUSTED_S = 60


class SpareScheduler:
    def __init__(self, fleet: Fleet, scheduler: Scheduler) -> None:
        self._fleet = fleet
        self._scheduler = scheduler

    def acquire(self, request: GatewayRequest, now: float, *, rented: bool) -> Attempt | None:
        """Give the line to a worker, if one has room. It may raise HttpError."""
        model, pools = self._scheduler.model_and_pools(request)
        ranks = (rank for pool in pools for rank in pool.ranks.values())
        own = [self._fleet.member(rank[-1], pools) for rank in ranks]
        workers = [worker for worker, state in own if worker and state is Availability.AVAILABLE]
        # Workers with one slot cannot leave room in themselves, so one of them stays free.
        is_shared = sum(state <= Availability.FULL for _, state in own) > 1
        if is_shared and sum(map(_is_free_of_lines, workers)) == 1:
            workers = [each for each in workers if not _would_be_blocked(each, request)]
        if rented and request.overflow:
            lenders = lenders_at(request.overflow.endpoint, now)
            workers += (each for each in lenders if each.may_serve(request.path))
        pinned, retries = request.pinned_worker_id, request.retries
        if rented_pin(request) or any(worker and worker.id == pinned for worker, _ in own):
            workers = [each for each in workers if each.id == pinned]
        best = max(
            (each for each in workers if _room(each, request, now) > 0),
            key=lambda each: (each.id != retries.avoided, _room(each, request, now)),
            default=None,
        )
        if best is None:
            return None
        best.slots.lend(1, now)
        self._fleet.update(best, now)
        ticket = best.ticket if isinstance(best, RentedWorker) else None
        route, engine_s_per_slot = best.route(request.path), best.slots.engine_s_per_slot(now)
        return Attempt(best, model, route, False, 0, 1, engine_s_per_slot, ticket)

    def release(self, attempt: Attempt, result: Result | None, now: float) -> None:
        """A refusal holds back only other lines, for the worker may still take live requests."""
        worker = attempt.worker
        worker.slots.lend(-1, now)
        if isinstance(result, NotStarted) and not gave_way(result):
            worker.slots.lends_again_at = now + result.cooldown_s
        elif isinstance(worker, RentedWorker) and isinstance(result, Completed):
            worker.seen_at = now
        self._fleet.update(worker, now)


def lenders_at(endpoint: Endpoint, now: float) -> list[RentedWorker]:
    """Return the workers on Vast that take lines without Vast hearing of it."""
    return [
        worker
        for worker in endpoint.workers.values()
        if worker.ticket and worker.offer.spare_slots and worker.takes_requests(now)
        if now - worker.seen_at < _RENTED_IS_TRUSTED_S
    ]


def gave_way(result: Result | None) -> bool:
    error = result.error if isinstance(result, NotStarted) else None
    return error is not None and error.details.get("cause") == Cause.GAVE_WAY.label


def _room(worker: Worker, request: GatewayRequest, now: float) -> int:
    slots, spare_slots = worker.slots, worker.offer.spare_slots
    if now < slots.lends_again_at or worker.id in request.retries.excluded:
        return 0
    if not spare_slots:  # it would treat the line as a live request, so it gets one when idle
        return 1 - slots.used - slots.lent
    # A few lines wait at the worker, so that a freed slot is filled at once. One that must not run
    # twice does not, because it would fail with a lost worker.
    ahead = max(spare_slots // _SLOTS_FOR_ONE_AHEAD, 1)
    ahead *= request.is_repeatable(worker.route(request.path))
    return spare_slots + ahead - slots.others - slots.used - slots.lent


def _is_free_of_lines(worker: Worker) -> bool:
    return not worker.slots.lent or worker.offer.spare_slots > 1


def _would_be_blocked(worker: Worker, request: GatewayRequest) -> bool:
    """Return whether the line would leave a worker that is free no room for a live request."""
    is_stoppable = request.spare_terms(worker.route(request.path)).stoppable
    return worker.offer.spare_slots <= 1 and not (worker.slots.lent or is_stoppable)
