"""A body that is mostly files gives the envelope that a full scan gives."""

import json
from random import Random

import pytest

from workergate.errors import PayloadError
from workergate.payloads.payload import Payload
from workergate_proxy.tickets.elided_body import LONG_BYTES, ElidedBody
from workergate_proxy.tickets.envelope import EnvelopeParser

PARSER = EnvelopeParser(unsecured=True, max_ticket_bytes=10_000)
FILE = "A" * 20 * LONG_BYTES


def test_any_large_body_gives_its_own_payload_ticket_and_session():
    random, elided = Random(1), 0

    def long_value():
        unit = random.choice(["A", "A", "A", "\\", "é", "a\n", [[1]], 'say "'])
        return unit * random.randrange(8 * LONG_BYTES)

    for number in range(30):
        payload = {f"file{n}": long_value() for n in range(random.randint(1, 2))} | {"n": 1}
        fields = [("payload", payload), ("auth_data", {"reqnum": number}), ("session_id", "s")]
        fields += [("unknown", long_value())] * (number % 5 == 0)
        random.shuffle(fields)
        body = bytearray(json.dumps(dict(fields), ensure_ascii=number % 2).encode())

        envelope, ticket = PARSER.parse(body)

        assert bytes(envelope.payload) == json.dumps(payload, ensure_ascii=number % 2).encode()
        assert (ticket.reqnum, envelope.session_id) == (number, "s")
        elided += bool(ElidedBody(body).text)
    assert elided >= 5


def test_another_field_that_looks_the_same_when_cut_is_not_taken_for_the_payload():
    payload = {"a": FILE[: LONG_BYTES - len('{"x": {"a": "')] + "#"}

    envelope, _ = PARSER.parse(json.dumps({"x": {"a": FILE}, "payload": payload}).encode())

    assert json.loads(bytes(envelope.payload)) == payload


def test_nothing_is_elided_up_to_an_escaped_quote_or_outside_a_string():
    assert not ElidedBody(json.dumps([FILE + '"']).encode()).text
    with pytest.raises(json.JSONDecodeError):
        json.loads(ElidedBody(f'[{" " * len(FILE)}"a"]'.encode()).text)


def test_a_fault_inside_a_file_is_found_when_the_payload_is_read():
    envelope, _ = PARSER.parse(f'{{"payload": {{"image": "{FILE}\n{FILE}"}}}}'.encode())

    with pytest.raises(PayloadError, match="cannot be read"):
        Payload(envelope.payload)
