"""The retry rule decides what follows an attempt.

A request is sent again only if it has certainly not started, so no work runs twice.
"""

from collections.abc import Callable

from msgspec import Struct
from msgspec.structs import replace

from workergate.http.errors import HttpError
from workergate_router.attempt import Attempt, Completed, Interrupted, NotStarted, Reason, Result
from workergate_router.request import GatewayRequest

_MOST_DOUBLINGS = 10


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
    has_worker_for: Callable[[GatewayRequest], bool],
) -> Decision:
    if isinstance(result, Completed):
        return Fail(result.error) if result.error else Finish(result.status)
    if isinstance(result, Interrupted):
        return Fail(result.error) if result.error else Cancel()
    if attempt.is_final:
        return Fail(result.error)
    retried = _with_result(request, attempt.worker.id, result)
    if result.reason is Reason.JOB_DECLINED and not has_worker_for(retried):
        return Fail(result.error)  # room for a job may take hours, so nobody waits for it
    return Retry(retried, _backoff_s(request, attempt.worker.id, result, now))


def _with_result(request: GatewayRequest, worker_id: int, result: NotStarted) -> GatewayRequest:
    """Return the request with this result in its retry state."""
    retries = request.retries
    if result.reason is Reason.JOB_DECLINED:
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
