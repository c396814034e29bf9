"""The parser turns a client's body into a `GatewayRequest`, and decodes as little as it can."""

import time
from collections.abc import Callable

import msgspec
from aiohttp import web

from workergate.http.bodies import Reservation, out_of_buffer
from workergate.payloads.bounded_json import Json, decode_value, split_object
from workergate_router.errors import bad_json
from workergate_router.gateway.forms import MOST_GROWTH, form_as_json
from workergate_router.request import GatewayRequest, Payload
from workergate_router.teams.key_file import Key
from workergate_router.teams.model_access import check_spelling
from workergate_router.teams.team import Team

_LONGEST_NAME_BYTES = 2048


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

    def request(self, key: Key, team: Team, path: str, body: Json) -> GatewayRequest:
        payload, deadline = _payload(body), time.monotonic() + self._max_wait_s
        check_spelling(team, payload.fields)
        return GatewayRequest(key, team, path, payload, self._new_request_idx(), deadline)


def _payload(body: Json) -> Payload:
    # This also proves that the body is one JSON object, which cannot break out of the envelope.
    fields = fields_of(body)
    model, previous = text_of(fields.get("model")), text_of(fields.get("previous_response_id"))
    return Payload(body, fields, model, previous)


def fields_of(body: Json) -> dict[str, msgspec.Raw]:
    try:
        return split_object(body)
    except (ValueError, RecursionError) as error:
        raise bad_json(error) from None


def text_of(raw: msgspec.Raw | None) -> str | None:
    """Decode a field if it is a string that is not empty."""
    if raw is None or memoryview(raw)[0] != ord('"'):
        return None
    try:
        return "(too long)" if len(raw) > _LONGEST_NAME_BYTES else decode_value(raw) or None
    except ValueError as error:
        raise bad_json(error) from None
