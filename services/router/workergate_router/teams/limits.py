"""These pure rules decide whether a request fits into its team's limits.

A request reserves the most that it may use, and is settled with what it has used. Each router
counts its own requests in a `Tally`, and a limit applies to the sum of all routers' tallies.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from workergate_router.teams.team import Team

WINDOW_S = 60
# A router renews its tally more often than this, so an older one is that of a lost router.
RESERVATIONS_LAST_S = 10
_LONGEST_DEBT_S = 3600


class TokenClaim(NamedTuple):
    """The counts are equal if a request has a token limit. Otherwise its tokens are a guess."""

    least: int = 0  # this many must fit into the limits
    likely: int = 0  # this many are held of the minute, and any excess is paid back
    most: int = 0  # this many are held of the month; the engine's context allows no more
    is_spare: bool = False  # a batch's line leaves half of each minute's limit to live requests


class Hold(NamedTuple):
    """A hold is what one open request has reserved."""

    team: str
    second: int
    claim: TokenClaim


class Tally(Struct):
    """A tally is stored as a MessagePack map: keep its names, and give new fields defaults."""

    # These two hold the last minute, by the epoch second in which each request arrived.
    requests: dict[int, int] = {}
    tokens: dict[int, int] = {}
    reserved: int = 0  # the tokens of open requests, which the month's total does not have yet
    written_at: float = 0
    # These tokens were used beyond a guess. Each amount counts until a minute after its second.
    owed: dict[int, int] = {}

    def add(self, second: int, requests: int, tokens: int) -> None:
        self.requests[second] = self.requests.get(second, 0) + requests
        self.tokens[second] = self.tokens.get(second, 0) + tokens

    def count(self, hold: Hold, change: int) -> None:
        """Add an open request, or take it out with a `change` of -1."""
        self.add(hold.second, change, change * hold.claim.likely)
        self.reserved += change * hold.claim.most

    def plus(self, other: "Tally", written_at: float) -> "Tally":
        reserved = self.reserved + other.reserved
        both = Tally(dict(self.requests), dict(self.tokens), reserved, written_at, self.owed)
        for second, requests in other.requests.items():
            both.add(second, requests, other.tokens[second])
        return both

    def forget_old(self, now: float) -> None:
        # A second that is far ahead is left over from before the clock was set back.
        for second in [each for each in self.requests if abs(now - each) >= WINDOW_S]:
            del self.requests[second], self.tokens[second]
        for second in [each for each in self.owed if not -WINDOW_S < each - now <= _LONGEST_DEBT_S]:
            del self.owed[second]


class Rate(Struct, frozen=True):
    """This is the state of one limit by the minute."""

    unit: str  # "requests" or "tokens"
    limit: int
    by_second: list[dict[int, int]]  # from every router

    @property
    def used(self) -> int:
        return sum(sum(seconds.values()) for seconds in self.by_second)

    def wait_s(self, wanted: int, now: float, *, is_spare: bool = False) -> float:
        """Return how long it takes until `wanted` more fit, which is infinite if they never do."""
        if is_spare and wanted < self.limit:
            wanted = min(wanted + self.limit // 2, self.limit)
        if (excess := self.used + wanted - self.limit) <= 0:
            return 0
        for second, amount in sorted(pair for each in self.by_second for pair in each.items()):
            if (excess := excess - amount) <= 0:
                return second + WINDOW_S - now
        return math.inf

    def reset_s(self, now: float) -> float:
        """Return how long it takes until all of the limit is free again."""
        seconds = (second for each in self.by_second for second, used in each.items() if used)
        return max(max(seconds, default=0) + WINDOW_S - now, 0)


class TooFast(Struct, frozen=True):
    rate: Rate
    wait_s: float  # infinite if the request alone is over the limit


class OverBudget(Struct, frozen=True):
    tokens_left: int
    # The request would fit, but open requests have reserved the rest, and may not use it all.
    is_reserved: bool


Refusal = TooFast | OverBudget


class Account:
    """An account is what one router knows of a limited team's use."""

    def __init__(self) -> None:
        self.own = Tally()
        self.undecided = Tally()  # requests that wait for Redis to say what the others hold
        self.others: list[Tally] = []
        self.month = ""
        self.month_tokens = 0  # as Redis last said, plus what this router has settled since

    def forget_old(self, month: str, now: float) -> None:
        if month != self.month:
            self.month, self.month_tokens = month, 0
        for tally in (self.own, self.undecided, *self.others):
            tally.forget_old(now)

    def rates(self, team: Team) -> Iterator[Rate]:
        tallies = self.own, *self.others
        if team.requests_per_minute is not None:
            yield Rate("requests", team.requests_per_minute, [each.requests for each in tallies])
        if team.tokens_per_minute is not None:
            by_second = [part for each in tallies for part in (each.tokens, each.owed)]
            yield Rate("tokens", team.tokens_per_minute, by_second)

    def settle(self, team: Team, hold: Hold, tokens: int, now: float) -> None:
        """Add an ended request. What it used beyond its guess is paid back in the next minutes."""
        self.month_tokens += tokens
        self.own.add(hold.second, 1, min(tokens, hold.claim.likely))
        if (excess := tokens - hold.claim.likely) > 0 and team.tokens_per_minute:
            self.own.forget_old(now)  # its own minute may be over
            *_, rate = self.rates(team)
            minutes = (rate.used + excess - 1) // rate.limit
            second = int(now) + min(minutes * WINDOW_S, _LONGEST_DEBT_S)
            self.own.owed[second] = self.own.owed.get(second, 0) + excess

    def refusal(
        self, team: Team, tokens: int, now: float, *, is_spare: bool = False
    ) -> Refusal | None:
        """Return why one more request of that many tokens does not fit, or None if it does."""
        left = math.inf
        if team.tokens_per_month is not None:
            left = team.tokens_per_month - self.month_tokens
            if tokens > left:
                return OverBudget(max(left, 0), is_reserved=False)
        waits = [
            TooFast(
                rate, rate.wait_s(1 if rate.unit == "requests" else tokens, now, is_spare=is_spare)
            )
            for rate in self.rates(team)
        ]
        if (longest := max(waits, key=lambda each: each.wait_s, default=None)) and longest.wait_s:
            return longest
        alive = (each for each in self.others if now - each.written_at < RESERVATIONS_LAST_S)
        if tokens + self.own.reserved + sum(each.reserved for each in alive) > left:
            return OverBudget(int(left), is_reserved=True)
        return None
