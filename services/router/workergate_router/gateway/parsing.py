"""The parser turns a client's body into a `GatewayRequest`, and decodes as little as it can."""

import json
import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from workergate.http.bodies import Reservation, out_of_buffer
from workergate.http.errors import HttpError
from workergate.payloads.bounded_json import Json, decode_value, split_object
from workergate.vast.extensions import team_scoped_key
from workergate_router.errors import bad_json
from workergate_router.gateway.forms import MOST_GROWTH, form_as_json
from workergate_router.request import GatewayRequest, JobOptions, Payload
from workergate_router.teams.key_file import Key
from workergate_router.teams.model_access import check_spelling
from workergate_router.teams.team import Team

_LONGEST_NAME_BYTES = 2048
_MOST_JOB_OPTIONS_BYTES = 262_144


async def read_body(request: web.BaseRequest, reservation: Reservation) -> bytes | bytearray:
    """Read the body, and keep its memory reserved. A multipart form is returned as JSON."""
    body = await reservation.read(request)
    content_type = request.headers.get("Content-Type", "")
    if content_type[:19].lower() == "multipart/form-data":
        if not reservation.grow(MOST_GROWTH * len(body)):
            raise out_of_buffer()
        body = await form_as_json(content_type, body)
    if not reservation.keep(len(body)):
        raise out_of_buffer()
    return body


class RequestParser:
    def __init__(self, new_request_idx: Callable[[], int], max_wait_s: float) -> None:
        self._new_request_idx = new_request_idx
        self._max_wait_s = max_wait_s

    def request(
        self, key: Key, team: Team, path: str, body: Json, job: JobOptions | None = None
    ) -> GatewayRequest:
        payload, deadline = _payload(body), time.monotonic() + self._max_wait_s
        check_spelling(team, payload.fields)
        return GatewayRequest(key, team, path, payload, self._new_request_idx(), deadline, job)

    def job(self, key: Key, team: Team, body: bytes | bytearray) -> GatewayRequest:
        """Parse a job's submission as the request that the job will make, with its options."""
        options = fields_of(body)
        route, payload = text_of(options.get("route")), options.pop("payload", None)
        if route is None or payload is None or memoryview(payload)[0] != ord("{"):
            raise HttpError(422, "give the job's `route` as text, and its `payload` as an object")
        if len(body) - len(payload) > _MOST_JOB_OPTIONS_BYTES:
            message = f"the job's fields beside `payload` have over {_MOST_JOB_OPTIONS_BYTES} bytes"
            raise HttpError(422, message)
        path = "/" + route.strip().removeprefix("/")
        return self.request(key, team, path, payload, _job_options(options, key.name))


def _payload(body: Json) -> Payload:
    # This also proves that the body is one JSON object, which cannot break out of the envelope.
    fields = fields_of(body)
    model, previous = text_of(fields.get("model")), text_of(fields.get("previous_response_id"))
    return Payload(body, fields, model, previous)


def _job_options(options: dict[str, msgspec.Raw], team: str) -> JobOptions:
    idempotency_hash = None
    if idempotency_key := text_of(options.get("key"), _MOST_JOB_OPTIONS_BYTES):
        idempotency_key = team_scoped_key(team, idempotency_key)
        options["key"] = msgspec.Raw(json.dumps(idempotency_key))
        idempotency_hash = hash(idempotency_key)
    members = (b"%b:%b," % (json.dumps(name).encode(), value) for name, value in options.items())
    return JobOptions(b"".join(members), idempotency_hash)


def fields_of(body: Json) -> dict[str, msgspec.Raw]:
    try:
        return split_object(body)
    except (ValueError, RecursionError) as error:
        raise bad_json(error) from None


def text_of(raw: msgspec.Raw | None, longest_bytes: float = _LONGEST_NAME_BYTES) -> str | None:
    """Decode a field if it is a string that is not empty."""
    if raw is None or memoryview(raw)[0] != ord('"'):
        return None
    try:
        return "(too long)" if len(raw) > longest_bytes else decode_value(raw) or None
    except ValueError as error:
        raise bad_json(error) from None
