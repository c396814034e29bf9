from types import SimpleNamespace

import pytest
from msgspec import UNSET
from msgspec.structs import replace

from workergate.http.errors import HttpError
from workergate.vast.extensions import STARTED_HEADER, Offer, OfferedRoute
from workergate.vast.wire import WorkerStatus
from workergate_router.attempt import Attempt, Completed, Interrupted, NotStarted, Reason
from workergate_router.fleet.pool import Availability
from workergate_router.fleet.worker import Worker
from workergate_router.gateway.retry import Cancel, Fail, Finish, Retry, decide
from workergate_router.request import GatewayRequest, Payload, RetryState
from workergate_router.targets.worker_errors import WorkerError, classify
from workergate_router.teams.key_file import Key
from workergate_router.teams.team import Team

WORKER_ID = 7
PAYLOAD = Payload(b"{}", {}, None, None)
REQUEST = GatewayRequest(
    Key("red", "its-secret"), Team("red"), "/v1/completions", PAYLOAD, 1, deadline=30
)
BAD, FULL, BROKEN = HttpError(400, "bad"), HttpError(429, "full"), HttpError(502, "broken")

UNREACHABLE = NotStarted(Reason.UNREACHABLE)
BUSY = NotStarted(Reason.BUSY, FULL, cooldown_s=0.5)
ENGINE_REFUSED = NotStarted(Reason.ENGINE_REFUSED, FULL, cooldown_s=0.5)
DECLINED = NotStarted(Reason.DECLINED, FULL)


def after(**retries):
    return replace(REQUEST, retries=RetryState(**retries))


def decision(result, request=REQUEST, is_final=False, now=0, workers=(WORKER_ID, 8)):
    def availability_for(retried):
        has_one = set(workers) - set(retried.retries.excluded)
        return Availability.AVAILABLE if has_one else Availability.NOT_READY

    attempt = Attempt(SimpleNamespace(id=WORKER_ID), "a", OfferedRoute(request.path), is_final)
    return decide(request, attempt, result, now, availability_for, patience_s=30)


@pytest.mark.parametrize("is_final", [False, True])
@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (Completed(200), Finish(200)),
        (Completed(500), Finish(500)),
        (Completed(400, error=BAD), Fail(BAD)),
        (Interrupted(BROKEN), Fail(BROKEN)),
        (Interrupted(None), Cancel()),
    ],
)
def test_a_request_that_may_have_started_is_never_retried(result, expected, is_final):
    assert decision(result, is_final=is_final) == expected


@pytest.mark.parametrize(
    ("result", "retried"),
    [
        (UNREACHABLE, after(refused_by=(7,))),
        (BUSY, after(refused_by=(7,), last_refusal=(429, "full"))),
        (ENGINE_REFUSED, after(refused_by=(7,), last_refusal=(429, "full"))),
        (DECLINED, after(excluded=(7,))),
    ],
)
def test_a_request_that_has_not_started_is_retried_unless_the_attempt_was_final(result, retried):
    assert decision(result) == Retry(retried, backoff_s=0)
    assert decision(result, is_final=True) == Fail(result.error)


def test_a_failed_connection_keeps_the_last_refusal():
    request = after(refused_by=(8,), last_refusal=(503, "loading"))

    retried = decision(UNREACHABLE, request).request

    assert retried == after(refused_by=(8, 7), last_refusal=(503, "loading"))


@pytest.mark.parametrize(("workers", "excluded"), [((7,), ()), ((7, 8), (8,))])
def test_a_request_that_every_worker_has_declined_does_not_wait(workers, excluded):
    assert decision(DECLINED, after(excluded=excluded), workers=workers) == Fail(FULL)


@pytest.mark.parametrize(
    ("result", "refused_by", "now", "backoff_s"),
    [
        (ENGINE_REFUSED, (8, 8), 0, 0),
        (ENGINE_REFUSED, (7,), 0, 1),
        (ENGINE_REFUSED, (7, 8, 7, 7), 0, 4),
        (ENGINE_REFUSED, (7, 7, 7), 29, 1),
        (ENGINE_REFUSED, (7, 7, 7), 31, 0),
        (ENGINE_REFUSED, (7,) * 5000, 0, 30),
        (BUSY, (7, 7, 7), 0, 0),
        (UNREACHABLE, (7, 7, 7), 0, 0),
    ],
)
def test_only_a_request_that_one_engine_keeps_refusing_backs_off(
    result, refused_by, now, backoff_s
):
    assert decision(result, after(refused_by=refused_by), now=now).backoff_s == backoff_s


@pytest.mark.parametrize(
    ("status", "cause", "facts", "expected"),
    [
        (429, "queue_time", {}, Reason.BUSY),
        (503, "not_ready", {}, Reason.BUSY),
        (503, None, {}, Reason.ENGINE_REFUSED),
        (503, None, {"open": 2}, Reason.ENGINE_REFUSED),
        (429, None, {}, Reason.ENGINE_REFUSED),
        (429, None, {"open": 2}, Reason.BUSY),
        (503, None, {"pyworker": True, "offer": UNSET}, Reason.BUSY),
        (503, None, {"pyworker": True}, Reason.ENGINE_REFUSED),  # as release ad80151 reports
        (503, None, {"headers": [(STARTED_HEADER, "1")]}, 503),
        (404, "unknown_route", {}, 404),
        (500, None, {}, 500),
        (401, "bad_ticket", {}, 502),
    ],
)
def test_an_error_is_a_reason_to_retry_or_the_answer(status, cause, facts, expected):
    body = b'{"error": "no", "cause": "%b"}' % cause.encode() if cause else b'{"error": "no"}'
    error = WorkerError(SimpleNamespace(status=status, headers=facts.get("headers", [])), body)
    fields = {"id": WORKER_ID, "mtoken": "", "version": "1.1.0", "url": "", "error_msg": ""}
    report = WorkerStatus(max_perf=100, serves=facts.get("offer", Offer()), **fields)
    worker = Worker(report, "", now=0, needs_vast_tickets=facts.get("pyworker", False))
    for request_idx in range(facts.get("open", 1)):
        worker.begin_request(request_idx, cost=1)

    result = classify(error, worker)

    assert (result.reason if isinstance(result, NotStarted) else result.status) == expected
