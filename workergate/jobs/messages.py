"""The job service and its **front**, which is a proxy or a gateway, exchange these messages.

Each listens on a private socket. The front passes on its clients' calls, and the service sends a
job back as a request, which is one **run**. Nothing here is stored.
"""

from typing import Any

import msgspec
from aiohttp import web
from msgspec import Struct

from workergate.bus.events import Opened
from workergate.bus.signals import JobCounts
from workergate.http.errors import Cause, HttpError
from workergate.runtime.http_server import json_response

CONFIG_VARIABLE = "WORKERGATE_JOB_SERVICE"
# This has a `Run`. The front's socket takes a request without it as a `Report`.
RUN_HEADER = "X-Workergate-Run"
# This marks an error of the front or the service, which must not be taken for a job's result.
OWN_ERROR_HEADER = "X-Workergate-Own-Error"
# A submission's body is this many bytes of a `Submission`, and then the payload.
HEAD_BYTES_HEADER = "X-Workergate-Head-Bytes"
# This has a `Caller`. The rest of such a request is a client's call to OpenAI's Batch API.
CALLER_HEADER = "X-Workergate-Caller"
DESTINATION_PATH = "/destination"  # the front answers a `Destination` here with an `Admission`
MOST_HEADER_BYTES = 2**18  # of one header in a result; aiohttp would allow only 8 KB


class ServiceConfig(Struct, frozen=True, kw_only=True):
    socket: str
    front_socket: str
    is_fleet: bool
    redis_url: str
    key_prefix: str
    storage: str  # a folder, an s3:// URL or "redis"
    worker_name: str = ""  # in a Redis that workers share
    storage_keys: tuple[str, str] | None = None  # of the bucket
    state_dir: str
    max_jobs: int
    max_bytes: float
    keep_s: float
    allowed_hosts: tuple[str, ...]
    engine_key: str = ""
    log_level: str
    log_format: str
    # With this, the service runs no job. It tries its deliveries for so long, and then ends.
    only_deliver_s: float = 0


class Webhook(Struct, forbid_unknown_fields=True):
    url: str
    secret: str | None = None


class Order(Struct, kw_only=True):
    """An order is all that a client has asked for, apart from the payload."""

    team: str
    route: str = ""
    size: int  # of the payload
    # These are digests of the idempotency key, and of the request that is submitted under it.
    key: str = ""
    contents: str = ""
    attempts: int | None = None
    deadline_s: float = 0
    webhook: Webhook | None = None
    upload_url: str | None = None
    upload_headers: dict[str, str] | None = None
    shares_room: bool = False  # other teams need room too


class Admission(Struct, kw_only=True):
    """The front says this about a job that it accepts."""

    # A team's jobs wait in one lane if they have the same model and the same group.
    group: str
    model: str = ""
    entry: Opened | None = None  # in a worker's accounts
    ticket: bytes = b""  # a hosted file may read its `auth_data` when the job runs


class Submission(Struct):
    order: Order
    admission: Admission


class Caller(Struct):
    team: str
    shares_room: bool  # other teams need room too
    body_bytes: int  # 0 if the client does not say


class Destination(Struct, frozen=True):
    """This is where a batch's line wants to go."""

    team: str
    route: str
    model: str | None


class Credentials(Struct):
    id: str
    token: str


class ListQuery(Struct):
    team: str
    state: str | None
    limit: int
    before: float | None


class Run(Struct, kw_only=True):
    id: str  # also the request's X-Request-Id, by which its worker tells the job's progress
    team: str
    model: str
    group: str
    entry_id: int | None
    created_at: float
    attempts_left: int
    size: int = 0  # of the payload
    ticket_bytes: int = 0  # the body begins with this much of the admission's ticket
    batch: str = ""  # the id of the batch whose line it is


class Start(Struct, kw_only=True):
    """The front has a slot for a run. It sends the request only if the service agrees."""

    run: str
    slots: int  # how many requests the job's engines can take at once; 0 if that is unknown
    is_repeatable: bool = False
    worker: int | None = None  # where a gateway can ask for the job's progress


class NotStarted(Struct):
    """The request that followed a `Start` has certainly done no work."""

    run: str
    engine_refused: bool


class LaneStatus(Struct):
    team: str
    model: str
    queued: int
    lacks_room: bool  # for more of its team's results, so none of its jobs is claimed


class BatchStatus(Struct, kw_only=True):
    """A batch in progress has one of these for each model that it has lines left for."""

    id: str
    team: str
    model: str
    left: int
    seconds_left: float  # in which they are to be done, with the margin taken off
    behind: int  # so many more should have started by now


class ServiceStatus(Struct, kw_only=True):
    counts: JobCounts | None = None  # None if no job is stored
    lanes: list[LaneStatus] = []
    running: dict[str, int] = {}  # by team
    deliveries: int = 0
    batches: list[BatchStatus] = []
    problem: str = ""


class Report(Struct, kw_only=True):
    status: ServiceStatus | None = None
    ended: dict[int, str] = {}  # the state of each job that has ended, by its entry's id
    # A service that starts lists the entries of all jobs that have not ended.
    unfinished: list[Opened] | None = None


class _OwnError(Struct):
    cause: str | None
    code: str | None
    message: str
    headers: dict[str, str]
    fields: dict[str, str] | None
    details: dict[str, Any]


def no_such_job() -> HttpError:
    return HttpError(Cause.NO_SUCH_JOB, "no job has that id and token here; it may have expired")


def encode_error(error: HttpError) -> web.Response:
    cause = error.cause.name if error.cause else None
    body = _OwnError(
        cause, error.code, str(error), dict(error.headers or {}), error.fields, error.details
    )
    return json_response(msgspec.to_builtins(body), error.status, {OWN_ERROR_HEADER: "1"})


def decode_error(status: int, body: bytes) -> HttpError:
    sent = msgspec.json.decode(body, type=_OwnError)
    reason = Cause[sent.cause] if sent.cause else status
    error = HttpError(reason, sent.message, sent.headers, code=sent.code, fields=sent.fields)
    error.details = sent.details
    return error
