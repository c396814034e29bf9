"""A worker's error reply is either a refusal, which allows a retry, or the request's answer."""

import re

import msgspec

from workergate.http.errors import DO_NOT_REPEAT, HttpError
from workergate.http.upstream import UpstreamConnection
from workergate.payloads.error_text import error_text
from workergate.runtime.reply_headers import describes_the_body
from workergate.vast.extensions import STARTED_HEADER
from workergate_router.attempt import Completed, NotStarted, Reason
from workergate_router.fleet.worker import Worker

NOT_STARTED = (429, 503)  # with these statuses, the engine has done no work

_MOST_BYTES = 65_536
_SHORTEST_COOLDOWN_S = 0.25
_LONGEST_COOLDOWN_S = 60
# Only the proxy's own errors have a `cause`.
_CAUSE = re.compile(rb'"cause": ?"(\w+)"')


class WorkerError(HttpError):
    def __init__(self, reply: UpstreamConnection, body: bytes) -> None:
        message, original = error_text(body)
        headers = {name: value for name, value in reply.headers if not describes_the_body(name)}
        status = reply.status
        if status == 401:
            # The caller's own key was right, and a 401 would say otherwise.
            message = f"the worker refused the router's ticket, or the engine its key: {message}"
            status, headers, original = 502, {}, None
        elif status >= 500 and status not in NOT_STARTED:
            headers |= DO_NOT_REPEAT
        super().__init__(status, message, headers)
        self.original = original
        cause = _CAUSE.search(body)
        self.is_from_engine = cause is None
        # The proxy's other fields are passed on, such as `fields`.
        self.details = {} if cause is None else _details_of(body)
        asked = next((text for name, text in headers.items() if name.lower() == "retry-after"), "")
        asked_s = float(asked) if re.fullmatch(r"[0-9]{1,9}(\.[0-9]{1,9})?", asked.strip()) else 0
        self.cooldown_s = min(max(asked_s, _SHORTEST_COOLDOWN_S), _LONGEST_COOLDOWN_S)


def classify(error: WorkerError, worker: Worker) -> Completed | NotStarted:
    """Return the result of an attempt that the worker has answered with an error."""
    if error.status not in NOT_STARTED or STARTED_HEADER in (error.headers or {}):
        return Completed(error.status, error=error)
    # If the worker has other open requests, its engine's 429 means that it is busy. If this is the
    # only one, the engine may be refusing this very request, for example for its size.
    is_engine_busy = error.status == 429 and len(worker.open_requests) > 1
    # A worker without an offer is Vast's PyWorker, whose refusals look like its engine's.
    is_busy = is_engine_busy or not error.is_from_engine or not worker.has_offer
    return NotStarted(Reason.BUSY if is_busy else Reason.ENGINE_REFUSED, error, error.cooldown_s)


def _details_of(body: bytes) -> dict[str, object]:
    try:
        return msgspec.json.decode(body, type=dict[str, object])
    except (ValueError, RecursionError):
        return {}


async def read_error(reply: UpstreamConnection) -> WorkerError:
    """Read an error reply. The reply keeps what was read, so it can still be relayed."""
    while not (reply.complete or reply.broken) and sum(map(len, reply.pieces)) < _MOST_BYTES:
        await reply.progress()
    return WorkerError(reply, b"".join(reply.pieces)[:_MOST_BYTES])
