"""These rules say how many tokens a request may use, how many it has used, and what they cost.

Its tokens are the engine's counts where the reply has them, and otherwise estimates.
"""

import math

from workergate.payloads.reply_stats import Counts, ReplyStats, TokenRates, stated_counts
from workergate.payloads.request_size import size_of
from workergate.profiles.routes import MAX_WORKLOAD
from workergate.vast.extensions import OfferedRoute
from workergate_router.attempt import Attempt
from workergate_router.fleet.worker import Worker
from workergate_router.request import GatewayRequest, Payload
from workergate_router.teams.limiter import TokenClaim

# A request without a token limit reserves this much for each answer, or twice the usual answer.
_LONG_ANSWER_TOKENS = 1000
# Until a worker has said which fields its routes have, these cover the usual APIs.
_ANY_ROUTE = OfferedRoute(
    "", prompt=("prompt", "messages", "input", "system", "instructions", "tools"), copies=("n",)
)


def claim_tokens(request: GatewayRequest, worker: Worker | None) -> TokenClaim:
    """Return the most that a request may use, which its team's limits must have room for."""
    route = worker.route(request.path) if worker else _ANY_ROUTE
    rates = worker.offer.token_rates if worker else TokenRates()
    if not route.prompt:
        return TokenClaim(1, 1)  # it may state counts all the same, so a spent budget refuses it
    size = size_of(request.payload.fields, route, request.payload.token_limit(route))
    prompt = rates.prompt_tokens(size)
    if size.limit < math.inf:
        most = math.ceil(prompt + size.answers * min(size.limit, MAX_WORKLOAD))
        return TokenClaim(most, most)
    answer = max(2 * rates.per_answer, _LONG_ANSWER_TOKENS)
    return TokenClaim(math.ceil(prompt + size.answers), math.ceil(prompt + size.answers * answer))


def engine_seconds(attempt: Attempt, counts: Counts | None, took_s: float, now: float) -> float:
    """Return the time of a full engine that an attempt has used, which lasted `took_s`.

    Tokens are priced if the worker has measured that. Other work gets its slots' share of the time.
    """
    prices = attempt.worker.offer.prices
    if not (prices and counts and attempt.route.prompt):
        share_s = attempt.worker.slots.clock_s(now) - attempt.clock_s
        return share_s * (attempt.slots or 1)
    uncached = counts.prompt * prices.uncached_share
    if counts.cached:
        uncached = counts.prompt - counts.cached
    return min(uncached * prices.prompt_token_s + counts.answer * prices.answer_token_s, took_s)


def count_tokens(payload: Payload, attempt: Attempt, reply_stats: ReplyStats) -> Counts | None:
    """Count the tokens of a reply, or of a request whose client left before the reply came."""
    route, offer = attempt.route, attempt.worker.offer
    # A route without prompt fields, such as /tokenize, may return counts of tokens that it never
    # processed. So there only a `usage` object is trusted.
    if not route.prompt:
        return stated_counts(reply_stats.usage_object())
    usage = reply_stats.usage()
    if usage.prompt and usage.answer is not None and not route.usage_of_one:
        return stated_counts(usage)  # this usual case skips `size_of`, which scans the prompt
    size, rates = size_of(payload.fields, route, payload.token_limit(route)), offer.token_rates
    context = offer.context_lengths.get(attempt.model, 0)
    return reply_stats.billed_counts(
        usage, size, rates, counts_one_answer=route.usage_of_one, context=context
    )
