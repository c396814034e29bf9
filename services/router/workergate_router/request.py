"""A `GatewayRequest` is a client's request after parsing. It is immutable: a retry is a copy."""

import msgspec
from msgspec import Struct

from workergate.payloads.bounded_json import Json
from workergate.vast.extensions import OfferedRoute
from workergate_router.teams.key_file import Key

SUBMIT_PATH = "/jobs/submit"
# Each of the gateway's job routes maps to the worker's.
JOB_ROUTES = {"/v1/jobs": SUBMIT_PATH} | {
    f"/v1{path}": path for path in (SUBMIT_PATH, "/jobs/get", "/jobs/result", "/jobs/cancel")
}

_TRUE = msgspec.Raw(b"true")


class Payload(Struct, frozen=True):
    """The payload is the JSON object for the engine. Only the values below are decoded."""

    body: Json
    fields: dict[str, msgspec.Raw]  # views of `body`
    model: str | None  # as the client wrote it
    previous_response_id: str | None
    token_limit: float | None
    cost: float  # the load that a worker is assumed to get from it, until the worker reports

    @property
    def streams(self) -> bool:
        return self.fields.get("stream") == _TRUE

    def prompt(self, route: OfferedRoute) -> list[msgspec.Raw]:
        """Return the prompt's fields in the order that a model reads them: conversation last."""
        return [self.fields[name] for name in reversed(route.prompt) if name in self.fields]


class JobOptions(Struct, frozen=True):
    """The job options are all that a submission holds beside its payload."""

    members: bytes  # of the JSON object, each followed by a comma
    idempotency_hash: int | None  # valid only in this process
    pinned_worker_id: int | None = None  # the worker that got this idempotency key before


class RetryState(Struct, frozen=True):
    """The retry state is what a request has learned from attempts that did not start."""

    refused_by: tuple[int, ...] = ()  # a worker's id for each refusal or failed connection
    last_refusal: tuple[int, str] | None = None  # its status and message
    excluded: tuple[int, ...] = ()  # the workers that have declined this job


class GatewayRequest(Struct, frozen=True):
    key: Key
    path: str  # for a job, the route that the job will run
    payload: Payload
    request_idx: int  # rises, so it also gives the order in the queue
    deadline: float  # when it stops waiting for a worker
    job: JobOptions | None = None
    retries: RetryState = RetryState()
