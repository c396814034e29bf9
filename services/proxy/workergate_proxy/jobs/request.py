"""This module parses the payload of /jobs/submit. Any mistake is a 422 that names the field."""

import contextlib
import hashlib
import json
from collections.abc import Collection, Iterator
from typing import Annotated

from msgspec import Meta, Raw, Struct

from workergate.http.errors import malformed
from workergate.jobs.addresses import check_url
from workergate.jobs.headers import read_headers
from workergate.jobs.records import Delivery, Target
from workergate.jobs.signing import signing_key
from workergate.payloads.bounded_json import decode_value, split_object
from workergate.vast.extensions import team_scoped_key
from workergate_proxy.tickets.envelope import parse_object

_MAX_DECODED_BYTES = 262_144


class Webhook(Struct, forbid_unknown_fields=True):
    url: str
    secret: Annotated[str, Meta(max_length=1024)] | None = None


class JobRequest(Struct):
    route: Annotated[str, Meta(max_length=2048)]
    payload: Raw
    key: Annotated[str, Meta(min_length=1)] | None = None
    webhook: Webhook | None = None
    upload_url: str | None = None
    upload_headers: dict[str, str] | None = None

    def digests(self, team: str) -> tuple[str, str]:
        """Return digests of the idempotency key and of the request, or "" twice without a key.

        The delivery URLs are left out, because a client may sign them again when it resubmits.
        """
        if self.key is None:
            return "", ""
        key = team_scoped_key(team, self.key) if team else self.key
        return _digest(key.encode()), _digest(self.route.encode(), _canonical(self.payload))

    def delivery(self) -> Delivery | None:
        """Return where the result is to go. `check_addresses` says whether it may."""
        delivery = Delivery()
        with _field("upload_headers"):
            headers = read_headers(self.upload_headers or {})
            if self.upload_url is not None:
                delivery.upload = Target(self.upload_url.strip(), headers=headers)
            elif headers:
                raise ValueError("they need an upload_url")
        if webhook := self.webhook:
            delivery.webhook = Target(webhook.url.strip(), webhook.secret)
            if webhook.secret is not None:
                with _field("webhook.secret"):
                    signing_key(webhook.secret)
        return delivery if delivery.next_target else None


async def check_addresses(delivery: Delivery, allowed_hosts: Collection[str]) -> None:
    for name, target in (("upload_url", delivery.upload), ("webhook.url", delivery.webhook)):
        if target:
            with _field(name):
                await check_url(target.url, allowed_hosts)


@contextlib.contextmanager
def _field(name: str) -> Iterator[None]:
    """Turn a ValueError into a 422 that names this field."""
    try:
        yield
    except ValueError as error:
        raise malformed({f"payload.{name}": str(error)}) from None


def read_job_request(payload: Raw) -> JobRequest:
    job_request = parse_object(payload, JobRequest, "payload.")
    # A misspelt `key` or `webhook` would otherwise be found out only when it is missed.
    if unknown := sorted(split_object(payload).keys() - JobRequest.__struct_fields__):
        known = ", ".join(JobRequest.__struct_fields__)
        raise malformed({"payload": f"{unknown[0]!r:.50} is not one of its fields: {known}"})
    if memoryview(job_request.payload)[0] != ord("{"):
        raise malformed({"payload.payload": "expected an object"})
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
