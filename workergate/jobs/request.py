"""This module parses a client's calls about jobs. Any mistake is a 422 that names the field."""

import hashlib
import json
from typing import Annotated

from msgspec import Meta, Raw, Struct

from workergate.http.errors import malformed
from workergate.http.fields import Body, parse_object, refuse_unknown_fields
from workergate.jobs.messages import Order, Webhook
from workergate.payloads.bounded_json import decode_value

MOST_ATTEMPTS = 100
LONGEST_DEADLINE_S = 30 * 86_400

_DEFAULT_DEADLINE_S = 86_400
_MAX_DECODED_BYTES = 262_144


class JobRequest(Struct):
    route: Annotated[str, Meta(max_length=2048)]
    payload: Raw
    key: Annotated[str, Meta(min_length=1)] | None = None
    attempts: Annotated[int, Meta(ge=1, le=MOST_ATTEMPTS)] | None = None
    deadline_seconds: Annotated[float, Meta(gt=0, le=LONGEST_DEADLINE_S)] | None = None
    webhook: Webhook | None = None
    upload_url: str | None = None
    upload_headers: dict[str, str] | None = None

    def order(self, team: str) -> Order:
        key = contents = ""
        if self.key is not None:
            # Two teams' "order-17" are different jobs. The delivery URLs are not part of the
            # contents, because a client may sign them again when it resubmits.
            key = _digest((json.dumps([team, self.key]) if team else self.key).encode())
            contents = _digest(self.route.encode(), _canonical(self.payload))
        return Order(
            team=team,
            route=self.route,
            size=len(self.payload),
            key=key,
            contents=contents,
            attempts=self.attempts,
            deadline_s=self.deadline_seconds or _DEFAULT_DEADLINE_S,
            webhook=self.webhook,
            upload_url=self.upload_url,
            upload_headers=self.upload_headers,
        )


def read_job_request(body: Body | Raw, prefix: str = "") -> JobRequest:
    """Parse a submission. An error's field names begin with `prefix`."""
    job_request = parse_object(body, JobRequest, prefix)
    # A misspelt `key` or `webhook` would otherwise be found out only when it is missed.
    refuse_unknown_fields(body, JobRequest, prefix)
    if memoryview(job_request.payload)[0] != ord("{"):
        raise malformed({f"{prefix}payload": "expected an object"})
    job_request.route = "/" + job_request.route.strip().removeprefix("/")
    return job_request


def _canonical(payload: Raw) -> bytes | Raw:
    """Return the payload with sorted keys and fixed spacing, unless it is too large to decode."""
    if len(payload) > _MAX_DECODED_BYTES:
        return payload
    try:
        return json.dumps(decode_value(payload), sort_keys=True).encode()
    except (ValueError, RecursionError):
        return payload


def _digest(*parts: bytes | Raw) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]
