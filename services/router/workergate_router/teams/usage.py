"""Usage is what each team has used, by model and day. Redis keeps it for good.

Each source, which is a router or a worker, states its own running totals, and Redis adds what has
grown since that source's last statement. So a statement that arrives twice counts once.
"""

import contextlib
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from msgspec import Struct
from redis.asyncio.client import Pipeline

from workergate.bus.redis_bus import REDIS_ERRORS
from workergate.http.errors import HttpError
from workergate.payloads.reply_stats import Counts
from workergate.vast.extensions import UsageReport
from workergate.vast.usage import OWN, UsageRow, day_of
from workergate_router.errors import RETRY_SOON
from workergate_router.state.copy import StateCopy
from workergate_router.state.shared import OnReplies, SharedState

_DAY_S = 86_400
_REPORTS_ACCEPTED_S = 90 * _DAY_S
_STATEMENTS_KEPT_S = _REPORTS_ACCEPTED_S + 2 * _DAY_S
_LARGEST = 1e15  # Lua's numbers are exact up to here
_COUNTS = ("requests", "input_tokens", "cached_tokens", "output_tokens")
_ENGINE_TIME = "engine_microseconds"

# The arguments are flat, because some builds of Redis 6.0 lack Lua's JSON library.
_ADD_GROWTH = """
local prefix, kept_s = ARGV[1], ARGV[2]
for place = 3, #ARGV, 7 do
    local source, day, team, served_by, stated_model, model, totals = unpack(ARGV, place, place + 6)
    local stated, month = prefix .. 'stated:' .. source .. ':' .. day, string.sub(day, 1, 7)
    for column, total in string.gmatch(totals, '(%S+) (%d+)') do
        local field = table.concat({team, column, served_by, stated_model}, ' ')
        local growth = tonumber(total) - (tonumber(redis.call('HGET', stated, field)) or 0)
        if growth > 0 then
            growth = string.format('%d', growth)
            redis.call('HSET', stated, field, total)
            redis.call('HINCRBY', prefix .. 'usage:' .. month .. ':' .. team,
                table.concat({day, column, served_by, model}, ' '), growth)
            if column == 'input_tokens' or column == 'output_tokens' then
                redis.call('HINCRBY', prefix .. 'tokens:' .. month, team, growth)
            end
        end
    end
    redis.call('SADD', prefix .. 'usage', month .. ':' .. team)
    redis.call('EXPIRE', stated, kept_s)
end
"""


def month_of(epoch_s: float) -> str:
    return day_of(epoch_s)[:7]


class _Statement(Struct, array_like=True):
    source: str
    day: str
    team: str
    served_by: str
    stated_model: str  # empty if a worker knows no name for its model
    model: str
    totals: dict[str, int]

    @classmethod
    def of(cls, source: str, row: UsageRow, model: str) -> "_Statement":
        totals = {name: getattr(row, name) for name in _COUNTS}
        totals[_ENGINE_TIME] = round(min(row.engine_seconds * 1e6, _LARGEST))
        return cls(source, row.day, row.key, row.served_by, row.model, model, totals)

    @property
    def id(self) -> tuple[str, ...]:
        return self.source, self.day, self.team, self.served_by, self.stated_model

    @property
    def arguments(self) -> tuple[str, ...]:
        totals = " ".join(f"{column} {total}" for column, total in self.totals.items())
        return (*self.id, self.model, totals)


