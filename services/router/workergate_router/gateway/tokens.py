"""These rules say how many tokens a request may use, how many it has used, and what they cost.

Its tokens are the engine's counts where the reply has them, and otherwise estimates.
"""

import math

import msgspec
from msgspec.structs import replace

from workergate.payloads.payload import first_number
from workergate.payloads.reply_stats import Counts, ReplyStats, TokenRates, stated_counts
from workergate.payloads.request_size import size_of
from workergate.profiles.routes import MAX_WORKLOAD
from workergate.vast.extensions import OfferedRoute
from workergate_router.attempt import Attempt
from workergate_router.fleet.worker import Worker
from workergate_router.request import GatewayRequest, Payload
from workergate_router.resuming.seam import Seam
from workergate_router.teams.limits import TokenClaim

_LONG_ANSWER_TOKENS = 1000  # the guess for a request that has no token limit
_LONG_CONTEXT_TOKENS = 131_072  # for an engine that does not give its own
# Until a worker has said which fields its routes have, these cover the usual APIs.
_ANY_ROUTE = OfferedRoute(
    "", prompt=("prompt", "messages", "input", "system", "instructions", "tools"), copies=("n",)
)
_NULL = msgspec.Raw(b"null")


def claim_tokens(request: GatewayRequest, worker: Worker | None) -> TokenClaim:
    """Return the most that a request may use, which its team's limits must have room for."""
    route = worker.route(request.path) if worker else _ANY_ROUTE
    rates = worker.offer.token_rates if worker else TokenRates()
    payload = request.payload
    if not route.prompt:  # such as reranking, which states its counts all the same
        guess = math.ceil(min(len(payload.body) * rates.per_byte, _LONG_CONTEXT_TOKENS))
        return TokenClaim(1, guess, guess)
    size = size_of(payload.fields, route, _highest_limit(payload, route))
    answers = [min(size.limit, MAX_WORKLOAD)] * 3
    if size.limit == math.inf:
        context = max(worker.offer.context_lengths.values(), default=0) if worker else 0
        longest = context or _LONG_CONTEXT_TOKENS
        answers = [1, min(max(2 * rates.per_answer, _LONG_ANSWER_TOKENS), longest), longest]
    prompt = rates.prompt_tokens(size)
    least, likely, most = (math.ceil(prompt + size.answers * each) for each in answers)
    return TokenClaim(least, likely, most)


def _highest_limit(payload: Payload, route: OfferedRoute) -> float | None:
    """Take the highest of several token limits, for engines differ on which one wins."""
    given = [path for path in route.limit if payload.fields.get(path.split(".")[0], _NULL) != _NULL]
    # Engines take 0 or -1 for "no limit".
    return max((first_number(payload.fields, [path]) or math.inf for path in given), default=None)


def engine_seconds(attempt: Attempt, counts: Counts | None, took_s: float, now: float) -> float:
    """Return the time of a full engine that an attempt has used, which lasted `took_s`.

    Tokens are priced if the worker has measured that. Other work gets its slots' share of the time.
    """
    slot_s = attempt.worker.slots.engine_s_per_slot(now) - attempt.engine_s_per_slot
    share_s = slot_s * (attempt.slots or 1)
    prices = attempt.worker.offer.prices
    if not (prices and counts and attempt.route.prompt):
        return share_s
    uncached = counts.prompt * prices.uncached_share
    if counts.cached or (counts.cached == 0 and prices.trusts_zero_cached):
        uncached = counts.prompt - counts.cached
    priced_s = min(uncached * prices.prompt_token_s + counts.answer * prices.answer_token_s, took_s)
    # If its client left before the reply, nothing but the time shows what the engine has decoded.
    has_unseen_answer = counts.answer_is_estimate and not counts.answer
    return max(priced_s, share_s) if has_unseen_answer else priced_s


def continued_counts(counts: Counts, seam: Seam) -> tuple[Counts, Counts]:
    """Return what a continuation has added to its answer, and the counts of the whole request."""
    answer = 0 if seam.is_muted else counts.answer
    # An estimate was made from the client's own payload, so it does not include the prefill.
    prompt = max(counts.prompt - (0 if counts.prompt_is_estimate else seam.prefill_tokens), 0)
    cached = counts.cached and min(counts.cached, round(prompt))
    whole = replace(counts, prompt=prompt, cached=cached, answer=seam.answer_tokens + answer)
    return replace(counts, prompt=0, cached=None, answer=answer), whole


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
