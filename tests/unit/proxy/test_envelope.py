import codecs
import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from workergate.hooks import Payload, encode_json
from workergate.http.errors import HttpError
from workergate_proxy.tickets.envelope import EnvelopeParser, declared_cost

TICKET = {"url": "http://w", "signature": "s", "cost": 100, "reqnum": 1, "request_idx": 2}
parse = EnvelopeParser(unsecured=False, max_ticket_bytes=8192).parse
scalars = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text()
)
odd_scalars = (
    scalars | st.floats() | st.sampled_from(["\ud83d", "a\udc00", "NaN", "\\ud", "-Infinity"])
)
odd_values = st.recursive(odd_scalars, lambda inner: st.lists(inner), max_leaves=4)
values = st.recursive(
    scalars, lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner), max_leaves=8
)


def body(**parts):
    return json.dumps({"auth_data": TICKET, "payload": {}} | parts).encode()


def fields_named(data):
    with pytest.raises(HttpError) as caught:
        parse(data)
    assert caught.value.cause.status == 422
    return set(caught.value.fields)


@given(st.dictionaries(st.text(), values), st.sampled_from([None, 0, 3]), st.booleans())
def test_the_payload_comes_out_byte_for_byte(payload, indent, escape):
    sent = json.dumps(payload, indent=indent, ensure_ascii=escape).encode()

    envelope, _ = parse(b'{"payload": %b , "auth_data": %b}' % (sent, json.dumps(TICKET).encode()))

    assert bytes(envelope.payload) == sent


@given(st.integers(0, len(body())), st.integers(0, 5), st.binary(max_size=8))
def test_damaged_bytes_are_parsed_or_refused_with_422(start, length, inserted):
    status = None
    try:
        parse(body()[:start] + inserted + body()[start + length :])
    except HttpError as refusal:
        status = refusal.status

    assert status in (None, 422)


@given(st.sampled_from(sorted(TICKET)), values)
def test_an_accepted_ticket_has_usable_numbers(name, value):
    with contextlib.suppress(HttpError):
        _, ticket = parse(body(auth_data=TICKET | {name: value}))

        assert 0 <= declared_cost(ticket) < float("inf")
        assert all(type(n) is int and 0 <= n < 2**63 for n in (ticket.reqnum, ticket.request_idx))


@pytest.mark.parametrize(
    ("data", "fields"),
    [
        (b"", {"body"}),
        (b"[]", {"body"}),
        (b"{}", {"auth_data", "payload"}),
        (b'{"payload": ' + b"[" * 200_000, {"body"}),
        (body(payload=[]), {"payload"}),
        (body(session_id=[[]] * 9), {"session_id"}),
        (body(auth_data="ticket"), {"auth_data"}),
        (body(auth_data=TICKET | {"padding": "x" * 9000}), {"auth_data"}),
        (body(auth_data=TICKET | {"cost": "inf"}), {"auth_data.cost"}),
        (body().replace(b"100", b"1e999"), {"auth_data.cost"}),
        (body().replace(b'"s"', b'"\xff"'), {"auth_data.signature"}),
        (
            body(auth_data={"url": "u", "cost": 1, "reqnum": -1, "request_idx": 2**63}),
            {"auth_data.signature", "auth_data.reqnum", "auth_data.request_idx"},
        ),
    ],
    ids=lambda each: str(each)[:50] if isinstance(each, bytes) else "",
)
def test_each_wrong_field_is_named(data, fields):
    assert fields_named(data) == fields


def test_a_cost_may_be_a_string_and_a_file_may_begin_with_a_byte_order_mark():
    _, ticket = parse(codecs.BOM_UTF8 + body(auth_data=TICKET | {"cost": "12.5"}))

    assert float(ticket.cost) == 12.5


@pytest.mark.parametrize(("ticket", "index"), [(None, None), ({"request_idx": 1, "url": "u"}, 1)])
def test_unsecured_takes_part_of_a_ticket_or_none(ticket, index):
    parser = EnvelopeParser(unsecured=True, max_ticket_bytes=8192)

    assert parser.parse(body(auth_data=ticket))[1].request_idx == index


@given(st.dictionaries(st.text() | st.just("NaN"), odd_values), st.sampled_from([None, 2]))
def test_whatever_pythons_json_writes_comes_out_byte_for_byte(payload, indent):
    sent = json.dumps(payload, indent=indent).encode()

    envelope, _ = parse(b'{"auth_data": %b, "payload": %b}' % (json.dumps(TICKET).encode(), sent))
    fields = Payload(envelope.payload)

    assert bytes(envelope.payload) == sent
    assert json.dumps(dict(fields)) == json.dumps(payload)
    for rewritten in (encode_json(dict(fields)), fields.with_fields().raw):
        assert json.dumps(json.loads(bytes(rewritten))) == json.dumps(payload)


@pytest.mark.parametrize("payload", [b'{"a": 1NaN}', b'{"a": nan}', b'{"a": NaN'])
def test_what_is_not_even_pythons_json_is_refused(payload):
    assert fields_named(b'{"payload": %b}' % payload) == {"body"}


def test_a_repeated_field_beside_a_nan_is_refused_and_not_misread():
    assert fields_named(b'{"payload": {"a": 1}, "x": NaN, "payload": {"b": 22}}') == {"body"}


def test_a_null_cost_counts_as_the_clients_default():
    assert declared_cost(parse(body(auth_data=TICKET | {"cost": None}))[1]) == 100