class Usage:
    def __init__(self, shared: SharedState, state_dir: Path) -> None:
        self._shared = shared
        self._own: dict[tuple[str, ...], UsageRow] = {}  # by day, team, model and `served_by`
        self._changed: set[tuple[str, ...]] = set()
        self._day, self._day_number = "", 0.0
        # While Redis is away, this file holds the statements that it has not taken.
        self._spool = StateCopy(state_dir / "router-usage.v1.json")
        self._unwritten = {each.id: each for each in self._spool.read(list[_Statement]) or ()}

    def record(
        self, team: str, model: str, counts: Counts | None, engine_s: float, served_by: str = OWN
    ) -> None:
        """Count a request that has been at an engine."""
        if (day_number := (now := time.time()) // _DAY_S) != self._day_number:
            self._day, self._day_number = day_of(now), day_number
        if (row := self._own.get(place := (self._day, team, model, served_by))) is None:
            row = self._own[place] = UsageRow(self._day, team, model, served_by=served_by)
        row.requests += 1
        row.engine_seconds += engine_s
        if counts:
            row.input_tokens += round(counts.prompt)
            row.cached_tokens += counts.cached or 0
            row.output_tokens += round(counts.answer)
        self._changed.add(place)

    def record_report(self, report: UsageReport, default_model: str) -> None:
        """Take a worker's totals. Very old ones are left out: Redis no longer knows their last."""
        oldest = day_of(time.time() - _REPORTS_ACCEPTED_S)
        for row in report.rows:
            statement = _Statement.of(report.source, row, row.model or default_model)
            labels = f"{row.day} {row.key} {row.served_by}"
            is_sound = re.fullmatch(rf"\d{{4}}-\d\d-\d\d \S+ {OWN}", labels) and all(
                0 <= total <= _LARGEST for total in statement.totals.values()
            )
            if is_sound and row.day >= oldest:
                self._unwritten[statement.id] = statement

    def own_totals(self) -> dict[str, UsageRow]:
        """Return each team's requests and engine time through this router, since its start."""
        totals: dict[str, UsageRow] = {}
        for row in self._own.values():
            total = totals.setdefault(row.key, UsageRow("", row.key, ""))
            total.requests += row.requests
            total.engine_seconds += row.engine_seconds
        return totals

    async def rows(self, team: str | None, first_day: str, last_day: str) -> list[UsageRow]:
        """Return the usage of one team or of all. Raise a 503 while Redis is away."""
        await self._shared.sync()
        rows: list[UsageRow] = []
        for name in map(bytes.decode, await self._read("SMEMBERS", "usage")):
            month, _, owner = name.partition(":")
            if team in (None, owner) and first_day[:7] <= month <= last_day[:7]:
                rows += _rows_in(owner, await self._read("HGETALL", f"usage:{name}"))
        wanted = (row for row in rows if first_day <= row.day <= last_day)
        return sorted(wanted, key=lambda row: (row.day, row.key, row.model, row.served_by))

    async def _read(self, command: str, key: str) -> Any:
        redis: Any = self._shared.redis
        async with self._shared.reading:
            with contextlib.suppress(*REDIS_ERRORS):
                if not self._shared.problem:
                    return await redis.execute_command(command, self._shared.prefix + key)
        raise HttpError(
            503, "Redis holds the usage, and it is away", RETRY_SOON, code="server_error"
        )

    def add_to_round(self, transaction: Pipeline) -> OnReplies | None:
        if self._shared.problem:
            self.spool()
        self._state_own_changes()
        if not (statements := list(self._unwritten.values())):
            return None
        arguments = (text for statement in statements for text in statement.arguments)
        transaction.eval(_ADD_GROWTH, 0, self._shared.prefix, _STATEMENTS_KEPT_S, *arguments)

        def on_replies(_: Sequence[Any]) -> None:
            for statement in statements:
                if self._unwritten[statement.id] is statement:
                    del self._unwritten[statement.id]
            self._spool.write(None)

        return on_replies

    def spool(self) -> None:
        """Make the file hold what Redis has not taken, so that it outlasts this process."""
        self._state_own_changes()
        self._spool.write(list(self._unwritten.values()))

    def _state_own_changes(self) -> None:
        while self._changed:
            row = self._own[self._changed.pop()]
            statement = _Statement.of(self._shared.router_id, row, row.model)
            self._unwritten[statement.id] = statement


def _rows_in(team: str, stored: dict[bytes, bytes]) -> list[UsageRow]:
    rows: dict[tuple[str, ...], UsageRow] = {}
    for field, total in stored.items():
        day, column, served_by, model = field.decode().split(" ", 3)
        blank = UsageRow(day, team, model, served_by=served_by)
        row = rows.setdefault((day, model, served_by), blank)
        if column == _ENGINE_TIME:
            row.engine_seconds = int(total) / 1e6
        elif column in _COUNTS:
            setattr(row, column, int(total))
    return list(rows.values())
