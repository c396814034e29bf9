"""The limiter holds teams to their limits, across all routers that share a Redis.

A router first writes its tally with the new reservation, and reads the others' in the same
transaction. Only then does it decide. So of two routers that want the last of a limit, the later
one sees the earlier.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec
from redis.asyncio.client import Pipeline

from workergate.http.context import RequestContext
from workergate_router.errors import speaks_anthropic
from workergate_router.state.shared import PREFIX, OnReplies, SharedState
from workergate_router.teams.limit_replies import limit_error, limit_headers
from workergate_router.teams.limits import RESERVATIONS_LAST_S, WINDOW_S, Account, Refusal, Tally
from workergate_router.teams.registry import TeamRegistry
from workergate_router.teams.team import Team
from workergate_router.teams.usage import month_of, month_tokens_key

_RENEW_S = RESERVATIONS_LAST_S / 4
# This stores one router's tally, as its time and its content. It returns the other routers'
# tallies, and deletes those that count no longer.
_EXCHANGE = """
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
local stored, others = redis.call('HGETALL', KEYS[1]), {}
for place = 1, #stored, 2 do
    local written_at, tally = string.match(stored[place + 1], '^(%d+) (.*)')
    if tonumber(written_at or 0) < tonumber(ARGV[3]) then
        redis.call('HDEL', KEYS[1], stored[place])
    elseif stored[place] ~= ARGV[1] then
        table.insert(others, tally)
    end
end
return others
"""

_encode = msgspec.msgpack.encode
_decode_tally = msgspec.msgpack.Decoder(Tally).decode


class TokenClaim(NamedTuple):
    """A request's tokens are known only roughly before it runs."""

    needed: int = 0  # this many must fit into the limits
    reserved: int = 0  # this many are held, which is more if the request has no token limit


class Reservation(NamedTuple):
    team: str
    second: int
    tokens: int


class Limiter:
    def __init__(self, shared: SharedState, teams: TeamRegistry) -> None:
        self._shared = shared
        self._teams = teams
        self._accounts: dict[str, Account] = {}
        self._due: dict[str, int] = {}  # the teams for the next round, and their changes so far
        self._renewed_at = 0.0

    async def reserve(self, team: Team, claim: TokenClaim, context: RequestContext) -> Reservation:
        """Reserve a request and its tokens, or raise a 429. The reply gets the limits' headers."""
        try:
            if self._refusal(team, claim):
                await self._sync(team)  # another router may have released what it held
                self._check(team, claim)
            account, second = self._account(team.name), int(time.time())
            account.undecided.hold(second, claim.reserved, 1)
            try:
                await self._sync(team)
            finally:
                account.undecided.hold(second, claim.reserved, -1)
                self._mark_due(team.name)
            self._check(team, claim)
            account.own.hold(second, claim.reserved, 1)
            return Reservation(team.name, second, claim.reserved)
        finally:
            rates = self._account(team.name).rates(team)
            for_anthropic = speaks_anthropic(context.request)
            context.own_headers |= limit_headers(rates, time.time(), for_anthropic=for_anthropic)

    def settle(self, reservation: Reservation, tokens: int | None) -> None:
        """Replace a reservation with the tokens used. None means that the request never started."""
        account = self._account(reservation.team)
        account.own.hold(reservation.second, reservation.tokens, -1)
        if tokens is not None:
            account.own.add(reservation.second, 1, tokens)
            account.month_tokens += tokens
        self._mark_due(reservation.team)
        self._shared.sync_soon()

    def add_to_round(self, transaction: Pipeline) -> OnReplies | None:
        now = time.time()
        if abs(now - self._renewed_at) > _RENEW_S:
            # This also keeps what the router knows current, for when Redis goes away.
            self._renewed_at = now
            for team in self._teams.listed.values():
                if team.has_limit:
                    self._due.setdefault(team.name, 0)
        if not self._due:
            return None
        changes = dict(self._due)
        accounts = {name: self._account(name) for name in changes}
        tokens_before = {name: account.month_tokens for name, account in accounts.items()}
        for name, account in accounts.items():
            tally = b"%d %b" % (now, _encode(account.own.plus(account.undecided, now)))
            key = f"{PREFIX}tallies:{name}"
            transaction.eval(_EXCHANGE, 1, key, self._shared.router_id, tally, int(now) - WINDOW_S)
            transaction.hget(month_tokens_key(account.month), name)

        def on_replies(replies: Sequence[Any]) -> None:
            for name, tallies, tokens in zip(accounts, replies[::2], replies[1::2], strict=True):
                account = accounts[name]
                account.others = list(_readable(tallies))
                settled_since = max(account.month_tokens - tokens_before[name], 0)
                account.month_tokens = int(tokens or 0) + settled_since
                if self._due[name] == changes[name]:
                    del self._due[name]

        return on_replies

    def _account(self, name: str) -> Account:
        account, now = self._accounts.get(name), time.time()
        if account is None:
            account = self._accounts[name] = Account()
        account.forget_old(month_of(now), now)
        return account

    def _refusal(self, team: Team, claim: TokenClaim) -> Refusal | None:
        return self._account(team.name).refusal(team, claim.needed, time.time())

    def _check(self, team: Team, claim: TokenClaim) -> None:
        if refusal := self._refusal(team, claim):
            raise limit_error(refusal, team, claim.needed)

    async def _sync(self, team: Team) -> None:
        self._mark_due(team.name)
        await self._shared.sync()

    def _mark_due(self, name: str) -> None:
        self._due[name] = self._due.get(name, 0) + 1


def _readable(tallies: list[bytes]) -> Iterator[Tally]:
    for encoded in tallies:
        with contextlib.suppress(ValueError):
            yield _decode_tally(encoded)
