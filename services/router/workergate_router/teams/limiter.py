"""The limiter holds teams to their limits, across all routers that share a Redis.

A router first writes its tally with the new hold, and reads the others' in the same
transaction. Only then does it decide. So of two routers that want the last of a limit, the later
one sees the earlier.
"""

import contextlib
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from redis.asyncio.client import Pipeline

from workergate.http.context import RequestContext
from workergate.http.errors import DO_NOT_REPEAT
from workergate_router.errors import speaks_anthropic
from workergate_router.state.copy import StateCopy
from workergate_router.state.shared import OnReplies, SharedState
from workergate_router.teams.limit_replies import limit_error, limit_headers
from workergate_router.teams.limits import (
    RESERVATIONS_LAST_S,
    WINDOW_S,
    Account,
    Hold,
    Refusal,
    Tally,
    TokenClaim,
)
from workergate_router.teams.registry import TeamRegistry
from workergate_router.teams.team import Team
from workergate_router.teams.usage import month_of

_RENEW_S = RESERVATIONS_LAST_S / 4
# This stores one router's tally, as its last second and its content. It returns the other
# routers' tallies, and deletes those that count no longer.
_EXCHANGE = """
redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
local stored, others = redis.call('HGETALL', KEYS[1]), {}
for place = 1, #stored, 2 do
    local last_second, tally = string.match(stored[place + 1], '^(%d+) (.*)')
    if tonumber(last_second or 0) < tonumber(ARGV[3]) then
        redis.call('HDEL', KEYS[1], stored[place])
    elseif stored[place] ~= ARGV[1] then
        table.insert(others, tally)
    end
end
return others
"""

_encode = msgspec.msgpack.encode
_decode_tally = msgspec.msgpack.Decoder(Tally).decode


class Limiter:
    def __init__(self, shared: SharedState, teams: TeamRegistry, state_dir: Path) -> None:
        self._shared = shared
        self._teams = teams
        self._accounts: dict[str, Account] = {}
        self._due: dict[str, int] = {}  # the teams for the next round, and their changes so far
        self._renewed_at = 0.0
        # With this copy of the month's totals, a router that starts without Redis keeps budgets.
        self._copy = StateCopy(state_dir / "router-budgets.v1.json")
        month, spent = self._copy.read(tuple[str, dict[str, int]]) or ("", {})
        if month == month_of(time.time()):
            for name, tokens in spent.items():
                self._account(name).month_tokens = tokens

    async def reserve(self, team: Team, claim: TokenClaim, context: RequestContext) -> Hold:
        """Reserve a request and its tokens, or raise a 429. The reply gets the limits' headers."""
        try:
            if self._refusal(team, claim):
                await self._sync(team)  # another router may have released what it held
                self._check(team, claim)
            account, hold = self._account(team.name), Hold(team.name, int(time.time()), claim)
            account.undecided.count(hold, 1)
            try:
                await self._sync(team)
            finally:
                account.undecided.count(hold, -1)
                self._mark_due(team.name)
            self._check(team, claim)
            account.own.count(hold, 1)
            return hold
        finally:
            rates = self._account(team.name).rates(team)
            for_anthropic = speaks_anthropic(context.request)
            context.own_headers |= limit_headers(rates, time.time(), for_anthropic=for_anthropic)

    async def refuse_if_hopeless(self, team: Team, claim: TokenClaim) -> None:
        """Raise the 429 that waiting would not end, such as that of a spent budget."""
        if self._refusal(team, claim):
            await self._sync(team)
            if refusal := self._refusal(team, claim):
                error = limit_error(refusal, team, claim.least)
                if error.headers == DO_NOT_REPEAT:
                    raise error

    def settle(self, hold: Hold, tokens: int | None) -> None:
        """Replace a hold with the tokens used. None means that the request never started."""
        account = self._account(hold.team)
        account.own.count(hold, -1)
        if tokens is not None:
            account.settle(self._teams.named(hold.team), hold, tokens, time.time())
        self._mark_due(hold.team)
        self._shared.sync_soon()

    def add_to_round(self, transaction: Pipeline) -> OnReplies | None:
        now = time.time()
        is_renewal = not self._renewed_at <= now < self._renewed_at + _RENEW_S
        if is_renewal:
            self.save_budgets()
            for name, account in self._accounts.items():
                if account.own.reserved:
                    self._mark_due(name)
        elif not self._due:
            return None
        month, changes = month_of(now), dict(self._due)
        for name in changes:
            account = self._account(name)
            last_second = max([now, *account.own.owed])  # so that a debt outlasts this router
            tally = b"%d %b" % (last_second, _encode(account.own.plus(account.undecided, now)))
            key = f"{self._shared.prefix}tallies:{name}"
            transaction.eval(_EXCHANGE, 1, key, self._shared.router_id, tally, int(now) - WINDOW_S)
        # A renewal also reads the idle teams' budgets, so that they hold if Redis goes away.
        listed = self._teams.listed.values() if is_renewal else ()
        names = [*changes, *(team.name for team in listed if team.tokens_per_month is not None)]
        if not (before := {name: self._account(name).month_tokens for name in names}):
            return None
        transaction.hmget(f"{self._shared.prefix}tokens:{month}", list(before))

        def on_replies(replies: Sequence[Any]) -> None:
            *tallies, totals = replies
            for name, others in zip(changes, tallies, strict=True):
                self._accounts[name].others = list(_readable(others))
                if self._due[name] == changes[name]:
                    del self._due[name]
            for name, total in zip(before, totals, strict=True):
                account = self._accounts[name]
                settled_since = max(account.month_tokens - before[name], 0)
                account.month_tokens = int(total or 0) + settled_since
            if is_renewal:
                self._renewed_at = now

        return on_replies

    def save_budgets(self) -> None:
        listed = self._teams.listed.values()
        names = [team.name for team in listed if team.tokens_per_month is not None]
        spent = {name: self._account(name).month_tokens for name in names}
        self._copy.write((month_of(time.time()), spent) if spent else None)

    def _account(self, name: str) -> Account:
        account, now = self._accounts.get(name), time.time()
        if account is None:
            account = self._accounts[name] = Account()
        account.forget_old(month_of(now), now)
        return account

    def _refusal(self, team: Team, claim: TokenClaim) -> Refusal | None:
        return self._account(team.name).refusal(
            team, claim.least, time.time(), is_spare=claim.is_spare
        )

    def _check(self, team: Team, claim: TokenClaim) -> None:
        if refusal := self._refusal(team, claim):
            raise limit_error(refusal, team, claim.least)

    async def _sync(self, team: Team) -> None:
        self._mark_due(team.name)
        await self._shared.sync()

    def _mark_due(self, name: str) -> None:
        self._due[name] = self._due.get(name, 0) + 1


def _readable(tallies: list[bytes]) -> Iterator[Tally]:
    for encoded in tallies:
        with contextlib.suppress(ValueError):
            yield _decode_tally(encoded)
