"""A limited team is told of its limits in the headers and errors that its client knows."""

import math
import time
from collections.abc import Iterable

from workergate.http.errors import DO_NOT_REPEAT, HttpError, retry_after
from workergate_router.errors import INSUFFICIENT_QUOTA, RETRY_SOON
from workergate_router.teams.limits import OverBudget, Rate, Refusal
from workergate_router.teams.team import Team


def limit_headers(rates: Iterable[Rate], now: float, *, for_anthropic: bool) -> dict[str, str]:
    headers = {}
    for rate in rates:
        reset_s = math.ceil(rate.reset_s(now))
        if for_anthropic:
            name = f"anthropic-ratelimit-{rate.unit}-{{}}"
            reset = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(now + reset_s))
        else:
            name, reset = f"x-ratelimit-{{}}-{rate.unit}", f"{reset_s}s"
        headers[name.format("limit")] = str(rate.limit)
        headers[name.format("remaining")] = str(max(rate.limit - rate.used, 0))
        headers[name.format("reset")] = reset
    return headers


def limit_error(refusal: Refusal, team: Team, tokens: int) -> HttpError:
    """Return the 429. Clients ignore error codes, so a header says if a retry is useless."""
    needs = f"this request needs up to {tokens:,} (its prompt and `max_tokens`)"
    if isinstance(refusal, OverBudget):
        left = (
            f"the team {team.name} has {refusal.tokens_left:,} of its "
            f"{team.tokens_per_month:,} tokens_per_month left"
        )
        if refusal.is_reserved:
            advice = "with a lower `max_tokens`, more fit at once"
            message = f"{left}, which its open requests have reserved; {advice}"
            return HttpError(429, message, RETRY_SOON)
        message = f"{left}, and {needs}" if refusal.tokens_left else left
        return HttpError(429, message, DO_NOT_REPEAT, code=INSUFFICIENT_QUOTA)
    rate = refusal.rate
    limit = f"the team {team.name} has a limit of {rate.limit:,} {rate.unit}_per_minute"
    if refusal.wait_s == math.inf:
        return HttpError(429, f"{limit}, and {needs}" if rate.limit else limit, DO_NOT_REPEAT)
    headers = retry_after(refusal.wait_s)
    return HttpError(429, f"{limit}; try again in {headers['Retry-After']} s", headers)
