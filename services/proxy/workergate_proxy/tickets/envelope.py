"""This module parses the envelope, which is the JSON object that holds a ticket and a payload.

Whatever the bytes are, the result is an Envelope or a 422.
"""

import math
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from workergate.http.errors import HttpError, malformed
from workergate.http.fields import DECODE_ERRORS, Body, describe_problem, parse_object
from workergate.payloads.bounded_json import SMALL_BYTES
from workergate.profiles.routes import MAX_WORKLOAD
from workergate_proxy.tickets.elided_body import LONG_BYTES, ElidedBody

Index = Annotated[int, Meta(ge=0, le=2**63 - 1)]

# Vast's client has the same default.
_DEFAULT_COST = 100.0
_MAX_TICKET_BRACKETS = 32
_NULL = Raw(b"null")


class _RouterFields(Struct, kw_only=True, gc=False):
    """Only the tickets of our own router have these fields."""

    gateway: bool = False  # true if the gateway itself is the caller
    team: str = ""
    key_id: str = ""
    models: tuple[str, ...] = ()  # the names of all the fleet's models
    limited: bool = False  # true if the team has a rate limit


class Ticket(_RouterFields, gc=False):
    url: str
    signature: str
    cost: float | str | None
    # This rises with each ticket. Our router uses its clock in microseconds, so it shows the age.
    reqnum: Index
    request_idx: Index


class UncheckedTicket(_RouterFields, gc=False):
    """This is the ticket under UNSECURED, where a client may send part of one, or none."""

    cost: float | str | None = None
    reqnum: Index = 0
    request_idx: Index | None = None


AnyTicket = Ticket | UncheckedTicket


class Envelope(Struct, gc=False):
    """`payload` and `auth_data` are views of the body, not copies."""

    payload: Raw = _NULL
    auth_data: Raw = _NULL
    session_id: str | None = None


def declared_cost(ticket: AnyTicket) -> float:
    """Return the workload that the client declared when it asked for the ticket."""
    return _DEFAULT_COST if ticket.cost is None else min(max(float(ticket.cost), 0.0), MAX_WORKLOAD)


def _is_finite_number(text: str) -> bool:
    try:
        return math.isfinite(float(text))
    except ValueError:
        return False


class EnvelopeParser:
    def __init__(self, *, unsecured: bool, max_ticket_bytes: int) -> None:
        self._unsecured = unsecured
        self._max_ticket_bytes = max_ticket_bytes
        self._shape: type[AnyTicket] = UncheckedTicket if unsecured else Ticket
        self._decode_envelope = msgspec.json.Decoder(Envelope).decode
        self._decode_ticket = msgspec.json.Decoder(self._shape).decode

    def parse(self, body: bytes | bytearray) -> tuple[Envelope, AnyTicket]:
        envelope = self._parse_elided(body) if len(body) > 4 * LONG_BYTES else None
        if envelope is None:
            envelope = self._parse_envelope(body)
        problems = {}
        if memoryview(envelope.payload)[0] != ord("{"):
            problems["payload"] = "missing" if envelope.payload == _NULL else "expected an object"
        try:
            ticket = self._parse_ticket(envelope.auth_data)
        except HttpError as error:
            raise malformed((error.fields or {}) | problems) from None
        if problems:
            raise malformed(problems)
        return envelope, ticket

    def _parse_envelope(self, text: Body) -> Envelope:
        try:
            if len(text) < SMALL_BYTES:  # in a larger body, session_id's size is checked first
                return self._decode_envelope(text)
        except DECODE_ERRORS:
            pass
        return parse_object(text, Envelope)

    def _parse_elided(self, body: bytes | bytearray) -> Envelope | None:
        """Parse a large body with its long strings elided, or return None if that fails."""
        elided = ElidedBody(body)
        try:
            envelope = self._parse_envelope(elided.text)
        except HttpError:
            return None
        if (payload := elided.restore(envelope.payload)) is None:
            return None
        return Envelope(payload, envelope.auth_data.copy(), envelope.session_id)

    def _parse_ticket(self, raw: Raw) -> AnyTicket:
        if len(raw) > self._max_ticket_bytes:
            raise malformed({"auth_data": f"longer than {self._max_ticket_bytes} bytes"})
        try:
            ticket: AnyTicket = self._decode_ticket(raw)
        except DECODE_ERRORS:
            if raw != _NULL:
                ticket = parse_object(raw, self._shape, "auth_data.")
            elif self._unsecured:
                ticket = UncheckedTicket()
            else:
                raise malformed({"auth_data": "missing"}) from None
        if isinstance(ticket.cost, str) and not _is_finite_number(ticket.cost):
            raise malformed({"auth_data.cost": "expected a finite number, or a string of one"})
        return ticket


def decode_full_ticket(raw: Raw) -> Any:
    """Decode all of a ticket's fields, including those that `Ticket` does not declare.

    Real tickets are flat. A deeply nested one is refused, because it would be costly to serialise
    for the signature check.
    """
    if sum(map(bytes(raw).count, b"[{")) > _MAX_TICKET_BRACKETS:
        raise malformed({"auth_data": "nested too deeply"})
    try:
        return msgspec.json.decode(raw)
    except DECODE_ERRORS as error:
        raise malformed({"auth_data": describe_problem(error)}) from None
