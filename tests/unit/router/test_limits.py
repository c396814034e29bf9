import json
import math
from types import SimpleNamespace

import pytest

from workergate.vast.extensions import Offer, OfferedRoute
from workergate_router.gateway.parsing import RequestParser
from workergate_router.gateway.tokens import claim_tokens
from workergate_router.teams.limit_replies import limit_headers
from workergate_router.teams.limits import (
    RESERVATIONS_LAST_S,
    Account,
    Hold,
    OverBudget,
    Tally,
    TokenClaim,
)
from workergate_router.teams.team import Team

BY_MINUTE = Team("red", requests_per_minute=3, tokens_per_minute=1000)
BY_MONTH = Team("red", tokens_per_month=1000)


def account_at(now):
    """Two routers have admitted a request each: 600 tokens at second 100, and 300 at 130."""
    account = Account()
    account.own.add(100, 1, 600)
    account.others = [Tally({130: 1}, {130: 300})]
    account.forget_old("2026-01", now)
    return account


@pytest.mark.parametrize(
    ("now", "tokens", "wait_s"),
    [(140, 100, 0), (140, 101, 20), (140, 701, 50), (160, 700, 0), (140, 1001, math.inf)],
)
def test_a_request_is_told_when_enough_of_the_last_minute_has_passed(now, tokens, wait_s):
    refusal = account_at(now).refusal(BY_MINUTE, tokens, now)

    assert (refusal.wait_s if refusal else 0) == wait_s


def test_the_longer_of_two_waits_counts():
    account = account_at(140)
    account.own.add(135, 1, 0)

    assert account.refusal(BY_MINUTE, 1, 140).rate.unit == "requests"
    assert account.refusal(BY_MINUTE, 701, 140).wait_s == 50


def test_a_clock_that_is_set_back_blocks_nobody():
    assert account_at(now=-3600).refusal(BY_MINUTE, 1000, -3600) is None


def test_a_budget_is_spent_only_by_what_has_been_used():
    account = Account()
    account.month_tokens, account.own.reserved = 500, 200
    account.others = [Tally(reserved=200, written_at=0)]

    assert account.refusal(BY_MONTH, 100, now=1) is None
    assert account.refusal(BY_MONTH, 101, now=1) == OverBudget(500, is_reserved=True)
    assert account.refusal(BY_MONTH, 501, now=1) == OverBudget(500, is_reserved=False)
    assert account.refusal(BY_MONTH, 300, now=RESERVATIONS_LAST_S) is None  # that router is lost

    account.forget_old("the next month", 1)
    assert account.refusal(BY_MONTH, 600, now=1) is None


def test_each_api_gets_its_own_headers():
    rates = list(account_at(140).rates(BY_MINUTE))[1:]

    assert limit_headers(rates, 140, for_anthropic=False) == {
        "x-ratelimit-limit-tokens": "1000",
        "x-ratelimit-remaining-tokens": "100",
        "x-ratelimit-reset-tokens": "50s",
    }
    assert limit_headers(rates, 140, for_anthropic=True) == {
        "anthropic-ratelimit-tokens-limit": "1000",
        "anthropic-ratelimit-tokens-remaining": "100",
        "anthropic-ratelimit-tokens-reset": "1970-01-01T00:03:10Z",
    }


def test_what_a_long_request_had_not_reserved_counts_from_its_end():
    account, hold = Account(), Hold("red", 100, TokenClaim(1, 200, 5000))
    account.settle(BY_MINUTE, hold, 1100, now=170)
    account.forget_old("2026-01", 170)

    assert account.refusal(BY_MINUTE, 100, 170) is None
    assert account.refusal(BY_MINUTE, 101, 170).wait_s == 60


def test_a_burst_of_answers_that_outgrow_their_guess_is_paid_back():
    account, hold = Account(), Hold("red", 100, TokenClaim(1, 200, 5000))
    team = Team("red", tokens_per_minute=1000)
    for _ in range(5):
        account.settle(team, hold, 1000, now=110)

    def is_refused_at(now):
        account.forget_old("2026-01", now)
        return bool(account.refusal(team, 500, now))

    assert [is_refused_at(110 + 60 * n - 1) for n in range(1, 7)] == [True] * 5 + [False]


@pytest.mark.parametrize(
    ("path", "payload", "claim"),
    [
        ("/text", {"max_tokens": 50, "n": 2}, (100, 100, 100)),
        ("/text", {"n_predict": 7, "max_tokens": None}, (7, 7, 7)),
        ("/text", {"n_predict": 1, "max_tokens": 50}, (50, 50, 50)),
        ("/text", {"n_predict": -1, "max_tokens": 1}, (1, 1000, 4096)),
        ("/text", {"prompt": "x" * 398}, (101, 1100, 4196)),
        ("/rerank", {"query": "x" * 387}, (1, 100, 100)),
    ],
)
def test_a_request_claims_the_most_that_it_may_use(path, payload, claim):
    text = OfferedRoute(
        "/text", prompt=("prompt",), limit=("n_predict", "max_tokens"), copies=("n",)
    )
    worker = SimpleNamespace(
        offer=Offer(context_lengths={"a": 4096}),
        route={"/text": text, "/rerank": OfferedRoute("/rerank")}.get,
    )
    request = RequestParser(int, 0).request(None, BY_MONTH, path, json.dumps(payload).encode())

    assert claim_tokens(request, worker) == TokenClaim(*claim)
