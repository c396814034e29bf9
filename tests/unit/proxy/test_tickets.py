import json

import msgspec
import pytest

from tests.support.control_plane import make_ticket, public_pem
from workergate.http.errors import HttpError
from workergate.vast.signatures import parse_key
from workergate_proxy.tickets.checker import TicketChecker
from workergate_proxy.tickets.envelope import Ticket
from workergate_proxy.tickets.replay import ReplayCache

URL = "https://203.0.113.7:40123"
FORGED = "the ticket's signature does not match"
REPLAYED = "the ticket has been used; ask /route/ for a new one"
OTHER_WORKER = "the ticket is for another worker's URL"


def make_checker(accept_url_signed=True):
    checker = TicketChecker(URL, ReplayCache(), accept_url_signed=accept_url_signed)
    checker.set_key(parse_key(public_pem("first")))
    return checker


def check(checker, ticket):
    """Return why the ticket is refused, if it is."""
    raw = json.dumps(ticket).encode()
    try:
        checker.redeem(checker.verify(msgspec.json.decode(raw, type=Ticket), msgspec.Raw(raw)))
    except HttpError as refusal:
        return str(refusal)
    return None


def test_a_ticket_signed_over_the_url_works_again_and_again():
    checker = make_checker()

    assert [check(checker, make_ticket(URL, 1)) for _ in range(3)] == [None] * 3


@pytest.mark.parametrize(
    "fields", [{}, {"endpoint_id": 7}, {"cost": 100}, {"cost": "5"}, {"endpoint": "é/ü"}]
)
def test_a_fully_signed_ticket_works_once(fields):
    checker, ticket = make_checker(), make_ticket(URL, 1, full=True, **fields)

    assert check(checker, ticket | {"request_idx": 2}) == FORGED
    assert check(checker, ticket) is None
    assert check(checker, ticket | {"__request_id": "other"}) == REPLAYED


@pytest.mark.parametrize("signature", ["", "AAAA", "not base64 é"])
def test_a_forged_signature_fails(signature):
    ticket = make_ticket(URL, 1) | {"signature": signature}

    assert check(make_checker(), ticket) == FORGED


def test_a_nested_ticket_is_refused_before_it_is_printed():
    ticket = make_ticket(URL, 1) | {"x": json.loads("[" * 50 + "]" * 50)}

    assert check(make_checker(), ticket) == "auth_data: nested too deeply"


def test_a_genuine_ticket_for_another_worker_fails():
    assert check(make_checker(), make_ticket("https://203.0.113.7:1", 1)) == OTHER_WORKER


def test_the_older_protocol_takes_only_fully_signed_tickets():
    checker = make_checker(accept_url_signed=False)

    assert check(checker, make_ticket(URL, 1)) == FORGED
    assert check(checker, make_ticket(URL, 1, full=True)) is None


def test_a_new_key_forgets_the_remembered_signature():
    checker = make_checker()
    assert check(checker, make_ticket(URL, 1)) is None

    checker.set_key(parse_key(public_pem("second")))

    assert check(checker, make_ticket(URL, 1)) == FORGED


def test_tickets_work_in_any_order_within_the_window_and_never_again_beyond_it():
    used = ReplayCache(window=3)

    assert [used.use(nonce) for nonce in (50, 10, 30, 20, 60)] == [True] * 5
    assert [used.use(nonce) for nonce in (10, 20, 25, 30, 60)] == [False] * 5
    assert used.use(40)
    assert len(used.nonces) == 3
