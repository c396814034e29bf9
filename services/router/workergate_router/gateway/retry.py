"""The retry rule decides what follows an attempt.

A request is sent again if it has certainly not started. One that may have started is **moved** only
if its route is repeatable, so no work with effects runs twice.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from workergate.http.errors import HttpError
from workergate_router.attempt import Attempt, Completed, Interrupted, NotStarted, Reason, Result
from workergate_router.fleet.pool import Availability
from workergate_router.request import GatewayRequest, RetryState

_MOST_DOUBLINGS = 10
_MOST_DECLINES_AT_VAST = 3
_SAME_WORKER_PAUSE_S = 1  # a dying engine may go on taking requests for a moment


class Finish(Struct, frozen=True):
    """The client has its reply."""

    status: int


class Retry(Struct, frozen=True):
    """The request returns to its place in the queue, after staying out for `backoff_s`."""

    request: GatewayRequest
    backoff_s: float = 0


class Fail(Struct, frozen=True):
    """The client gets an error."""

    # This is None if the final attempt's worker was unreachable. The scheduler then says why.
    error: HttpError | None


class Cancel(Struct, frozen=True):
    """The client has left, so nothing is sent."""


Decision = Finish | Retry | Fail | Cancel


def decide(
    request: GatewayRequest,
    attempt: Attempt,
    result: Result,
    now: float,
    availability_for: Callable[[GatewayRequest], Availability],
    patience_s: float,
) -> Decision:
    """`patience_s` is how long a moved request may wait for a working worker."""
    if isinstance(result, Completed):
        return Fail(result.error) if result.error else Finish(result.status)
    if isinstance(result, Interrupted):
        if result.error is None:
            return Cancel()
        if not result.may_move or request.retries.moves >= request.max_moves:
            return Fail(result.error)
        others = replace(request, retries=RetryState(excluded=(attempt.worker.id,)))
        has_others = attempt.ticket or availability_for(others) is Availability.AVAILABLE
        pause_s = 0 if has_others else _SAME_WORKER_PAUSE_S
        return Retry(_moved(request, attempt, now + patience_s), pause_s)
    if attempt.is_final:
        return Fail(result.error)
    retried = _with_result(request, attempt.worker.id, result)
    if result.reason is Reason.DECLINED and not _has_others(retried, availability_for):
        return Fail(result.error)
    return Retry(retried, _backoff_s(request, attempt.worker.id, result, now))


def _has_others(
    request: GatewayRequest, availability_for: Callable[[GatewayRequest], Availability]
) -> bool:
    """Return whether a worker is left that has not declined the request. Vast may have any."""
    if request.overflow and len(request.retries.excluded) < _MOST_DECLINES_AT_VAST:
        return True
    return availability_for(request) <= Availability.COOLING_DOWN


def _moved(request: GatewayRequest, attempt: Attempt, deadline: float) -> GatewayRequest:
    """Return the request for its next worker, which must have the model that began its answer."""
    excluded, moves = request.retries.excluded, request.retries.moves + 1
    retries = RetryState(excluded=excluded, moves=moves, avoided=attempt.worker.id)
    payload = replace(request.payload, model=attempt.model or request.payload.model)
    return replace(request, payload=payload, retries=retries, deadline=deadline)


def _with_result(request: GatewayRequest, worker_id: int, result: NotStarted) -> GatewayRequest:
    """Return the request with this result in its retry state."""
    retries = request.retries
    if result.reason is Reason.DECLINED:
        retries = replace(retries, excluded=(*retries.excluded, worker_id))
    else:
        retries = replace(retries, refused_by=(*retries.refused_by, worker_id))
        if result.error:
            retries = replace(retries, last_refusal=(result.error.status, str(result.error)))
    return replace(request, retries=retries)


def _backoff_s(request: GatewayRequest, worker_id: int, result: NotStarted, now: float) -> float:
    """Make a request that an engine keeps refusing back off, or it would block those behind it."""
    earlier = request.retries.refused_by.count(worker_id)
    if result.reason is not Reason.ENGINE_REFUSED or not earlier:
        return 0
    backoff_s = result.cooldown_s * 2.0 ** min(earlier, _MOST_DOUBLINGS)
    return max(min(backoff_s, request.deadline - now), 0)
